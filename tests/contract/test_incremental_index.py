import asyncio
import itertools
import random

import pytest
from support import Boom, collect, start

import asyncdag


async def locate(position, length):
    index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
    if length is None:
        raise Boom("unreadable")
    return await index.offset(position, length)


@pytest.mark.parametrize("order", ["forward", "reverse", "shuffled"])
async def test_offsets_are_running_sums_in_any_order_of_arrival_on_limit_one_readers(a, b, order):
    rng = random.Random(7)
    lengths = [rng.choice([0, 0, 1, 5, 1000]) for _ in range(60)]
    offsets = [0, *itertools.accumulate(lengths)]
    positions = {"forward": range(60), "reverse": range(59, -1, -1), "shuffled": rng.sample(range(60), 60)}[order]
    readers = asyncdag.pool([a, b])
    compiled = asyncdag.compile(lambda x: readers.apply.bind(locate, x[0], x[1]), concurrency_group="compute")
    async with compiled as graph:
        results = await collect(graph.map((position, lengths[position]) for position in positions))
    assert results == [offsets[position] for position in positions]


async def test_an_offset_comes_as_soon_as_the_lengths_before_it_are_known():
    async with asyncdag.open_state():
        third, second = start(locate(3, 1)), start(locate(1, 20))
        assert [await locate(0, 10), await second] == [0, 10]
        assert not third.done()
        assert [await locate(2, 0), await third] == [30, 30]


async def test_a_length_is_recorded_before_the_call_waits():
    async with asyncdag.open_state():
        calls = [start(locate(1, length)) for length in (5, 6)]
        (refused,), (accepted,) = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), ValueError)
        await locate(0, 3)
        assert await accepted == 3


async def test_repeating_is_harmless_but_another_length_is_an_error():
    async with asyncdag.open_state():
        assert [await locate(0, 4), await locate(1, 2), await locate(0, 4), await locate(1, 2)] == [0, 4, 0, 4]
        with pytest.raises(ValueError):
            await locate(0, 5)
        assert await locate(2, 0) == 6


@pytest.mark.parametrize(("position", "length"), [(-1, 1), (0, -1), (0.5, 1), (0, "3")])
async def test_a_bad_position_or_length_is_refused_and_not_recorded(position, length):
    async with asyncdag.open_state():
        with pytest.raises((TypeError, ValueError)):
            await locate(position, length)
        assert [await locate(0, 2), await locate(1, 2)] == [0, 2]


async def test_a_failed_chunk_breaks_the_wait_of_those_after_it(a):
    async with asyncdag.compile(lambda x: a.apply.bind(locate, x[0], x[1])) as graph:
        results = await collect(graph.map(enumerate([3, None, 4, 5]), return_exceptions=True))
    assert results[0] == 0
    assert [type(error) for error in results[1:]] == [Boom, asyncdag.BrokenStateError, asyncdag.BrokenStateError]
