"""The `asyncdag` command, run as a subprocess, as from a second terminal."""

import asyncio
import subprocess
import sys
from time import perf_counter

import asyncdag
from benchmarks.contenders.on_ray import placed
from benchmarks.measure import check, repeated
from benchmarks.workloads import Shape

COMMAND = [sys.executable, "-m", "asyncdag"]


class Waiter(asyncdag.Actor, max_concurrency=100_000):
    def __init__(self):
        self.arrived = asyncio.Semaphore(0)

    async def forward(self, other):
        await other.wait()

    async def wait(self):
        self.arrived.release()
        await asyncio.Event().wait()

    async def until_waiting(self, count):
        for _ in range(count):
            await self.arrived.acquire()


class Command:
    """Rows of the asyncdag contender."""

    async def calls_command(self, actors, calls):
        """Half of the calls each wait for one of the other half, on the next actor. Python's start is timed too."""
        waiters, each = [], calls // actors // 2
        for _ in range(actors):  # One at a time: on a small machine, Ray gives up on workers that all start at once.
            waiters.append(Waiter.options(**placed()).remote())
            await waiters[-1].until_waiting(0)
        pairs = zip(waiters, [*waiters[1:], waiters[0]], strict=True)
        tasks = [asyncio.ensure_future(one.forward(other)) for one, other in pairs for _ in range(each)]
        await asyncio.gather(*[waiter.until_waiting(each) for waiter in waiters])

        command = [*COMMAND, "calls", "--timeout", "60"]

        async def trial():
            began = perf_counter()
            text = await asyncio.to_thread(subprocess.check_output, command, text=True)
            ended = perf_counter()
            check(text.count(" calls of "), 2)
            check(f"{calls // 2:,} calls of Waiter.wait on {actors} actors" in text, True)
            return ended - began

        figures = await repeated(trial, 5)
        for task in tasks:
            task.cancel()
        for waiter in waiters:
            asyncdag.kill(waiter)
        return figures

    async def watched(self, top):
        """A busy graph with no `top`, with one that is "watching" at its default interval, or with a "killed" one."""
        shape = Shape(actors=2, method="step", callers=64, seconds=4)
        if top is None:
            return await self.graph(shape)
        await self.stages(shape.actors)
        with subprocess.Popen([*COMMAND, "top"], stdout=subprocess.PIPE) as process:
            try:
                check(b"calls/s" in await asyncio.to_thread(process.stdout.readline), True)
                if top == "killed":
                    process.kill()
                figures = await self.graph(shape)
            finally:
                process.kill()
            check(b"Stage.step" in process.stdout.read() or top == "killed", True)
        return figures
