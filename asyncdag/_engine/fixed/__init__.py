"""The drivers of fixed plans: a direct call's plan, or that of a graph whose function `compile` has traced.

A fixed plan is known in full before an execution starts. So each attempt sends the whole plan's inputs at once, and the
caller has nothing to do until the outputs come back. A direct call is a plan of one node, and takes the same path.
(`dynamic/` runs the graphs whose functions await, and the fixed graphs that use a node as a key.)

`FixedDriver` drives one execution, with one `Execution` and one `Runner`. Start reading at `FixedDriver.run`, a loop
that makes an attempt, waits for it, and then returns, raises or tries again. The driver is also the `InputSource` of
its attempts: the deployment calls `inputs` at the moment of sending, so the arguments of an execution that is held back
by admission or backpressure are not yet copied. With retries, the encoded inputs are kept for later attempts.

A graph compiled with `sequential=True` must run its executions in the order in which they began, from whichever loop,
and an execution runs on even if its caller stops waiting. `SequentialDriver` wraps a `FixedDriver` to do that. It sends
all of the graph's attempts through one deployment on the guest loop, and a `GraphSequencer` keeps their order.
Sequential graphs have no retries.

Modules:

    driver       `FixedDriver`: the coroutines, which stay interpreted
    driver_base  `FixedDriverBase`: the driver's methods that do not wait, which Cython compiles
    sequential   `SequentialDriver` and `GraphSequencer`
"""
