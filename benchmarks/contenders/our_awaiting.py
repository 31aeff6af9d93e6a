"""asyncdag's graphs that await, and the direct calls that they are held against."""

from time import perf_counter

import asyncdag
from benchmarks.measure import check, growth_since, repeated, resident_sizes, timed
from benchmarks.values import make_record
from benchmarks.workloads import REPLICAS, WIDTH, time_branching, time_graph

STEPS = 100


class Awaiting:
    """Rows of the asyncdag contender."""

    async def awaiting_chain(self, shape):
        methods = [getattr(stage, shape.method) for stage in await self.stages(shape.actors)]

        async def pipeline(x):
            for method in methods:
                x = method.bind(x)
            return x

        async with asyncdag.compile(pipeline) as graph:
            return await time_graph(graph.execute, shape)

    async def steps(self, method, bound):
        """The figures are one step's. If it is not `bound`, that is a direct call."""
        [stage] = await self.stages(1)
        call = getattr(stage, method).bind if bound else getattr(stage, method)

        async def loop(x):
            for _ in range(STEPS):
                x = await call(x)
            return x

        async def step(i):
            if method == "add":
                check(await run(i), i + STEPS)
            else:
                check((await run(make_record())).id, STEPS)

        async with asyncdag.compile(loop) as graph:
            run = graph.execute if bound else loop
            figures = await timed(step, items=STEPS)
        return figures | {name: figures[name] / STEPS for name in ("median", "p99")}

    async def branching(self, callers):
        head, *replicas = await self.stages(1 + REPLICAS)
        score = asyncdag.pool(replicas).score.options(spread=True)

        async def pipeline(record):
            if not await head.is_known.bind(record):
                return head.total.bind(*[score.bind(record, index) for index in range(WIDTH)])

        async with asyncdag.compile(pipeline) as graph:
            return await time_branching(graph.execute, callers)

    async def large_branches(self, shape, bound):
        first, *others = [getattr(stage, shape.method) for stage in await self.stages(shape.actors)]

        async def awaiting(array):
            array = first.bind(array)
            for method in others:
                if await array[0] >= 0:
                    array = method.bind(array)
            return array

        async def direct(array):
            array = await first(array)
            for method in others:
                if array[0] >= 0:
                    array = await method(array)
            return array

        async with asyncdag.compile(awaiting) as graph:
            return await time_graph(graph.execute if bound else direct, shape)

    async def wide(self, width):
        """Each trial has a graph of its own, so it pays for planning and installing too."""
        head, *replicas = await self.stages(1 + REPLICAS)
        add = asyncdag.pool(replicas).add.options(spread=True)

        async def pipeline():
            return head.total.bind(*[add.bind(index) for index in range(width)])

        return await repeated(lambda: _time_once(pipeline, sum(range(width + 1))), 3)

    async def long_loop(self, steps):
        """Each step takes the value that the last left on the actor, and the function awaits it."""
        [stage] = await self.stages(1)
        figures = {}

        async def pipeline():
            node = stage.add.bind(0)
            while (count := await node) < steps:
                node = stage.add.bind(node)
                if count == steps // 10:
                    before = resident_sizes()
            figures.update(growth_since(before))
            return count

        return {"median": await _time_once(pipeline, steps)} | figures


async def _time_once(pipeline, expected):
    async with asyncdag.compile(pipeline) as graph:
        began = perf_counter()
        check(await graph.execute(), expected)
        return perf_counter() - began
