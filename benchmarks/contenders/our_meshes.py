"""The rows in which asyncdag calls a mesh."""

import asyncdag
from benchmarks import values
from benchmarks.workloads import RANKS, AsyncNodes, time_all_reduce, time_graph


class Rank(AsyncNodes, asyncdag.Actor):
    def all_reduce(self, x):
        return values.all_reduce(x)


class Meshes:
    async def ranks(self, shape):
        async with asyncdag.mesh(Rank, shape.actors).remote() as mesh:
            return await time_graph(getattr(mesh, shape.method), shape)

    async def all_reduce(self):
        async with asyncdag.mesh(Rank, RANKS, process_group="gloo").remote() as mesh:
            return await time_all_reduce(mesh.all_reduce)
