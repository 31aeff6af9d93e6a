"""xoscar, on uvloop and Unix sockets, with an actor in each process. The caller awaits each hop."""

import asyncio

import xoscar

from benchmarks import values
from benchmarks.contenders import Base
from benchmarks.workloads import NAP, time_graph


class Stage(xoscar.StatelessActor):  # It takes no lock, so calls overlap.
    async def add(self, x):
        return x + 1

    async def nap(self, x):
        await asyncio.sleep(NAP)
        return x + 1

    async def step(self, record):
        return values.next_record(record)

    async def add_in_place(self, x):
        return values.add_in_place(x)

    async def same(self, x):
        return x

    async def touch(self, x):
        return values.touch(x)


class Xoscar(Base):
    async def start(self):
        # The pool's main process is this one, which is what lets the caller use the Unix sockets.
        self.pool = await xoscar.create_actor_pool("127.0.0.1:0", n_process=4, use_uvloop=True)
        self.stages = [await xoscar.create_actor(Stage, address=address) for address in self.pool.sub_processes]

    async def stop(self):
        await self.pool.stop()

    async def graph(self, shape):
        methods = [getattr(stage, shape.method) for stage in self.stages[: shape.actors]]

        async def call(x):
            if shape.fan_out:
                return await asyncio.gather(*(method(x) for method in methods))
            for method in methods:
                x = await method(x)
            return x

        return await time_graph(call, shape)
