"""Ray's Compiled Graph. It cannot run `async def` methods, so its nap blocks."""

import asyncio
import dataclasses
import sys
import tempfile
import time

import ray
from ray.dag import InputNode, MultiOutputNode

from benchmarks import values
from benchmarks.contenders.on_ray import OnRay, placed
from benchmarks.workloads import NAP, RANKS, Shape, time_all_reduce, time_graph

# Each execution in flight takes a buffer on every edge. A blocking nap serves 100 a second however many wait, so more
# callers than this would only lengthen the queue; leaving them out flatters its p99.
MAX_CALLERS = 64
BUFFERS = 4  # With two, a lone caller of arrays stalls for 100 ms now and then.

# Where torch is installed, every actor spends seconds importing it, and then enters a device context for each node.
sys.modules["torch"] = None


@ray.remote(enable_task_events=False)
class Stage:
    def __init__(self):
        sys.modules["torch"] = None

    def add(self, x):
        return x + 1

    def nap(self, x):
        time.sleep(NAP)
        return x + 1

    def step(self, record):
        return values.next_record(record)

    def add_in_place(self, x):
        return values.add_in_place(x)

    def touch(self, x):
        return values.touch(x)


@ray.remote(enable_task_events=False)
class Rank:
    def join(self, rank, path):
        values.join_group(rank, RANKS, path)

    def all_reduce(self, x):
        return values.all_reduce(x)


class Blocking(OnRay):
    enable_asyncio = False

    async def start(self):
        await super().start()
        self.stages = []

    async def graph(self, shape):
        self.stages += [Stage.options(**placed()).remote() for _ in range(shape.actors - len(self.stages))]
        shape = dataclasses.replace(shape, callers=min(shape.callers, MAX_CALLERS))
        methods = [getattr(stage, shape.method) for stage in self.stages[: shape.actors]]
        with InputNode() as node:
            if shape.fan_out:
                node = MultiOutputNode([method.bind(node) for method in methods])
            else:
                for method in methods:
                    node = method.bind(node)
        dag = node.experimental_compile(
            enable_asyncio=self.enable_asyncio,
            _max_inflight_executions=max(BUFFERS, shape.callers),
            _buffer_size_bytes=shape.array_bytes + 8192,
        )
        figures = await time_graph(self.caller(dag, shape), shape)
        if shape.array_bytes or shape.method == "step":  # Teardown would wait 30 s for actors that have read an array.
            for _ in methods:
                ray.kill(self.stages.pop(0))
        dag.teardown()  # An idle graph spins, and would slow the next row.
        return figures

    async def all_reduce(self):
        ranks = [Rank.options(**placed()).remote() for _ in range(RANKS)]
        with tempfile.TemporaryDirectory() as folder:
            ray.get([one.join.remote(rank, f"{folder}/store") for rank, one in enumerate(ranks)])
            with InputNode() as node:
                node = MultiOutputNode([one.all_reduce.bind(node) for one in ranks])
            dag = node.experimental_compile(enable_asyncio=self.enable_asyncio, _max_inflight_executions=BUFFERS)
            figures = await time_all_reduce(self.caller(dag, Shape(fan_out=True)))
            dag.teardown()
        return figures

    def caller(self, dag, shape):
        async def call(x):
            ref = dag.execute(x)
            if shape.callers > 1:
                await asyncio.sleep(0)  # The other callers take their turns, which keeps a full window in flight.
            return ray.get(ref)

        return call


class Asyncio(Blocking):
    enable_asyncio = True

    def caller(self, dag, shape):
        async def call(x):
            pending = await dag.execute_async(x)
            return [await future for future in pending] if shape.fan_out else await pending

        return call
