import asyncio

from support import Flaky

import asyncdag


async def run(function, *args, **options):
    async with asyncdag.compile(function, **options) as graph:
        return await graph.execute(*args)


async def items(function, *args, **options):
    async with asyncdag.compile(function, **options) as graph:
        return [item async for item in graph.stream(*args)]


async def count(worker, what):
    """Count something that an actor's loops have. It is asked through the backend, so it is no call itself."""

    async def look(process):
        loops = list(process.loops.values())
        runners = [
            runner
            for loop in loops
            for partition in list(loop.partitions.values())
            for runner in partition.runners.values()
        ]
        return {
            "held": sum(len(held_values) for loop in loops for held_values in list(loop.held_values.values())),
            "kept": sum(len(loop.cache) for loop in loops),
            "calls": sum(loop.resources.active for loop in loops),
            "joins": sum(len(runner.joins) for runner in runners),
            "partitions": sum(len(loop.partitions) for loop in loops),
        }

    return (await worker._target.ref.ask(look, patient=True))[what]


async def until_count(worker, what, expected):
    async with asyncio.timeout(20):
        while await count(worker, what) != expected:
            await asyncio.sleep(0.002)


async def nothing_left(*workers):
    for worker in workers:
        for what in ("calls", "joins", "held", "kept"):
            await until_count(worker, what, 0)


def flaky(self, key, failures, value=None):
    """For `Worker.run`: raise `Flaky` at the first so many runs."""
    self.board.note(key, "run")
    if self.board.counts[key, "run"] <= failures:
        raise Flaky(key)
    return value
