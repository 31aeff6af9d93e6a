"""Workloads for pools whose replicas run one call at a time, and whose members change."""

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.measure import Figures, check, drive, repeated
from benchmarks.workloads import Call

POOL_SIZE = 4
BURST_CALLS, BURST_SECONDS = 200, 0.05
HEAD_START = 0.25  # The burst has been sent to the one replica before the others are ready.
SHORT, LONG, LONG_SHARE = 0.002, 0.2, 0.05
VARIED_CALLERS, VARIED_WINDOW = 2 * POOL_SIZE, 3.0
COLD_STARTS = 3
SETTLE = 1.0  # Before each cold start, so that it does not share the cores with the end of the last one.


class Sleeper:
    async def wait(self, seconds: float) -> float:
        await asyncio.sleep(seconds)
        return seconds

    def block(self, seconds: float) -> float:
        time.sleep(seconds)
        return seconds


class Latecomer(Sleeper):
    """Of the replicas that are given one folder, all but the first stay in `__init__` until `time_burst` lets them go.

    So the new replicas are ready at a known moment, however long their processes take to start.
    """

    def __init__(self, folder: str) -> None:
        try:
            Path(folder, "first").mkdir()
        except FileExistsError:
            Path(folder, f"held-{os.getpid()}").touch()
            while not Path(folder, "go").exists():
                time.sleep(0.005)


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


async def time_burst(wait: Call, folder: str, add: Callable[[], Awaitable[object]] | None = None) -> Figures:
    """The time is from when the latecomers are ready. The ideal is the work left then, shared evenly by all."""

    async def call() -> float:
        check(await wait(BURST_SECONDS), BURST_SECONDS)
        return time.perf_counter()

    await call()
    await until(lambda: len(list(Path(folder).glob("held-*"))) == POOL_SIZE - 1)
    burst = asyncio.gather(*[call() for _ in range(BURST_CALLS)])
    await asyncio.sleep(HEAD_START)
    ready = time.perf_counter()
    Path(folder, "go").touch()
    if add:
        await add()
    ends = await burst
    ideal = sum(min(end - ready, BURST_SECONDS) for end in ends if end > ready) / POOL_SIZE
    return {"median": max(ends) - ready, "ratio": (max(ends) - ready) / ideal}


async def time_varied(call: Call) -> Figures:
    """Every contender gets the same sequence of short and long calls."""
    times = random.Random(0).choices([SHORT, LONG], [1 - LONG_SHARE, LONG_SHARE], k=10_000)

    async def step(i: int) -> None:
        check(await call(times[i]), times[i])

    await drive(step, VARIED_CALLERS, VARIED_WINDOW / 4)
    return await drive(step, VARIED_CALLERS, VARIED_WINDOW)


async def time_cold_starts(calls: list[Call]) -> Figures:
    """Each of `calls` is made once, and has to start a process."""

    async def trial() -> float:
        await asyncio.sleep(SETTLE)
        began = time.perf_counter()
        check(await calls.pop()(0), 0)
        return time.perf_counter() - began

    return await repeated(trial, len(calls))
