"""asyncdag's durable runs."""

import asyncio
import contextlib
from time import perf_counter

import psutil

import asyncdag
from benchmarks.measure import check, repeated
from benchmarks.stores import STEPS, new_store, time_runs


@contextlib.asynccontextmanager
async def opened(kind):
    with new_store(kind) as location:
        async with asyncdag.open_store(location) as store:
            yield store


async def until_all_wait(graph):
    while [run async for run in graph.runs("running")]:
        await asyncio.sleep(0.05)


class Runs:
    """Rows of the asyncdag contender."""

    async def runs(self, kind, callers, waiting=0):
        """First `waiting` runs of the same graph are started, which wait for a message throughout."""
        [stage] = await self.stages(1)

        async def pipeline(x):
            if x is None:
                await asyncdag.receive("never")
            for _ in range(STEPS):
                x = await stage.add.bind(x)
            return x

        async def run(id, x):
            return await (await graph.start(id, x)).result()

        async with opened(kind) as store, asyncdag.compile(pipeline, store=store) as graph:
            for first in range(0, waiting, 500):
                await asyncio.gather(*[graph.start(f"waiting {first + n}", None) for n in range(500)])
            await until_all_wait(graph)
            return await time_runs(run, callers) | {"resident": psutil.Process().memory_info().rss}

    async def resume(self, steps):
        """The time from `compile` until the replayed function has answered a message."""
        [stage] = await self.stages(1)

        async def pipeline():
            x = 0
            for _ in range(steps):
                x = await stage.add.bind(x)
            while True:
                yield x
                await asyncdag.receive("again")

        async def trial():
            began = perf_counter()
            async with asyncdag.compile(pipeline, store=store) as graph:
                await graph.run("long").send("again")
                check(await anext(graph.run("long").stream(next(items))), steps)
                return perf_counter() - began

        items = iter(range(1, 4))
        async with opened("sqlite") as store:
            async with asyncdag.compile(pipeline, store=store) as graph:
                await anext((await graph.start("long")).stream())
            return await repeated(trial, 3)
