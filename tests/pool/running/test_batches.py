"""Batch methods with several parameters, and those that stream."""

import asyncio
import itertools

import numpy as np
import pytest
from support import Boom, Worker, cancel, collect, describe, settle, start

import asyncdag

from .actors import eventually


class Batcher(Worker):
    @asyncdag.batch(max_size=3, max_wait=60)
    async def scale(self, numbers, factors=2, *, offsets=0):
        return [(n * f + o, len(numbers)) for n, f, o in zip(numbers, factors, offsets, strict=True)]

    @asyncdag.batch(max_size=2, max_wait=60)
    async def spell(self, words, keys):
        try:
            for at in itertools.count():
                self.kept[keys[0]] = at
                yield [letter(word, at) for word in words]
        finally:
            self.board.note(keys[0], "closed")

    @asyncdag.batch(max_size=2, max_wait=60)
    async def by(self, functions):
        async for step in functions[0](self):
            yield step


def letter(word, at):
    if word is None:
        return at
    return StopAsyncIteration if at >= len(word) else Boom(word) if word[at] == "!" else word[at]


@pytest.fixture(scope="module")
def batcher(backend):
    return Batcher.remote()


async def test_each_parameter_is_a_list_with_defaults_filled_in(batcher):
    async def awaiting(number):
        return batcher.scale.bind(offsets=1, numbers=batcher.echo.bind(number))

    async with asyncdag.compile(lambda x: batcher.scale.bind(x, x)) as fixed, asyncdag.compile(awaiting) as graph:
        assert await asyncio.gather(batcher.scale(5), fixed.execute(3), graph.execute(7)) == [(10, 3), (9, 3), (15, 3)]
    with pytest.raises(TypeError, match="numbers"):
        batcher.scale(factors=2)


def test_a_batch_method_must_name_its_parameters():
    class Vague(asyncdag.Actor):
        @asyncdag.batch(max_size=2, max_wait=0)
        async def method(self, *lists): ...

    with pytest.raises(TypeError, match="one list for each"):
        Vague.remote()


async def test_each_caller_gets_its_own_stream_and_the_generator_is_closed_after_the_last(batcher, key):
    async def awaiting(word):
        return batcher.doubled.bind(batcher.spell.bind(word, key))

    async with asyncdag.compile(awaiting) as graph:
        streams = collect(batcher.spell("hi", key)), collect(graph.stream("there"))
        assert await asyncio.gather(*streams) == [["h", "i"], ["tt", "hh", "ee", "rr", "ee"]]
    await batcher.until(key, "closed")
    assert await batcher.produced(key) == 5


async def test_an_exception_in_the_list_ends_that_stream_alone(batcher, key):
    good, seen = start(collect(batcher.spell("good", key))), []
    with pytest.raises(Boom, match="no!"):
        async for item in batcher.spell("no!", key):
            seen.append(item)
    assert (seen, await good) == (["n", "o"], list("good"))


async def test_a_batch_goes_on_while_one_caller_reads_and_keeps_to_the_slowest(batcher, key):
    async with batcher.spell(None, key) as slow, batcher.spell(None, key) as quick:
        assert await asyncio.gather(anext(slow), anext(quick)) == [0, 0]
        for expected in range(1, 1000):
            assert await anext(quick) == expected
        await settle(batcher)
        assert await batcher.produced(key) < 1100
        await slow.aclose()
        for expected in range(1000, 3000):
            assert await anext(quick) == expected
    await batcher.until(key, "closed")


async def ends(self):
    buffer = np.zeros(2**14)
    for number in range(2):
        buffer[:] = number
        yield [buffer, buffer]


async def test_the_generators_end_ends_every_stream_and_items_are_captured(batcher):
    for items in await asyncio.gather(collect(batcher.by(ends)), collect(batcher.by(ends))):
        assert [item.max() for item in items] == [0, 1]


@pytest.mark.parametrize(("last", "message"), [(Boom("midway"), "midway"), ([1], "2 items, but returned 1")])
async def test_a_generator_that_raises_or_miscounts_fails_every_stream_after_its_items(batcher, last, message):
    async def steps(self):
        yield [1, 1]
        if isinstance(last, Exception):
            raise last
        yield last

    async def read():
        async with batcher.by(steps) as stream:
            assert await anext(stream) == 1
            with pytest.raises((Boom, asyncdag.Error), match=message):
                await anext(stream)

    await asyncio.gather(read(), read())


async def test_a_generator_that_waits_is_cancelled_when_all_have_left(batcher, key):
    async def steps(self):
        yield [1, StopAsyncIteration()]
        await self.hold(key)

    async with batcher.by(steps) as first:
        assert await collect(batcher.by(steps)) == []
        assert await anext(first) == 1
        await batcher.until(key, "start")
    await batcher.until(key, "cancelled")


class Packer(Worker):
    @asyncdag.batch(max_size=10, max_wait=60, size=len)
    async def pack(self, texts):
        return [texts] * len(texts)

    @asyncdag.batch(max_size=1, max_wait=60, size=lambda count, each: count * each)
    async def weigh(self, counts, each=0.25):
        return [len(counts)] * len(counts)

    @asyncdag.batch(max_size=10, max_wait=0, size=lambda size: size)
    async def total(self, sizes):
        await asyncio.sleep(0)
        return [(sum(sizes), len(sizes))] * len(sizes)

    async def through_self(self, text):
        return await self.pack(text)


@pytest.fixture(scope="module")
def packer(backend):
    return Packer.remote()


async def test_a_batch_is_bounded_by_the_sum_of_its_sizes_and_a_larger_item_goes_alone(packer):
    texts = ["aaaa", "", "bbbb", "ccc", "d" * 11, "eeeee", "fffff"]
    batches = [["aaaa", "", "bbbb"]] * 3 + [["ccc"], ["d" * 11]] + [["eeeee", "fffff"]] * 2
    assert await asyncio.gather(*map(packer.pack, texts)) == batches
    assert await asyncio.gather(*map(packer.through_self, texts[-2:])) == batches[-2:]


async def test_the_size_takes_all_the_parameters_and_may_be_a_fraction(packer):
    assert await asyncio.gather(packer.weigh(1), packer.weigh(2), packer.weigh(2, each=0.125)) == [3] * 3


async def test_a_backlog_of_sized_items_fills_its_batches(packer):
    sizes = [number % 4 for number in range(400)]
    results = await asyncio.gather(*map(packer.total, sizes))
    assert max(total for total, _ in results) <= 10
    assert sum(1 / count for _, count in results) < 1.5 * sum(sizes) / 8


async def test_small_items_that_queued_behind_a_large_one_share_one_batch(backend, key):
    class Single(Packer, max_concurrency=1):
        @asyncdag.method(concurrency_group="wide")
        async def release(self, key):
            await self.open(key)

    async with Single.remote() as single:
        held = start(single.hold(key))
        await single.until.options(concurrency_group="wide")(key, "start")
        results = asyncio.gather(*map(single.total, [10, *[0.0625] * 160]))
        pool = asyncdag.pool([single])

        async def have_arrived():
            return (await asyncdag.replicas(pool).statistics())[0].in_flight == 162

        await eventually(have_arrived)
        await single.release(key)
        await held
        assert await results == [(10, 1), *[(10, 160)] * 160]


@pytest.mark.parametrize(
    ("bad", "error"), [(-1, ValueError), (float("nan"), ValueError), ("3", TypeError), (None, TypeError)]
)
async def test_an_item_without_a_valid_size_fails_alone(packer, bad, error):
    before, failed, after = await asyncio.gather(*map(packer.total, [3, bad, 7]), return_exceptions=True)
    assert type(failed) is error and "size function of Packer.total" in str(failed)
    assert before[0] in (3, 10) and after[0] in (7, 10)
    with pytest.raises(error, match="size function"):
        await Packer().total(bad)


async def test_a_size_that_raises_or_a_cancelled_item_leaves_the_others_their_batch(packer):
    first, cancelled = start(packer.pack("aaaaa")), start(packer.pack("bbbb"))
    with pytest.raises(TypeError, match="has no len") as caught:
        await packer.pack(5)
    assert "size function of the batch method Packer.pack" in describe(caught.value)
    await cancel(cancelled)
    await settle(packer)
    assert await packer.pack("ccccc") == await first == ["aaaaa", "ccccc"]


def test_a_size_must_be_a_plain_function():
    for size in (3, asyncio.sleep):
        with pytest.raises(TypeError, match="size must be a plain function"):
            asyncdag.batch(max_size=1, max_wait=0, size=size)
