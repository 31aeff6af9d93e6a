"""What the example tests share. Most of these functions run in a node, by way of `Worker.apply` or `Worker.run`."""

import asyncio
import uuid

from support import Counter, Flaky

import asyncdag

PATIENCE = 60
"""The seconds after which an execution counts as hanging."""


async def run(function, *args, **options):
    """Compile a function and execute it once. `Flaky` is retried, if there are retries."""
    async with asyncio.timeout(PATIENCE), asyncdag.compile(function, **{"retry_on": Flaky, **options}) as graph:
        return await graph.execute(*args)


def flaky(self, key, value=None, failures=1):
    """For `Worker.run`: raise `Flaky` at the first so many runs, and then give `value`."""
    self.board.note((key, "flaky"), "run")
    if self.board.counts[(key, "flaky"), "run"] <= failures:
        raise Flaky(key)
    return value


def ticket(*after):
    """Give another result at each run."""
    return {"id": uuid.uuid4().hex, "kind": "ticket"}


async def counter():
    return await asyncdag.current_state().create("counter", Counter, exist_ok=True)


async def count_one(*after):
    return await (await counter()).add()
