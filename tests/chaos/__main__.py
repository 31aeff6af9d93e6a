"""Check executions with shared state under kills, cut links, interrupted sends, blocked loops and cancellations."""

import argparse
import asyncio
import contextlib
import logging
import logging.handlers
import pathlib
import sys
import tempfile
import time

import psutil

import asyncdag

from . import durable
from .interrupts import number_in
from .probes import eventually, has_ended
from .run import Chaos


def run(options, folder):
    logged = logging.handlers.BufferingHandler(sys.maxsize)
    logged.setLevel(logging.ERROR)
    logging.getLogger().addHandler(logged)
    asyncdag.init(num_cpus=4, log_to_driver=False, _temp_dir=str(folder))
    try:
        chaos = Chaos(**vars(options))
        asyncdag.run(chaos.run())
    finally:
        processes = psutil.Process().children(recursive=True)
        asyncdag.shutdown()
    with contextlib.suppress(TimeoutError):
        asyncio.run(eventually(lambda: all(map(has_ended, processes)), 10))
    chaos.work.expect("processes left", [process.cmdline() for process in processes if not has_ended(process)], [])

    # An error in a callback is only logged, and the link that it closes would pass for one more fault.
    logs = [path.read_text() for path in folder.glob("session_latest/logs/worker-*.err")]
    chaos.work.expect("the actors' logs were found", bool(logs), True)
    texts = [*map(logged.format, logged.buffer), *(log for log in logs if "Traceback" in log)]
    chaos.work.violations += [text for text in texts if not shows_only_interrupts(text)]
    return chaos


def shows_only_interrupts(log):
    """An interrupt that comes between executions, as the loop writes what has gathered, can only be logged."""
    _, *tracebacks = log.split("Traceback (most recent call last):\n")
    # Of a chain, the last is what was logged. The others are what the process was dealing with when it was struck.
    logged = [text for text in tracebacks if not text.rstrip().endswith("another exception occurred:")]
    raised = [next((line for line in text.splitlines() if not line.startswith(" ")), "") for text in logged]
    return bool(raised) and all(number_in(line) is not None for line in raised)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--executions", type=int, default=100_000, help="at least this many")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--cuts", type=int, default=300, help="how often to cut one or all of a process's links")
    parser.add_argument("--interrupts", type=int, default=300, help="how often to raise in the middle of a send")
    parser.add_argument("--blocks", type=int, default=100, help="how often to block a loop, for up to 1.5 s")
    parser.add_argument("--changes", type=int, default=100, help="how often to add a replica to the pool or remove one")
    parser.add_argument("--ranks", type=int, default=36, help="how often to kill, cut off or block a rank of the mesh")
    parser.add_argument("--runs", type=int, default=2000, help="how many durable runs on each kind of store")
    parser.add_argument("--run-faults", type=int, default=40, help="how often to harm their callers or their store")
    options = parser.parse_args()
    runs, run_faults = vars(options).pop("runs"), vars(options).pop("run_faults")

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        chaos = run(options, pathlib.Path(folder))

    durable_figures, durable_violations = durable.on_both_stores(options.seed, runs, run_faults) if runs else ({}, [])
    violations = chaos.work.violations + durable_violations
    figures = {
        "seed": options.seed,
        "executions": chaos.started,
        **dict(chaos.outcomes.most_common()),
        "effects checked": chaos.effects,
        **dict(sorted(chaos.faults.items())),
        **durable_figures,
        "seconds": round(time.monotonic() - began),
        "violations": len(violations),
    }
    for name, figure in figures.items():
        print(f"{name}: {figure}")
    for violation in violations[:20]:
        print(f"  {violation}")
    return 1 if violations else 0


sys.exit(main())
