"""Joins the given address, and shuts down with a detached actor, a tidy one and one that will not stop."""

import asyncio
import contextlib
import os
import pathlib
import sys
import threading
import time

import ray

import asyncdag

FOLDER = pathlib.Path.cwd()


class Resident(asyncdag.Actor):
    def __init__(self, name):
        self.name = name

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        if self.name == "stubborn":
            threading.Event().wait()
        (FOLDER / f"left-{self.name}").touch()

    async def pid(self):
        return os.getpid()


async def pids(actors):
    return [await actor.pid() for actor in actors]


asyncdag.init(address=sys.argv[1])
actors = [
    Resident.options(name="detached", lifetime="detached").remote("detached"),
    Resident.remote("tidy"),
    Resident.options(max_restarts=-1).remote("stubborn"),
]
print("pids", *asyncio.run(pids(actors)))
input()
began = time.monotonic()
asyncdag.shutdown()
print("waited", time.monotonic() - began)
assert not ray.is_initialized()
