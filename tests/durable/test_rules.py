"""A run keeps the rules of an execution without a store: for ids, streams, replicas and the order of futures."""

import asyncio
from asyncio import Future

import pytest
from stores import sql, until, until_status
from support import Boom, Worker, cancel, start

import asyncdag
from asyncdag._durable import fed_stream
from asyncdag._parts import parts
from asyncdag._plan import digests


async def get_id(worker, label):
    return asyncdag.current().step


@pytest.mark.parametrize("way", ["node", "record", "remote", "nested graph"])
async def test_calls_keep_their_ids_in_any_order(store, a, key, way):
    async def calls(one, other, backwards):
        pool = asyncdag.pool([one, other])
        work = [(one.run, "x"), (one.run, "y"), (other.run, "x"), *[(pool.run.options(key=k), "x") for k in "kl"]]
        ids = {}
        for number, (method, label) in sorted(enumerate(work), reverse=backwards[0]):
            call = method.bind if way == "nested graph" else method.remote if way == "remote" else method
            ids[number] = await call(get_id, label)
        await a.record((key, "ids"), tuple(sorted(ids.items())))
        await a.hold(key)

    async def in_node(worker):
        await calls(*state)

    async def in_function():
        await calls(*state)

    async def job():
        if way == "node":
            await a.run.bind(in_node)
        else:
            await (nested.execute() if way == "nested graph" else asyncdag.record(in_function))

    for count in (1, 2):
        async with Worker.remote("one") as one, Worker.remote("other") as other:
            state = [one, other, [count == 2]]
            async with asyncdag.compile(in_function) as nested, asyncdag.compile(job, store=store) as graph:
                run = await graph.start("one")
                waits = [start(run.result()), start(a.until(key, "start", count))]
                done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                await cancel(pending.pop())
                done.pop().result()
    first, second = await a.log((key, "ids"))
    assert first == second
    assert len({id for _, id in first}) == 5


class Shard(asyncdag.Actor):
    def __init__(self, *data):
        pass

    async def get_id(self):
        return asyncdag.current().step


SHARDS = {
    "equal": lambda number: Shard.remote("same"),
    "large": lambda number: Shard.remote(number, bytes(1 << 20)),
    "mesh": lambda number: asyncdag.mesh(Shard, 1).remote(number),
}


@pytest.mark.parametrize("kind", SHARDS)
async def test_equal_calls_exchange_ids_only_between_actors_that_were_started_alike(store, kind):
    seen = []

    async def calls():
        ids = {number: str(await shards[number].get_id()) for number in ((1, 0) if seen else (0, 1))}
        seen.append((ids[0], ids[1]))
        await asyncio.Event().wait()

    async def job():
        await asyncdag.record(calls)

    for count in (1, 2):
        async with SHARDS[kind](0) as one, SHARDS[kind](1) as other:
            shards = [one, other]
            async with asyncdag.compile(job, store=store) as graph:
                await graph.start("one")
                await until(lambda count=count: len(seen) == count)
    assert len(set(seen[0])) == 2
    assert seen[1] == (seen[0][::-1] if kind == "equal" else seen[0])


async def test_a_program_without_a_store_digests_no_arguments_of_init(monkeypatch):
    encoded = []
    monkeypatch.setattr(digests._Encoder, "encode", encoded.append)
    async with asyncdag.pool([Shard.remote(list(range(1000)))]) as pool:
        await pool.get_id()
    assert encoded == []


async def take(worker, items, count):
    return [await anext(items) for _ in range(count)]


async def test_a_node_reads_an_endless_stream_which_ends_when_the_node_does(store, a, b, key):
    async def job():
        items = await b.run.bind(take, b.doubled.bind(a.count.bind(key)), 600)
        await a.until.bind(key, "closed")
        return items

    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.execute() == list(range(0, 1200, 2))
    assert await a.produced(key) < 600 + 2 * 2048  # Each of the two streams runs only so far ahead.


async def test_a_reader_gets_only_stored_items_and_can_leave_before_it_ends(store, location, a, b, key):
    async def read(worker, items):
        await anext(items)
        stored = sql(location, "SELECT 1 FROM asyncdag_events WHERE kind = 'part'")
        await items.aclose()
        await a.until(key, "closed")
        return bool(stored)

    async def job():
        return await asyncdag.pool([b]).run.bind(read, a.count.bind(key))

    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.execute()


async def test_a_reader_whose_caller_has_gone_leaves_no_request_in_its_actor():
    reading = start(anext(fed_stream.FedStream("lost", "Worker.count")))
    await until(lambda: "lost" in parts[fed_stream._Feeds].requests)
    await cancel(reading)
    assert "lost" not in parts[fed_stream._Feeds].requests


async def test_a_retried_reader_reads_from_the_start_and_gets_the_streams_exception(store, a, b, key):
    async def read(worker, items):
        seen = []
        with pytest.raises(Boom):
            async for item in items:
                seen.append(item)
        if not worker.board.logs[key]:
            worker.board.note(key, "failed")
            raise KeyError
        return seen

    async def job():
        return await b.run.bind(read, a.count.bind("", 300, Boom()))

    async with asyncdag.compile(job, store=store, retries=1, retry_on=KeyError) as graph:
        assert await graph.execute() == list(range(300))


async def test_a_resumed_run_returns_to_its_replica_while_that_is_in_the_pool(store, a, b):
    async def job():
        names = [await pool.whoami.bind()]
        for _ in range(3):
            await asyncdag.receive("go")
            names.append(await pool.whoami.bind())
            yield names

    for number, members in enumerate([[b], [a, b], [b, a], [a]]):
        pool = asyncdag.pool(members)
        async with asyncdag.compile(job, store=store) as graph:
            run = await graph.start("one")
            if number:
                await run.send("go")
                names = await anext(run.stream(number - 1))
            else:
                await until_status(run, "waiting")
    assert names == ["b", "b", "b", "a"]


async def test_a_set_of_bare_futures_has_one_order(store):
    async def job():
        futures = [asyncio.Future() for _ in range(20)]
        for number, future in enumerate(futures):
            future.set_result(number)
        assert isinstance(asyncio.current_task(), asyncio.Future)
        with pytest.raises(asyncdag.Error, match="another order"):
            await asyncio.wait([Future(), Future()])
        return [future.result() for future in (await asyncio.wait(set(futures)))[0]]

    async with asyncdag.compile(job, store=store) as graph:
        first, *others = await asyncio.gather(*[graph.execute() for _ in range(4)])
    assert others == [first] * 3
    assert asyncio.Future is Future
