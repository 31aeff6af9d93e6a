"""asyncdag, through its public API and with its defaults."""

import asyncio
import contextlib
import contextvars
from functools import partial
from time import perf_counter

import numpy as np

import asyncdag
from benchmarks.contenders import Base
from benchmarks.contenders.on_ray import OnRay, placed
from benchmarks.contenders.our_actors import Model, Stage
from benchmarks.contenders.our_awaiting import Awaiting
from benchmarks.contenders.our_command import Command
from benchmarks.contenders.our_keyed import Keyed
from benchmarks.contenders.our_meshes import Meshes
from benchmarks.contenders.our_pools import Pools
from benchmarks.contenders.our_runs import Runs
from benchmarks.contenders.our_service import Service
from benchmarks.measure import busy_processes, check, growth_since, metered, repeated, resident_sizes
from benchmarks.values import PAGE
from benchmarks.workloads import Shape, time_embedding, time_graph, time_restart, time_stream

REQUEST = contextvars.ContextVar("request")


def chain(stages, nodes, method="add"):
    def pipeline(x):
        for i in range(nodes):
            x = getattr(stages[i % len(stages)], method).bind(x)
        return x

    return pipeline


def fan_out(stages, method):
    return lambda x: [getattr(stage, method).bind(x) for stage in stages]


async def growth_over(step, count, callers):
    """How memory grows from the first tenth of `count` steps to the end."""

    async def run(numbers):
        async def caller():
            for i in numbers:
                await step(i)

        await asyncio.gather(*(caller() for _ in range(callers)))

    await run(iter(range(count // 10)))
    before = resident_sizes()
    await run(iter(range(count // 10, count)))
    return growth_since(before)


class AsyncDag(Awaiting, Command, Meshes, Pools, Runs, Keyed, Service, OnRay):
    async def start(self):
        await super().start()
        asyncdag.init()
        self.running = []

    async def stop(self):
        asyncdag.shutdown()
        await super().stop()

    async def stages(self, count):
        """That many running actors, which the rows share."""
        self.running += [Stage.options(**placed()).remote() for _ in range(count - len(self.running))]
        for stage in self.running[:count]:
            await stage.pid()
        return self.running[:count]

    # Graphs

    async def graph(self, shape):
        stages = await self.stages(shape.actors)
        pipeline = fan_out(stages, shape.method) if shape.fan_out else chain(stages, shape.actors, shape.method)
        async with asyncdag.compile(pipeline, sequential=shape.sequential, retries=shape.retries) as graph:
            return await time_graph(graph.execute, shape)

    async def graph_with_features(self, shape):
        """Each stage is a pool of two, and the graph has retries and a propagated variable."""
        stages = await self.stages(2 * shape.actors)
        pools = [asyncdag.pool(stages[i : i + 2]) for i in range(0, len(stages), 2)]
        token = asyncdag.propagate(REQUEST).set("4bf92f3577b34da6")
        try:
            async with asyncdag.compile(chain(pools, shape.actors, shape.method), retries=2) as graph:
                return await time_graph(graph.execute, shape)
        finally:
            REQUEST.reset(token)

    # Scaling

    async def beside_busy(self):
        async with asyncdag.compile(chain(await self.stages(1), 1)) as graph:
            with busy_processes(2):
                figures = await time_graph(graph.execute, Shape())
        del figures["cpu"]  # Mostly the busy processes'.
        return figures

    async def after_keeping(self, count):
        shape = Shape(array_bytes=64 * 1024)
        async with asyncdag.compile(chain(await self.stages(1), 1)) as graph:
            kept = [await graph.execute(np.ones(shape.array_bytes // 8)) for _ in range(count)]
            figures = await time_graph(graph.execute, shape)
        check(sum(array[0] for array in kept), 2 * count)
        return figures

    async def long_chain(self, nodes):
        async with asyncdag.compile(chain(await self.stages(4), nodes)) as graph:
            return await time_graph(graph.execute, Shape(actors=nodes))

    async def compile(self, nodes):
        pipeline = chain(await self.stages(4), nodes)

        async def trial():
            began = perf_counter()
            async with asyncdag.compile(pipeline) as graph:
                elapsed = perf_counter() - began
                check(await graph.execute(0), nodes)
            return elapsed

        return await repeated(trial, 3 if nodes > 1000 else 5)

    async def idle(self):
        """The share of a core that an actor uses, by its own clock. Ray's threads use some with no graph at all."""
        stages = await self.stages(4)

        async def share(seconds=1):
            before = sum([await stage.cpu_time() for stage in stages])
            await asyncio.sleep(seconds)
            return (sum([await stage.cpu_time() for stage in stages]) - before) / seconds / len(stages)

        bare = await share()
        async with asyncdag.compile(chain(stages, 4)) as graph:
            check(await graph.execute(0), 4)
            return {"bare": bare, "added": await share() - bare}

    # Memory

    async def memory_of_executions(self, count, method="add"):
        async def step(i):
            check(await graph.execute(i), i + 1)

        async with asyncdag.compile(chain(await self.stages(1), 1, method)) as graph:
            return await growth_over(step, count, callers=64)

    async def memory_of_scopes(self, count):
        return await self.memory_of_executions(count, "add_in_scope")

    async def memory_of_arrays(self, count):
        async def step(i):
            check(await graph.execute(np.full(32 * PAGE, float(i))), [32 * (i + 2)] * 2)

        stages = await self.stages(2)
        changed = chain(stages, 2, "add_in_place")
        async with asyncdag.compile(lambda x: fan_out(stages, "touch")(changed(x))) as graph:
            return await growth_over(step, count, callers=8)

    async def memory_of_compiles(self, count):
        pipeline = chain(await self.stages(2), 4)

        async def step(i):
            async with asyncdag.compile(pipeline) as graph:
                check(await graph.execute(i), i + 4)

        return await growth_over(step, count, callers=1)

    async def memory_of_stream(self, count):
        [stage] = await self.stages(1)
        async with asyncdag.compile(lambda: stage.endless.bind()) as graph, graph.stream() as items:
            for i in range(count):
                check((await anext(items))[0], i)
                if i == count // 10:
                    before = resident_sizes()
            await asyncio.sleep(2)
            return growth_since(before)

    async def memory_of_map(self, count):
        done = 0
        async with asyncdag.compile(chain(await self.stages(1), 1)) as graph:
            async for result in graph.map(range(count)):
                done += 1
                check(result, done)
                if done == count // 10:
                    before = resident_sizes()
                elif done == count:
                    figures = growth_since(before)  # Before the map ends and frees whatever it kept.
        check(done, count)
        return figures

    # Shared state

    async def remote_object(self, callers):
        [stage] = await self.stages(1)
        async with asyncdag.compile(lambda seconds: stage.use_object.bind(callers, seconds)) as graph:
            return await metered(graph.execute)

    async def index(self, chunks):
        async with asyncdag.compile(chain(await self.stages(1), 1, "index_in_reverse")) as graph:
            await graph.execute(100)
            return await repeated(partial(graph.execute, chunks), 1 if chunks > 10_000 else 3)

    # Faults

    async def far_echo(self):
        async with Stage.options(**placed(far=True)).remote() as stage, asyncdag.compile(chain([stage], 1)) as graph:
            return await time_graph(graph.execute, Shape())

    async def death(self):
        async def trial():
            stage = Stage.options(**placed()).remote()
            async with asyncdag.compile(lambda: stage.die.bind()) as graph:
                began = perf_counter()
                try:
                    await graph.execute()
                except asyncdag.ActorDiedError:
                    return perf_counter() - began
            raise AssertionError("an execution outlived its actor")

        return await repeated(trial, 1)

    async def restart(self):
        async def next_pid():
            while True:
                with contextlib.suppress(asyncdag.ActorDiedError):
                    return await graph.execute()

        stage = Stage.options(**placed(), max_restarts=-1).remote()
        async with asyncdag.compile(lambda: stage.pid.bind()) as graph:
            return await time_restart(next_pid)

    # Streams and serving

    async def stream(self, items):
        async with asyncdag.compile(chain(await self.stages(1), 1, "count")) as graph:
            return await time_stream(graph.stream, items)

    async def embed(self):
        model = Model.options(**placed()).remote()
        async with asyncdag.compile(lambda text: model.embed.bind(text), concurrency_group="compute") as graph:
            return await time_embedding(graph.execute)


class Metered(AsyncDag):
    """Metrics cannot be turned off again, so they have a process of their own."""

    async def graph(self, shape):
        from prometheus_client import CollectorRegistry

        asyncdag.enable_prometheus(registry := CollectorRegistry())
        figures = await super().graph(shape)
        served = registry.get_sample_value("asyncdag_executions_total", {"graph": "pipeline", "outcome": "ok"})
        check(served > figures["count"], True)
        return figures


class Local(Base):
    async def start(self):
        asyncdag.init(local=True)

    async def stop(self):
        asyncdag.shutdown()

    async def routing(self, size, callers):
        async with asyncdag.pool(Stage.remote() for _ in range(size)) as pool:
            for _ in range(2 * size):
                await asyncio.gather(*[pool.add(0) for _ in range(size)])
            return await time_graph(pool.add, Shape(callers=callers))

    async def small_test(self):
        """Starts two actors, compiles, executes, and ends it all."""

        async def trial():
            began = perf_counter()
            async with Stage.remote() as a, Stage.remote() as b, asyncdag.compile(chain([a, b], 2)) as graph:
                check(await graph.execute(1), 3)
            return perf_counter() - began

        return await repeated(trial, 11)
