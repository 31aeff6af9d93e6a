"""Runs a graph on an embedded Ray, prints "ready", and goes on until its input is closed.

The argument says how it runs: with `asyncdag.run`, or on a plain loop with no `init` or `shutdown`.
"""

import asyncio
import contextlib
import pathlib
import sys

import asyncdag

FOLDER = pathlib.Path.cwd()


class Stage(asyncdag.Actor, concurrency_groups={"io": 1}):
    def __init__(self, name):
        self.name = name

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        await asyncio.sleep(0)
        (FOLDER / f"left-{self.name}-{group}").touch()

    async def double(self, value):
        return 2 * value

    async def ticks(self):
        while True:
            yield


async def main():
    first, second = Stage.remote("first"), Stage.remote("second")
    graph = await asyncdag.compile(lambda x: second.double.bind(first.double.bind(x)))
    kept = await graph.execute(bytes(2**20))
    assert len(kept) == 2**22
    stream = first.ticks()
    await anext(stream)  # left open, as is the graph

    closed = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, closed.set)
    print("ready")
    while not closed.is_set():
        assert await graph.execute(1) == 4


{"run": asyncdag.run, "plain": asyncio.run}[sys.argv[1]](main())
