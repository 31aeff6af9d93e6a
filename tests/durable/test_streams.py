"""The streams of a run: their failures, their readers, and what follows a retry, a close or a drain."""

import asyncio
import contextlib

import pytest
from stores import sql, until
from support import Boom, Flaky, Worker, collect, crash, start

import asyncdag
from asyncdag._durable import stream_writer


@pytest.fixture
def location(tmp_path):
    """Nothing here depends on the kind of store."""
    return str(tmp_path / "store.db")


@pytest.fixture(params=["durable", "ordinary"])
def options(request, store):
    """The options of `compile`, with a store and without, so that a test also shows that the two agree."""
    return {"store": store} if request.param == "durable" else {}


async def execute(function, **options):
    async with asyncdag.compile(function, **options) as graph:
        return await graph.execute()


def count_events(location, kind):
    return len(sql(location, f"SELECT 1 FROM asyncdag_events WHERE kind = '{kind}'"))


async def until_stored(location, kind, count=1):
    await until(lambda: count_events(location, kind) >= count)


async def read_and_catch(worker, items):
    seen = []
    try:
        async for item in items:
            seen.append(item)
    except Exception as error:
        seen.append(str(error))
    return seen


# Failures that nothing awaits


@pytest.mark.parametrize("shape", ["alone", "through a stream", "beside a reader that catches", "before a stream"])
async def test_a_streams_failure_that_keeps_a_node_from_running_fails_the_run(options, a, b, key, shape):
    async def job():
        rows = a.count.bind("", 1, Boom())
        if shape == "before a stream":
            return await b.run.bind(read_and_catch, b.count.options(after=rows).bind(key, 1))
        b.record.options(after=b.doubled.bind(rows) if shape == "through a stream" else rows).bind(key, "committed")
        return await b.run.bind(read_and_catch, rows) if shape == "beside a reader that catches" else "ok"

    with pytest.raises(Boom):
        await execute(job, **options)
    assert await b.log(key) == []


async def test_a_node_that_is_bound_after_a_stream_has_failed_fails_the_run(store, location, a, key):
    async def job():
        rows = a.count.bind("", 1, Boom())
        await asyncdag.record(until_stored, location, "error")
        a.record.options(after=rows).bind(key, "committed")

    with pytest.raises(Boom):
        await execute(job, store=store)


async def test_a_streams_failure_that_the_function_has_caught_does_not_fail_the_run(options, a):
    async def job():
        with pytest.raises(Boom):
            await a.echo.options(after=a.count.bind("", 1, Boom())).bind()
        return "ok"

    assert await execute(job, **options) == "ok"


async def test_a_reader_of_a_cancelled_node_fails_the_run(options, a, key):
    async def job():
        node = a.hold.bind(key)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await node
        a.echo.bind(node)

    with pytest.raises(asyncdag.Error, match="cancelled"):
        await execute(job, **options)


# Return


@pytest.mark.parametrize("is_bound_late", [False, True])
async def test_return_in_a_stream_cancels_its_readers_while_the_function_has_unread_items(
    store, location, a, b, key, is_bound_late
):
    async def read(worker, items):
        try:
            await collect(items)
        except Exception as error:
            worker.board.note(key, repr(error))

    async def job():
        def bind_readers():
            b.record.bind(key, b.run.bind(read, b.doubled.bind(numbers)))

        numbers = a.count.bind("", 2, asyncdag.Return("early"))
        if not is_bound_late:
            bind_readers()
        async for number in numbers:
            await asyncdag.record(until_stored, location, "return")
            if is_bound_late:
                bind_readers()
            for _ in range(5):  # The readers would have had enough turns to run.
                await b.echo.bind()
            yield number

    async with asyncdag.compile(job, store=store) as graph:
        assert await collect(graph.stream()) == [0, 1, "early"]
    assert await b.log(key) == []


@pytest.mark.parametrize("how", ["return", "aclose", "await a reader"])
async def test_a_function_that_leaves_items_unread_still_gives_the_value_of_a_return(store, location, a, how):
    async def job():
        numbers = a.count.bind("", 3, asyncdag.Return("early"))
        reader = a.collect.bind(numbers)
        items = aiter(numbers)
        yield await anext(items)
        await asyncdag.record(until_stored, location, "return")
        if how == "aclose":
            await items.aclose()
        elif how == "await a reader":
            yield await reader

    async with asyncdag.compile(job, store=store) as graph:
        assert await collect(graph.stream()) == [0, "early"]


# Readers that cannot read


class Batcher(asyncdag.Actor):
    @asyncdag.batch(max_size=1, max_wait=0)
    async def echo(self, items):
        return items


async def test_a_node_cannot_take_a_stream_twice_or_in_a_batch(options, a):
    async def job():
        numbers = a.count.bind("", 4)
        with pytest.raises(asyncdag.CompileError, match="twice"):
            await a.add.bind(numbers, right=numbers)
        with pytest.raises(asyncdag.CompileError, match="batch method"):
            await batcher.echo.bind(a.count.bind("", 4))

    def fixed():
        return a.echo.bind([a.count.bind("", 4)] * 2)

    async with Batcher.remote() as batcher:
        await execute(job, **options)
    with pytest.raises(asyncdag.CompileError, match="twice"):
        await execute(fixed, **options)


# A plain def


@pytest.mark.parametrize("streams", [False, True])
async def test_an_unread_stream_of_a_plain_def_runs_to_its_end(options, a, b, key, streams):
    def job():
        b.doubled.bind(a.count.bind(key, 600))
        return a.count.bind("", 1) if streams else a.echo.bind([0])

    async with asyncdag.compile(job, **options) as graph:
        assert await (collect(graph.stream()) if streams else graph.execute()) == [0]
    assert await a.produced(key) == 600


async def test_the_failure_of_an_unread_stream_of_a_plain_def_fails_the_run(options, a, key):
    def job():
        a.count.bind("", 2, Boom())
        a.hold.bind(key)

    with pytest.raises(Boom):
        await execute(job, **options)


# A stream that runs again


async def fail_once(worker, second):
    if asyncdag.current().attempt == 0:
        yield 1
        yield 2
        raise Flaky
    for item in second:
        yield item


async def test_a_stream_that_only_nodes_depend_on_is_retried(store, a, b):
    async def job():
        read = await b.collect.bind(b.doubled.bind(a.generate.bind(fail_once, [1, 2, 3])))
        return await b.echo.options(after=a.generate.bind(fail_once, [1, 2, 3])).bind(read)

    def fixed():
        a.generate.bind(fail_once, [7])

    assert await execute(job, store=store, retries=1, retry_on=Flaky) == [2, 4, 6]
    await execute(fixed, store=store, retries=1, retry_on=Flaky)


@pytest.mark.parametrize("second", [[1, 7, 3], [1]])
async def test_a_retried_stream_that_does_not_repeat_its_items_raises(store, a, b, second):
    async def job():
        return await b.run.bind(read_and_catch, a.generate.bind(fail_once, second))

    *items, error = await execute(job, store=store, retries=3, retry_on=Flaky)
    assert items == [1, 2]
    assert "differed at item 1" in error


async def test_a_stream_that_the_function_reads_is_not_retried(options, a):
    async def job():
        return await collect(a.generate.bind(fail_once, [1, 2, 3]))

    with pytest.raises(Flaky):
        await execute(job, retries=3, retry_on=Flaky, **options)


async def test_a_stream_whose_replica_dies_goes_on_at_another(store, location, b, key):
    async def produce(worker):
        yield 1
        if asyncdag.current().attempt == 0:
            await b.record(key, worker.name)
            await b.record(key, "named")
            await worker.hold(key)
        yield 2

    async def job():
        return await b.collect.bind(pool.generate.bind(produce))

    async with Worker.remote("one") as one, Worker.remote("other") as other:
        pool = asyncdag.pool([one, other])
        result = start(execute(job, store=store, retries=1))
        await until_stored(location, "part")
        await b.until(key, "named")
        await crash(one if await b.log(key) == ["one", "named"] else other, restart=False)
        assert await result == [1, 2]


@pytest.mark.parametrize("first", [1, 7])
async def test_a_cut_stream_that_only_nodes_read_runs_again(store, location, a, b, key, first):
    async def produce(worker):
        is_resumed = bool(worker.board.logs[key])
        yield first if is_resumed else 1
        await worker.hold(key)
        yield 2

    async def job():
        return await b.run.bind(read_and_catch, b.doubled.bind(a.generate.bind(produce)))

    async with asyncdag.compile(job, store=store) as graph:
        await graph.start("one")
        await a.until(key, "start")
        await until_stored(location, "part", 2)
    await a.until(key, "cancelled")
    await a.open(key)
    async with asyncdag.compile(job, store=store) as graph:
        item, last = await graph.run("one").result()
    assert item == 2
    assert last == 4 if first == 1 else "differed at item 0" in last


# Draining


@pytest.mark.parametrize("reader", ["function", "node"])
async def test_a_drain_stores_the_end_of_a_paused_stream(store, location, a, key, reader):
    async def job():
        numbers = a.count.bind(key, 600)
        await asyncdag.receive("go")
        return await (collect(numbers) if reader == "function" else a.collect.bind(numbers))

    graph = await asyncdag.compile(job, store=store)
    await graph.start("one")
    await until_stored(location, "part", stream_writer.READ_AHEAD)
    await graph.aclose(drain=True)
    async with asyncdag.compile(job, store=store) as graph:
        await graph.run("one").send("go", None)
        assert await graph.run("one").result() == list(range(600))
    assert await a.log(key) == ["start", "closed"]


@pytest.mark.parametrize(("limit", "value"), [("DRAIN_ITEMS", 50), ("DRAIN_BYTES", 500), ("MAX_EVENTS", 10_300)])
async def test_a_drain_gives_up_on_an_endless_stream(store, location, a, key, monkeypatch, limit, value):
    async def job():
        numbers = a.count.bind(key)
        await asyncdag.receive("go")
        return await anext(numbers)

    monkeypatch.setattr(stream_writer, limit, value)
    graph = await asyncdag.compile(job, store=store)
    await graph.start("one")
    await until_stored(location, "part", stream_writer.READ_AHEAD)
    await graph.aclose(drain=True)
    assert stream_writer.READ_AHEAD < count_events(location, "part") < 400
