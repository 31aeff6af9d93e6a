"""A loop that is blocked is not silent, even to a link that is made meanwhile."""

import asyncio

import pytest
from support import collect, start

import asyncdag

from .gauges import soon

SILENCE = 3


@pytest.fixture(autouse=True)
def _short_silence(monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SILENCE_S", str(SILENCE))


async def test_first_calls_wait_for_a_loop_that_is_blocked_for_longer_than_the_silence_limit(a, b, c, board):
    async def compile_and_execute():
        async with asyncdag.compile(lambda x: a.echo.bind(b.echo.bind(x))) as graph:
            return await graph.execute("node")

    async def block(worker):
        return await worker.block("stall")

    # By way of another actor, so that this loop has no link to the blocked one yet.
    blocking = start(c.apply(block, a))
    await board.until("stall", "start")
    firsts = [
        start(a.echo("call")),
        start(collect(a.count("stream", 2))),
        start(compile_and_execute()),
        start(b.apply(a.echo, "from an actor")),
        start(asyncio.to_thread(asyncio.run, a.echo("from another loop"))),
    ]
    await asyncio.wait(firsts, timeout=3 * SILENCE, return_when=asyncio.FIRST_COMPLETED)
    board.open("stall")
    outcomes = await soon(asyncio.gather(blocking, *firsts, return_exceptions=True))
    assert outcomes == ["unblocked", "call", [0, 1], "node", "from an actor", "from another loop"]
