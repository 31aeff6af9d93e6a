"""Speed, scaling and memory of asyncdag beside its peers. Run `python -m benchmarks --help`.

`suites` says what is measured and to what target, `workloads` what each contender has to do, and `contenders` how
each library does it. `runner` gives every contender a fresh `worker` process in every round.
"""
