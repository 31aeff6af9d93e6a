"""Clocks and gauges. Times are in seconds and sizes in bytes until the report formats them."""

import asyncio
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from time import perf_counter

import psutil

Figures = dict[str, float]
Step = Callable[[int], Awaitable[float | None]]
"""Runs execution number i and checks its result. It may return the moment that ends its latency, if not its own end."""

WINDOW = 0.5


def check(got: object, expected: object) -> None:
    if got != expected:
        raise AssertionError(f"wrong result: {got!r}, expected {expected!r}")


async def drive(step: Step, callers: int, seconds: float) -> Figures:
    """Each caller repeats the step until the time is up. The rate covers the ramp and the drain too."""
    latencies: list[float] = []
    numbers = itertools.count()

    async def caller() -> None:
        while True:
            began = perf_counter()
            ended = await step(next(numbers)) or perf_counter()
            latencies.append(ended - began)
            if ended > start + seconds:
                return

    start = perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    elapsed = perf_counter() - start
    latencies.sort()
    count = len(latencies)
    return {
        "median": statistics.median(latencies),
        "p99": latencies[int(count * 0.99)],
        "rate": count / elapsed,
        "count": count,
    }


async def metered(run: Callable[[float], Awaitable[Figures]], seconds: float = WINDOW) -> Figures:
    """Warms `run` up, runs it for `seconds`, and adds the CPU time of all the contender's processes."""
    await run(seconds / 4)
    family = processes()
    before = cpu_times(family)
    figures = await run(seconds)
    spent = sum(after - before[pid] for pid, after in cpu_times(family).items())
    return figures | {"cpu": spent / figures["count"]}


async def timed(step: Step, callers: int = 1, seconds: float = WINDOW, items: int = 1) -> Figures:
    """With `items`, a step handles that many, and the rate and the CPU time are an item's."""
    await step(0)  # The first one dials and imports, which would use up the warm-up.
    figures = await metered(partial(drive, step, callers), seconds)
    return figures | {"rate": figures["rate"] * items, "cpu": figures["cpu"] / items}


async def repeated(trial: Callable[[], Awaitable[float]], times: int) -> Figures:
    """For slow events that time themselves."""
    return {"median": statistics.median([await trial() for _ in range(times)])}


def processes() -> list[psutil.Process]:
    """This process and its children; for a contender on Ray, all of the cluster too, which is the runner's."""
    me = psutil.Process()
    if "RAY_ADDRESS" in os.environ:
        return me.parent().children(recursive=True)
    return [me, *me.children(recursive=True)]


def cpu_times(family: list[psutil.Process]) -> dict[int, float]:
    times = {}
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            spent = process.cpu_times()
            times[process.pid] = spent.user + spent.system
    return times


def resident_sizes() -> dict[int, int]:
    """Of this process and of every actor, those that the library starts for itself included."""
    sizes = {}
    for process in processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            if process.pid == os.getpid() or (title.startswith("ray::") and not title.startswith("ray::IDLE")):
                sizes[process.pid] = process.memory_info().rss
    return sizes


def growth_since(before: dict[int, int]) -> Figures:
    """The most that any one process grew: in a sum, one that shrank would hide another's leak."""
    return {"growth": max(size - before[pid] for pid, size in resident_sizes().items() if pid in before)}


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        yield
