import asyncio
import collections.abc
import gc
import threading

import pytest
from support import REQUEST, Boom, cancel, collect, settle, start

import asyncdag

# The window, the item that was read, and one that the producer may hold while it waits for credit.
MOST_PRODUCED = 1024 + 2


async def test_a_direct_call_to_a_generator_is_a_stream(a, key):
    assert await collect(a.count(key, 5000)) == list(range(5000))
    assert await collect(a.count(key, 0)) == []


async def test_a_node_reduces_a_stream(a, b, key):
    async def total(items):
        return isinstance(items, collections.abc.AsyncIterator), sum([item async for item in items])

    async with asyncdag.compile(lambda n: b.apply.bind(total, a.count.bind(key, n))) as graph:
        assert await asyncio.gather(*map(graph.execute, [0, 4, 3000])) == [(True, 0), (True, 6), (True, 4_498_500)]


async def test_streams_chain_and_stay_apart(a, b, c, key):
    async with asyncdag.compile(lambda n: c.doubled.bind(b.doubled.bind(a.count.bind(key, n)))) as graph:
        results = await asyncio.gather(*(collect(graph.stream(n)) for n in (3, 2500, 0)))
    assert results == [list(range(0, 4 * n, 4)) for n in (3, 2500, 0)]


async def test_execute_and_stream_each_refuse_the_others_graph(a, key):
    async with asyncdag.compile(lambda: a.count.bind(key, 1)) as graph:
        with pytest.raises(TypeError, match="stream"):
            await graph.execute()
    async with asyncdag.compile(lambda: a.echo.bind()) as graph:
        with pytest.raises(TypeError, match="execute"):
            await collect(graph.stream())
    assert await a.log(key) == []


async def test_a_stream_among_other_outputs_is_refused(a, key):
    with pytest.raises(asyncdag.CompileError, match="stream"):
        await asyncdag.compile(lambda: (a.count.bind(key, 1), a.echo.bind()))


async def test_a_stream_starts_on_entry_or_at_the_first_item(a, key):
    async with asyncdag.compile(lambda key: a.count.bind(key, 2)) as graph:
        iterated, entered = graph.stream((key, "iterated")), graph.stream((key, "entered"))
        await settle(a)
        assert await a.log((key, "iterated")) == await a.log((key, "entered")) == []
        assert await collect(iterated) == [0, 1]
        async with entered as items:
            await a.until((key, "entered"), "start")
            assert await collect(items) == [0, 1]


async def test_an_item_arrives_while_the_producer_still_runs(a, b, key):
    async def two(self):
        yield 1
        yield await self.hold(key, 2)

    async with asyncdag.compile(lambda: b.doubled.bind(a.generate.bind(two))) as graph, graph.stream() as items:
        assert await anext(items) == 2
        await a.open(key)
        assert [await anext(items), await anext(items, "end")] == [4, "end"]


async def test_each_reader_gets_every_item(a, b, c, key):
    def pipeline():
        numbers = a.count.bind(key, 3000)
        return [worker.collect.bind(numbers) for worker in (a, b, b, c)]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == [list(range(3000))] * 4
    assert await a.log(key) == ["start", "closed"]


async def test_an_item_is_captured_when_it_is_yielded(a):
    async def growing(self):
        items = []
        for number in range(3):
            items.append(number)
            yield items

    async with asyncdag.compile(lambda: a.collect.bind(a.generate.bind(growing))) as graph:
        assert await graph.execute() == [[0], [0, 1], [0, 1, 2]]


async def test_a_stalled_reader_paces_the_producer_while_the_link_serves_others(a, key):
    async with a.count(key) as items:
        assert await anext(items) == 0
        await settle(a)
        assert await collect(a.count((key, "other"), 3000)) == list(range(3000))
        assert await a.produced(key) <= MOST_PRODUCED
        assert [await anext(items) for _ in range(3000)] == list(range(1, 3001))


async def test_the_slowest_reader_paces_the_producer(a, b, c, key):
    async def slow(self, items):
        first = await anext(items)
        await self.hold(key)
        return [first] + [item async for item in items]

    def pipeline():
        numbers = a.count.bind(key, 5000)
        return b.run.bind(slow, numbers), c.collect.bind(numbers)

    async with asyncdag.compile(pipeline) as graph:
        execution = start(graph.execute())
        await b.until(key, "start")
        await settle(a, c)
        assert await a.produced(key) <= MOST_PRODUCED
        await b.open(key)
        assert await execution == (list(range(5000)),) * 2


async def test_fewer_large_items_are_let_ahead(a, key):
    async def large(self):
        for number in range(300):
            self.kept[key] = number + 1
            yield bytes(2**21)

    async with a.generate(large) as items:
        assert len(await anext(items)) == 2**21
        await settle(a)
        assert await a.produced(key) < 300


async def test_a_producer_and_its_readers_share_one_slot(a, key):
    def pipeline():
        return a.collect.bind(a.doubled.bind(a.count.bind(key, 3000)))

    async with asyncdag.compile(pipeline, concurrency_group="compute") as graph:
        assert await asyncio.gather(graph.execute(), graph.execute()) == [list(range(0, 6000, 2))] * 2


async def test_a_producer_that_waits_for_credit_holds_no_slot(a, key):
    async with a.count.options(concurrency_group="compute")(key) as items:
        await anext(items)
        assert await a.echo.options(concurrency_group="compute")(1) == 1


async def test_a_reader_gives_up_its_slot_to_wait_and_takes_one_to_go_on(a, b, key):
    async def one(self):
        yield await self.hold(key, "item")

    async def read(self, items):
        self.board.note(key, "reading")
        async for item in items:
            self.board.note(key, item)

    reader = b.run.options(concurrency_group="compute")
    async with asyncdag.compile(lambda: reader.bind(read, a.generate.bind(one))) as graph:
        execution = start(graph.execute())
        await b.until(key, "reading")
        holder = start(b.hold.options(concurrency_group="compute")(key))
        await b.until(key, "start")
        await a.open(key)
        await settle(a, b)
        await b.open(key)
        await asyncio.gather(execution, holder)
    assert await b.log(key) == ["reading", "start", "end", "item"]


@pytest.mark.parametrize("relayed", [False, True])
async def test_a_failing_producer_raises_in_the_caller_after_its_items(a, b, key, relayed):
    def pipeline():
        numbers = a.count.bind(key, 2000, Boom("ran dry"))
        return b.doubled.bind(numbers) if relayed else numbers

    received = []
    async with asyncdag.compile(pipeline) as graph:
        with pytest.raises(Boom, match="ran dry"):
            async for item in graph.stream():
                received.append(item)
    assert received == [number * (2 if relayed else 1) for number in range(2000)]


async def test_a_producers_exception_fails_the_execution_only_if_a_reader_lets_it_out(a, b, key):
    async def read(items, tolerant):
        received = []
        try:
            async for item in items:
                received.append(item)
        except Boom:
            if not tolerant:
                raise
            received.append("failed")
        return received

    async with asyncdag.compile(lambda x: b.apply.bind(read, a.count.bind(key, 2, Boom()), x)) as graph:
        assert await graph.execute(True) == [0, 1, "failed"]
        with pytest.raises(Boom):
            await graph.execute(False)


async def test_a_cancelled_producer_never_seems_to_end_normally(a):
    async def cancelled(self):
        yield 1
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async with a.generate(cancelled) as items:
        assert await anext(items) == 1
        with pytest.raises((asyncdag.Error, asyncio.CancelledError)):
            await anext(items)


async def test_an_item_that_does_not_pickle_fails_the_stream_in_its_place(a):
    async def spoiled(self):
        yield 1
        yield threading.Lock()
        yield 3

    async with a.generate(spoiled) as items:
        assert await anext(items) == 1
        with pytest.raises(asyncdag.Error, match=r"Worker\.generate"):
            await anext(items)


@pytest.mark.parametrize("way", ["leave", "aclose", "drop", "cancel"])
async def test_leaving_a_stream_early_runs_the_producers_finally(a, b, key, way):
    async with asyncdag.compile(lambda: b.doubled.bind(a.count.bind(key))) as graph:
        items = graph.stream()
        if way == "leave":
            async with items:
                await anext(items)
        else:
            await anext(items)
        if way == "aclose":
            await items.aclose()
        elif way == "cancel":
            reading = start(collect(items))
            await settle(a)
            await cancel(reading)
        elif way == "drop":
            del items
            gc.collect()
        await a.until(key, "closed")
        assert await a.log(key) == ["start", "closed"]


async def test_a_reader_that_returns_early_ends_an_endless_producer(a, b, key):
    async def first(items):
        return await anext(items)

    async with asyncdag.compile(lambda: b.apply.bind(first, a.count.bind(key))) as graph:
        assert await graph.execute() == 0
        await a.until(key, "closed")


async def test_a_reader_that_never_reads_does_not_stall_the_others(a, b, c, key):
    def pipeline():
        numbers = a.count.bind(key, 3000)
        return b.whoami.bind(numbers), c.collect.bind(numbers)

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == ("b", list(range(3000)))


async def test_closing_the_graph_fails_its_streams(a, key):
    async with asyncdag.compile(lambda: a.count.bind(key)) as graph:
        items = graph.stream()
        await anext(items)
    with pytest.raises(asyncdag.GraphClosedError):
        await collect(items)
    await a.until(key, "closed")


async def test_a_stream_cannot_be_read_twice(a, b, key):
    async def twice(items):
        return [item async for item in items], [item async for item in items]

    items = a.count(key, 2)
    assert await collect(items) == [0, 1]
    with pytest.raises(RuntimeError):
        await collect(items)
    async with asyncdag.compile(lambda: b.apply.bind(twice, a.count.bind(key, 2))) as graph:
        with pytest.raises(RuntimeError):
            await graph.execute()


async def test_return_gives_the_last_item_of_a_stream(a, b, key):
    def cached():
        raise asyncdag.Return("hit")

    async def cut_short(self):
        yield 1
        raise asyncdag.Return("last")

    async with asyncdag.compile(lambda: b.count.bind(key, a.apply.bind(cached))) as graph:
        assert await collect(graph.stream()) == ["hit"]
    assert await b.log(key) == []
    async with asyncdag.compile(lambda: a.generate.bind(cut_short)) as graph:
        assert await collect(graph.stream()) == [1, "last"]


async def test_a_producer_keeps_its_context_between_items(a):
    async def introduce(self):
        for _ in range(2000):
            yield REQUEST.get(), asyncdag.current().node

    asyncdag.propagate(REQUEST)
    REQUEST.set("r1")
    assert set(await collect(a.generate(introduce))) == {("r1", "Worker.generate")}
