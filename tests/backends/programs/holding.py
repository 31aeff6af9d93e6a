"""Joins `RAY_ADDRESS`, and waits in a graph on the actor with the given name."""

import sys

import asyncdag


async def main():
    worker = asyncdag.get_actor(sys.argv[1])
    graph = await asyncdag.compile(lambda key: worker.hold.bind(key))
    await graph.execute("held")


asyncdag.run(main())
