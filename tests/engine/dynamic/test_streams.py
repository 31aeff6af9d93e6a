"""Reading a streaming node, and functions that are streams."""

import asyncio
import contextlib

import pytest
from support import REQUEST, Boom, Flaky, cancel, collect, describe, settle, start

import asyncdag

from .helpers import items, run, until_count


async def gated(self, key, stop):
    """For `Worker.generate`."""
    await self.hold(key)
    for number in range(stop):
        yield number


async def test_a_generator_yields_values_and_nodes_and_then_a_streams_items(a, b, key):
    async def answer(stop):
        sources = a.echo.bind(["source"])
        yield {"sources": sources}
        async for item in b.doubled.bind(a.count.bind(key, stop)):
            yield item
        yield a.add.bind(sources, ["again"])

    assert await items(answer, 3) == [{"sources": ["source"]}, 0, 2, 4, ["source", "again"]]


async def test_a_function_may_return_a_streaming_node_or_a_generator(a, b, key):
    async def inner(stop):
        yield a.echo.bind(stop)

    async def choose(stop):
        b.record.bind(key, "also")
        return a.count.bind(key, stop) if await a.echo.bind(stop) else inner(stop)

    assert await items(choose, 3) == [0, 1, 2]
    assert await items(choose, 0) == [0]
    assert await b.log(key) == ["also"] * 2


@pytest.mark.parametrize("kept", [False, True])
async def test_leaving_the_loop_closes_the_stream(a, key, kept):
    async def pipeline():
        streams = [a.count.bind(key)]
        async for item in streams[0] if kept else streams.pop():
            if item == 2:
                break
        await a.until(key, "closed")
        return item

    assert await run(pipeline) == 2


@pytest.mark.parametrize("read", [False, True])
async def test_leaving_the_function_closes_the_stream(a, key, read):
    leaked = []

    async def pipeline():
        leaked.append(a.count.bind(key))
        await a.until(key, "start")
        return [await anext(leaked[0]), await anext(leaked[0])] if read else []

    assert await run(pipeline) == ([0, 1] if read else [])
    await a.until(key, "closed")


async def test_aclosing_takes_a_streaming_node(a, key):
    async def pipeline():
        async with contextlib.aclosing(a.count.bind(key)) as stream:
            first = await anext(stream)
        await a.until(key, "closed")
        return first

    assert await run(pipeline) == 0


async def test_a_caller_that_leaves_closes_the_generator_and_its_streams(a, b, key):
    async def answer():
        try:
            async for item in a.count.bind(key):
                yield item
        finally:
            await b.record.bind(key, "cleaned up")

    async with asyncdag.compile(answer) as graph:
        async with graph.stream() as stream:
            assert await anext(stream) == 0
        assert await b.log(key) == ["cleaned up"]
        await a.until(key, "closed")
        async for _ in graph.stream():
            break
        await a.until(key, "closed", 2)


async def test_cancelling_a_wait_for_an_item_cancels_the_stream(a, key):
    async def pipeline():
        reading = start(collect(a.generate.bind(gated, key, 1)))
        await a.until(key, "start")
        await cancel(reading)
        await a.until(key, "cancelled")

    await run(pipeline)


async def test_a_streams_readers_can_be_named_until_its_first_item(a, b, c, key):
    async def pipeline():
        stream = a.generate.bind(gated, key, 50)
        first = b.collect.bind(stream)
        await a.until(key, "start")
        second, own = c.collect.bind(c.doubled.bind(stream)), aiter(stream)
        await b.echo.bind()
        await a.open(key)
        seen = await collect(own)
        await first
        for late in (lambda: b.collect.bind(stream), lambda: collect(stream)):
            with pytest.raises(asyncdag.Error, match="has given its first item"):
                await late()
        return seen, first, second

    numbers = list(range(50))
    assert await run(pipeline) == (numbers, numbers, [2 * number for number in numbers])


async def test_a_stream_with_no_reader_yet_loses_nothing_and_keeps_its_bound(a, b, key):
    async def pipeline():
        stream = a.count.bind(key, 3000)
        await a.until(key, "start")
        await settle(a)
        assert await a.produced(key) <= 1024
        return b.collect.bind(stream)

    assert await run(pipeline) == list(range(3000))


async def test_a_slow_caller_holds_the_producer_back(a, key):
    async def answer():
        stream = a.count.bind(key)
        async for item in stream:
            yield item

    async with asyncdag.compile(answer) as graph, graph.stream() as stream:
        await anext(stream)
        for _ in range(10):
            await settle(a)
        assert await a.produced(key) < 2100


async def test_one_reader_may_leave_while_another_reads_on(a, b, key):
    async def pipeline():
        stream = a.count.bind(key, 3000)
        everything = b.collect.bind(stream)
        async for _ in stream:
            break
        return everything

    assert await run(pipeline) == list(range(3000))


async def test_a_reader_may_wait_for_another_reader_of_its_stream(a, b, c, key):
    async def compare(stream, earlier):
        return await collect(stream) == earlier

    async def pipeline():
        stream = a.count.bind(key, 5000)
        earlier = b.collect.bind(stream)
        same = c.apply.bind(compare, stream, earlier)
        return await same

    assert await run(pipeline) is True


async def test_after_waits_for_a_stream_to_end(a, key):
    async def pipeline():
        stream = a.count.bind(key, 2000)
        await a.until(key, "start")
        return await a.record.options(after=stream).bind(key, "after")

    await run(pipeline)
    assert await a.log(key) == ["start", "closed", "after"]


@pytest.mark.parametrize("kept", [False, True])
async def test_a_streams_exception_follows_its_items(a, key, kept):
    async def pipeline():
        streams, seen = [a.count.bind(key, 3, Boom("midway"))], []
        with pytest.raises(Boom, match="midway") as caught:
            async for item in streams[0] if kept else streams.pop():
                seen.append(item)
        assert describe(caught.value).count("Raised in node Worker.count") == 1
        return seen

    assert await run(pipeline) == [0, 1, 2]


async def test_an_unshown_failure_ends_the_stream_after_its_items(a):
    async def answer():
        a.fail.bind("unseen")
        yield 1

    async with asyncdag.compile(answer) as graph, graph.stream() as stream:
        assert await anext(stream) == 1
        with pytest.raises(Boom, match="unseen"):
            await anext(stream)


async def test_return_in_a_node_is_the_last_item_even_while_the_generator_is_paused(a, b, key):
    async def answer():
        b.hold.bind(key)
        await b.until(key, "start")
        a.throw.bind(asyncdag.Return("last"), a.hold.bind(key))
        yield "first"
        yield "never"

    async with asyncdag.compile(answer) as graph, graph.stream() as stream:
        assert await anext(stream) == "first"
        await a.open(key)
        await b.until(key, "cancelled")
        assert await collect(stream) == ["last"]


async def test_the_generator_keeps_its_context_apart_from_its_callers(a):
    async def answer():
        REQUEST.set("inner")
        yield 1
        yield a.echo.bind(REQUEST.get())

    async with asyncdag.compile(answer) as graph, graph.stream() as stream:
        await anext(stream)
        assert REQUEST.get() is None
        with pytest.raises(asyncdag.CompileError, match="outside any execution"):
            await a.echo.bind()
        assert await start(anext(stream)) == "inner"


async def unsteady(self, key, before):
    """For `Worker.generate`: at the first run, raise after so many items."""
    self.board.note(key, "run")
    for number in range(3):
        if number == before and self.board.counts[key, "run"] == 1:
            raise Flaky
        yield number


@pytest.mark.parametrize("kept", [False, True])
async def test_a_stream_is_retried_unless_it_has_given_the_function_an_item(a, key, kept):
    async def pipeline(before):
        streams = [a.generate.bind(unsteady, (key, before), before)]
        return [item async for item in (streams[0] if kept else streams.pop())]

    assert await run(pipeline, 0, retries=1, retry_on=Flaky) == [0, 1, 2]
    with pytest.raises(Flaky):
        await run(pipeline, 1, retries=1, retry_on=Flaky)
    assert await a.log((key, 1)) == ["run"]


async def test_a_stream_runs_again_for_all_of_its_readers(a, b, c, key):
    async def pipeline():
        stream = a.generate.bind(unsteady, key, 2)
        readers = b.collect.bind(stream), c.collect.bind(stream)
        return await asyncio.gather(*readers)

    assert await run(pipeline, retries=1, retry_on=Flaky) == [[0, 1, 2]] * 2
    await until_count(a, "held", 0)


@pytest.mark.parametrize("form", ["returned", "yielded"])
@pytest.mark.parametrize("ending", [Boom("midway"), asyncdag.Return("last")], ids=["exception", "Return"])
async def test_a_slow_caller_gets_every_item_before_a_streams_ending(a, key, form, ending):
    async def returned():
        return a.count.bind(key, 5, ending)

    async def yielded():
        async for item in a.count.bind(key, 5, ending):
            yield item

    async with asyncdag.compile(returned if form == "returned" else yielded) as graph, graph.stream() as stream:
        seen = [await anext(stream)]
        await a.until(key, "closed")
        await settle(a)
        try:
            async for item in stream:
                seen.append(item)
        except Boom:
            seen.append("raised")
    assert seen == [0, 1, 2, 3, 4, "raised" if type(ending) is Boom else "last"]


async def test_a_streams_exception_is_shown_once_for_all_of_its_readers(a, b, key):
    async def pipeline():
        stream = a.count.bind(key, 2, Boom("midway"))
        b.collect.bind(stream)
        try:
            return await collect(stream)
        except Boom:
            return "fallback"

    assert await run(pipeline) == "fallback"


async def test_a_stream_whose_wait_was_cancelled_says_so(a, key):
    async def pipeline():
        stream = aiter(a.generate.bind(gated, key, 1))
        wait = start(anext(stream))
        await a.until(key, "start")
        await cancel(wait)
        await anext(stream)

    with pytest.raises(asyncdag.Error, match="wait for an item failed or was cancelled"):
        await run(pipeline)
