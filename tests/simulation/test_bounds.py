"""However many executions wait for a reader that has stalled, only so many bytes are sent to it."""

import asyncio
import functools

import pytest

import asyncdag
from asyncdag._wire.messages import Item, Put
from asyncdag._wire.payloads import size_of

from .world import EDGE_WINDOW, World

VALUE = "." * (EDGE_WINDOW // 4)
EXECUTIONS = 60
SLOTS = BATCH_SIZE = 2
MOST_SENT = 12 * len(VALUE)
"""An edge's window, with what the calls that are running at its two ends hold."""


class Stage(asyncdag.Actor):
    def __init__(self, released):
        self._released = released

    async def echo(self, value):
        await asyncio.sleep(0.01)
        return value

    async def once(self, value):
        yield value

    async def endless(self, value):
        while True:
            yield value

    async def stall(self, value):
        await self._released.wait()
        return value

    @asyncdag.batch(max_size=BATCH_SIZE, max_wait=0.01)
    async def stall_batch(self, values):
        return await self.stall(values)

    async def stall_stream(self, items):
        return await anext(await self.stall(items))


GRAPHS = {
    "from the caller": lambda first, last, value: last.stall.bind(value),
    "from a node": lambda first, last, value: last.stall.bind(first.echo.bind(value)),
    "to a batch": lambda first, last, value: last.stall_batch.bind(first.echo.bind(value)),
    "short streams": lambda first, last, value: last.stall_stream.bind(first.once.bind(value)),
}


class Stalled:
    def __init__(self):
        self.world = World(seed=0)
        self.released = asyncio.Event()
        self.sent = 0
        """The bytes of values that have left for the last actor."""
        self.world.watchers.append(self._count)

    def start(self):
        make = functools.partial(Stage, self.released)
        return [self.world.add_actor(make, {None: SLOTS}).handle for _ in range(2)]

    def _count(self, link, message):
        if type(message) in (Put, Item) and link.far.hub.incarnation is self.world.actors[-1].incarnation:
            self.sent += size_of(message.payload)

    async def check(self, call, executions=EXECUTIONS):
        results = asyncio.gather(*[call(VALUE) for _ in range(executions)])
        await self.world.come_to_rest()
        sent = self.sent
        self.released.set()
        assert await results == [VALUE] * executions
        assert 0 < sent <= MOST_SENT


@pytest.mark.parametrize(
    ("name", "options"),
    [*[(name, {}) for name in GRAPHS], ("from a node", {"sequential": True}), ("from a node", {"retries": 1})],
    ids=str,
)
def test_a_stalled_reader_holds_back_its_sender_and_later_gets_everything(name, options):
    async def main():
        async with asyncdag.compile(functools.partial(GRAPHS[name], *stalled.start()), **options) as graph:
            await stalled.check(graph.execute)

    stalled = Stalled()
    stalled.world.run(main)


def test_a_stalled_actor_holds_back_direct_calls():
    stalled = Stalled()
    stalled.world.run(lambda: stalled.check(stalled.start()[-1].stall))


def test_a_stalled_reader_holds_back_an_endless_stream():
    async def main():
        first, last = stalled.start()
        async with asyncdag.compile(lambda value: last.stall_stream.bind(first.endless.bind(value))) as graph:
            await stalled.check(graph.execute, executions=1)

    stalled = Stalled()
    stalled.world.run(main)
