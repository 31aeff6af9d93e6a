"""Monarch, with an actor in each process. The caller awaits each hop."""

import asyncio
import tempfile

from monarch.actor import Actor, concurrent_endpoint, current_rank, endpoint, shutdown_context, this_host

from benchmarks import values
from benchmarks.contenders import Base
from benchmarks.workloads import NAP, RANKS, time_all_reduce, time_graph


class Stage(Actor):
    @endpoint
    async def add(self, x):
        return x + 1

    @concurrent_endpoint
    async def nap(self, x):
        await asyncio.sleep(NAP)
        return x + 1

    @endpoint
    async def step(self, record):
        return values.next_record(record)

    @endpoint
    async def add_in_place(self, x):
        return values.add_in_place(x)

    @endpoint
    async def same(self, x):
        return x

    @endpoint
    async def touch(self, x):
        return values.touch(x)

    @endpoint
    async def join(self, path):
        values.join_group(current_rank().rank, RANKS, path)

    @endpoint
    async def all_reduce(self, x):
        return values.all_reduce(x)


class Monarch(Base):
    async def start(self):
        self.mesh = this_host().spawn_procs(per_host={"procs": 4}).spawn("stages", Stage)
        await self.mesh.add.call(0)

    async def stop(self):
        await shutdown_context()

    async def graph(self, shape):
        methods = [getattr(self.mesh.slice(procs=rank), shape.method).call_one for rank in range(shape.actors)]

        async def call(x):
            if shape.fan_out:
                return list((await getattr(self.mesh, shape.method).call(x)).values())
            for method in methods:
                x = await method(x)
            return x

        return await time_graph(call, shape)

    async def all_reduce(self):
        async def call(x):
            return (await self.mesh.all_reduce.call(x)).values()

        with tempfile.TemporaryDirectory() as folder:
            await self.mesh.join.call(f"{folder}/store")
            return await time_all_reduce(call)
