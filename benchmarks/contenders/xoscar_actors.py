"""xoscar, on uvloop and Unix sockets, with an actor in each process. The caller awaits each hop."""

import asyncio

import xoscar

from benchmarks.contenders import Base
from benchmarks.workloads import AsyncNodes, time_graph


class Stage(AsyncNodes, xoscar.StatelessActor):
    """It takes no lock, so calls overlap."""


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
