"""Runs a suite: the contenders take turns, each in a fresh process, on one Ray cluster that they join."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Figures
from benchmarks.suites import CONTENDERS, Suite

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "build" / "benchmarks"

Results = dict[str, dict[str, list[Figures | None]]]
"""For each row and contender, the figures of each round; None where it hung, raised or gave a wrong result."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@functools.cache
def installed(module: str | None, python: str = sys.executable) -> bool:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    if module and subprocess.run([python, "-c", probe, module]).returncode:
        say(f"{module} is not installed, so what needs it is left out")
        return False
    return True


@contextlib.contextmanager
def ray_cluster(nodes: int) -> Iterator[str]:
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(nodes):
            cluster.add_node(num_cpus=os.cpu_count(), object_store_memory=2 << 30, include_dashboard=False)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's would drain the node for 30 s.
        yield cluster.address
    finally:
        cluster.shutdown()


def run_worker(name: str, rows: list[str], address: str | None) -> list[Figures]:
    """Gives the figures of the rows that it finished, in order."""
    contender = CONTENDERS[name]
    env = os.environ | contender.env | ({"RAY_ADDRESS": address} if contender.on_ray else {})
    log = OUTPUT / f"{name}.log"
    with tempfile.NamedTemporaryFile("r") as output, log.open("w") as stream:
        command = [contender.python, "-m", "benchmarks.worker", output.name, name, *rows]
        worker = subprocess.Popen(command, env=env, stdout=stream, stderr=stream, process_group=0)
        try:
            worker.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
        finished = [json.loads(line) for line in output]
    if worker.returncode or len(finished) < len(rows):
        say(f"{name} failed at {[*rows, 'its end'][len(finished)]}:\n{log.read_text(errors='replace')[-3000:]}")
    return finished


def take_turn(name: str, results: Results, address: str | None) -> None:
    """One round of one contender. After a failure a new process does the other rows; two failures drop a row."""
    rows = [row for row, entries in results.items() if name in entries and entries[name].count(None) < 2]
    while rows:
        for figures in [*run_worker(name, rows, address), None][: len(rows)]:
            results[rows.pop(0)][name].append(figures)


def run_suite(title: str, suite: Suite, rounds: int, only: list[str], rows: list[str]) -> Results:
    def takes_part(name: str) -> bool:
        return name in only and installed(CONTENDERS[name].needs, CONTENDERS[name].python)

    results: Results = {
        key: entries
        for key, row in suite.rows.items()
        if key in rows and installed(row.needs) and (entries := {n: [] for n in row.contenders if takes_part(n)})
    }
    names = [name for name in CONTENDERS if any(name in entries for entries in results.values())]
    on_ray = any(CONTENDERS[name].on_ray for name in names)
    with ray_cluster(suite.nodes) if on_ray else contextlib.nullcontext() as address:
        for number in range(rounds):
            # Each round starts with another contender, so that none always has the coldest machine.
            for name in (names[(number + i) % len(names)] for i in range(len(names))):
                began = time.monotonic()
                take_turn(name, results, address)
                say(f"{title}, round {number + 1} of {rounds}: {name} took {time.monotonic() - began:.0f} s")
    return results


def prepare() -> None:
    """Sets what every process of the run inherits."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
