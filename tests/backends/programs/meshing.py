"""Makes a mesh, and waits to be killed."""

import os

import ray

import asyncdag


class Rank(asyncdag.Actor, max_restarts=-1):
    def place(self):
        return f"{os.getpid()} {ray.get_runtime_context().get_placement_group_id()}"


async def main():
    mesh = asyncdag.mesh(Rank, 2).remote()
    print("ranks", *await mesh.place(), flush=True)
    input()


asyncdag.run(main())
