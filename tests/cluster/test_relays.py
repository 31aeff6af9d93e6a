"""A value for several read-only readers on another machine crosses to it once."""

import asyncio
import contextlib

import pytest
from shared_memory import MIB, filled, home, needed
from support import start

import asyncdag

from .nodes import on, relayed

pytestmark = needed

SIZE = 4 * MIB


def look(array):
    seen = home(array), int(array.sum())
    array[:] = 0  # which must stay private
    return seen


def read_by(*readers):
    return lambda x: [reader.apply.options(readonly=True).bind(look, x) for reader in readers]


@pytest.fixture(scope="module")
def readers(cluster):
    return [on("left").remote() for _ in range(2)]


async def test_it_crosses_once_and_its_readers_share_it(readers):
    async with contextlib.AsyncExitStack() as stack:
        relays = [await stack.enter_async_context(relayed(reader)) for reader in readers]
        graph = await stack.enter_async_context(asyncdag.compile(read_by(*readers, *readers)))
        for number in (1, 2):
            seen = await graph.execute(filled(number, SIZE))
            assert seen == [(seen[0][0], number * SIZE)] * 4 and seen[0][0] is not None
        assert 2 * SIZE < sum(len(relay.sent) for relay in relays) < 2.1 * SIZE


async def test_each_machine_gets_its_own_copy_from_a_node(readers, near, right):
    async with asyncdag.compile(lambda: read_by(*readers, right, near)(near.apply.bind(filled, 1, SIZE))) as graph:
        homes, sums = zip(*await graph.execute(), strict=True)
    assert sums == (SIZE,) * 4 and homes[0] == homes[1] and len(set(homes)) == 3


async def test_a_reader_does_not_wait_for_one_whose_loop_is_blocked(readers, key):
    first, second = readers

    def pipeline(x):
        held_up = first.apply.options(readonly=True, concurrency_group="compute").bind(look, x)
        return held_up[1], second.record.bind(key, second.apply.options(readonly=True).bind(look, x)[1])

    async with asyncdag.compile(pipeline) as graph:
        blocked = start(first.block.options(concurrency_group="compute")(key))
        await first.until(key, "start")
        execution = start(graph.execute(filled(1, SIZE)))
        await second.until(key, SIZE)
        await first.open(key)
        assert await asyncio.gather(execution, blocked) == [(SIZE, SIZE), "unblocked"]


async def test_a_first_reader_with_no_room_makes_no_shared_memory(cluster, readers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ASYNCDAG_SHM_BYTES", "0")
        first = on("left").remote()
    async with asyncdag.compile(read_by(first, readers[0])) as graph:
        assert await graph.execute(filled(1, SIZE)) == [(None, SIZE)] * 2
