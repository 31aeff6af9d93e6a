"""Plain Ray async actors, with task events off."""

import os
from functools import cached_property, partial

import ray

from benchmarks.contenders.on_ray import OnRay, placed
from benchmarks.measure import check, drive, metered
from benchmarks.stores import Counts, new_store, time_counts
from benchmarks.workloads import (
    REPLICAS,
    WIDTH,
    AsyncNodes,
    Shape,
    time_branching,
    time_graph,
    time_restart,
    time_stream,
)


@ray.remote(enable_task_events=False)
class Stage(AsyncNodes):
    async def pid(self):
        return os.getpid()

    async def count(self, items):
        for item in range(items):
            yield item

    async def use_object(self, counter, callers, seconds):
        async def step(i):
            check(await counter.add.remote(i), i + 1)

        before = await counter.total.remote()
        figures = await drive(step, callers, seconds)
        check(await counter.total.remote(), before + figures["count"])
        return figures


@ray.remote(enable_task_events=False)
class Counter:
    calls = 0

    async def add(self, x):
        self.calls += 1
        return x + 1

    async def total(self):
        return self.calls


def started(count=1, far=False, **options):
    stages = [Stage.options(**placed(far), **options).remote() for _ in range(count)]
    ray.get([stage.pid.remote() for stage in stages])
    return stages


def caller(stages, shape):
    methods = [getattr(stage, shape.method).remote for stage in stages[: shape.actors]]

    async def call(x):
        if shape.fan_out:
            x = ray.put(x) if shape.array_bytes else x  # One copy for all of its readers.
            return ray.get([method(x) for method in methods])
        for method in methods:
            x = method(x)  # Passing the ref sends a large value from actor to actor.
        return ray.get(x) if shape.callers == 1 else await x  # Blocking is quicker, where a caller is alone.

    return call


class RayActors(OnRay):
    @cached_property
    def stages(self):
        return started(4)

    @cached_property
    def stage(self):
        return started()[0]

    @cached_property
    def counter(self):
        return Counter.options(**placed()).remote()

    async def graph(self, shape):
        return await time_graph(caller(self.stages, shape), shape)

    async def branching(self, callers):
        head, *replicas = self.stages[: 1 + REPLICAS]

        async def call(record):
            if not await head.is_known.remote(record):
                scores = [replicas[index % REPLICAS].score.remote(record, index) for index in range(WIDTH)]
                return await head.total.remote(*scores)

        return await time_branching(call, callers)

    async def remote_object(self, callers):
        return await metered(partial(self.stage.use_object.remote, self.counter, callers))

    async def far_echo(self):
        stages = started(far=True)
        return await time_graph(caller(stages, Shape()), Shape())

    async def restart(self):
        [stage] = started(max_restarts=-1, max_task_retries=-1)
        return await time_restart(stage.pid.remote)

    async def stream(self, items):
        async def stream(items):
            for ref in self.stage.count.remote(items):
                yield ray.get(ref)

        return await time_stream(stream, items)

    async def keyed_writes(self, callers):
        with new_store("sqlite") as path:
            actor = ray.remote(Counts).options(**placed()).remote(path)
            try:
                return await time_counts(actor.add.remote, callers)
            finally:
                ray.kill(actor)
