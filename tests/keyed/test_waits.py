"""Streams and their readers, a host's slots, and a second cluster: waits that must end, and end rightly."""

import asyncio
import uuid

import pytest
from stores import sql, until
from support import collect, start

import asyncdag
from asyncdag._keyed.residents import Residents
from asyncdag._keyed.suspects import Suspects

from .actors import Cell, inside_host
from .test_cycles import CYCLE, searches  # noqa: F401


def holder_of(cells, key):
    return next((one.holder for one in list(inside_host(cells, key).server.residents.by_form.values())), None)


@pytest.mark.parametrize("taken", [0, 1, 3])
async def test_a_stream_that_has_run_ahead_of_a_reader_who_leaves_changes_nothing(quick, taken):
    async with quick["a"].add_each([1, 2, 3]) as stream:
        for _ in range(taken):
            await anext(stream)
        await until(lambda: (turn := holder_of(quick, "a")) and turn.ending)
    assert await quick["a"].read() == []


async def test_a_reader_that_waits_behind_its_own_slow_stream_is_logged(quick, worker, key, monkeypatch, caplog):
    async def slow(self):
        yield 1
        await worker.hold(key)

    async def read():
        return [await quick["a"].add(item) async for item in quick["a"].generate(slow)]

    monkeypatch.setattr("asyncdag._keyed.cycles._PATIENCE_SECONDS", 0)
    reading = start(read())
    await until(lambda: "Cell['a'].add waits for its key, which is held by a stream that its caller" in caplog.text)
    await worker.open(key)
    assert await reading == [1]


async def test_a_stream_that_is_read_ahead_by_a_graph_or_a_run_cannot_change_its_state(quick, worker, on_file):
    async def job():
        return await collect(quick["a"].add_each([1]))

    for function, options in [
        (lambda: worker.collect.bind(quick["a"].add_each.bind([1])), {}),
        (job, {"store": on_file}),
    ]:
        async with asyncdag.compile(function, **options) as graph:
            with pytest.raises(asyncdag.Error, match="the change has been undone"):
                await graph.execute()
    assert await quick["a"].read() == []


async def test_a_reader_in_a_durable_step_that_calls_its_streams_key_through_an_actor_fails(quick, worker, on_file):
    async def read(cell, worker):
        async with cell.add_each([1]) as stream:
            async for _ in stream:
                await worker.apply(cell.read)

    async with asyncdag.compile(
        lambda: worker.apply.bind(read, quick["a"], worker), store=on_file, name="job"
    ) as graph:
        with pytest.raises(asyncdag.Error, match=CYCLE):
            await graph.execute()


@pytest.mark.parametrize("way", ["await", "gather", "stream", "key", "actor", "graph", "long", "keyed reader"])
async def test_a_reader_that_calls_its_streams_key_fails(quick, worker, way):
    async def read(*_):
        cell = quick["a"]
        async with cell.each(range(10**5)) if way == "long" else cell.add_each([1]) as stream:
            async for _ in stream:
                if way == "gather":
                    await asyncio.gather(cell.read(), asyncio.sleep(0))
                elif way == "stream":
                    await collect(cell.each([1]))
                elif way == "actor":
                    await worker.apply(cell.read)
                elif way == "graph":
                    async with asyncdag.compile(lambda: cell.read.bind()) as graph:
                        await graph.execute()
                elif way == "key":
                    await quick["b"].run(lambda self: cell.read())
                else:
                    await cell.read()

    with pytest.raises(asyncdag.Error, match=rf"{CYCLE}.*Cell\['a'\] -> the reader of its stream -> "):
        await (quick["c"].run(read) if way == "keyed reader" else read())
    assert await quick["a"].read() == []


async def test_a_call_that_the_reader_does_not_await_only_waits(quick, searches):  # noqa: F811
    async for _ in quick["a"].add_each([1]):
        later = start(quick["a"].add(2))
        await until(lambda: len(searches) > 7 or later.done())  # noqa: B023
    assert await later == 2


async def test_a_task_that_reaches_its_own_key_through_an_actor_only_waits(quick, worker, key, searches):  # noqa: F811
    async def tell_itself(self):
        start(worker.apply(lambda cell: cell.add("later"), quick["a"]))
        await worker.hold(key)

    first = start(quick["a"].run(tell_itself))
    await until(lambda: len(searches) > 2 or any(searches))
    await worker.open(key)
    await first
    assert await quick["a"].read() == ["later"]


async def test_a_default_that_a_stream_has_shown_is_stored(on_file):
    class Named(asyncdag.Actor):
        def __init__(self):
            self.id = uuid.uuid4()

        def ids(self):
            while True:
                yield self.id

    shown = []
    for _ in range(2):
        async with asyncdag.keyed(Named, store=on_file) as named, named["a"].ids() as ids:
            shown.append(await anext(ids))
    assert shown[0] == shown[1]


@pytest.mark.parametrize("way", ["graph", "actor", "stream"])
async def test_a_call_gives_up_its_slot_while_it_waits_for_a_key_by_way_of_other_work(on_file, worker, way):
    class Narrow(Cell, max_concurrency=1):
        pass

    async def visit(self, other):
        if way == "graph":
            async with asyncdag.compile(lambda: other.add.bind(1)) as graph:
                return await graph.execute()
        if way == "stream":
            return len(await worker.apply(lambda: collect(other.add_each([1]))))
        return await worker.apply(lambda: other.add(1))

    async with asyncdag.keyed(Narrow, store=on_file) as cells:
        assert await asyncio.gather(*(cells[n].run(visit, cells[-n]) for n in (1, 2))) == [1, 1]


async def test_a_host_has_no_limit_on_its_calls_by_default(on_file):
    class Meeting(asyncdag.Actor):
        async def meet(self):
            await barrier().wait()

    BARRIERS[:] = [asyncio.Barrier(1001)]
    async with asyncdag.keyed(Meeting, store=on_file) as meetings:
        await asyncio.gather(*(meetings[n].meet() for n in range(1001)))


BARRIERS = []


def barrier():
    return BARRIERS[0]


async def test_a_second_cluster_takes_no_seat_and_changes_no_layout_until_the_first_has_gone(store, location, caplog):
    await (await asyncdag.keyed(Cell, store=store, hosts=2)).aclose()
    sql(location, "INSERT INTO asyncdag_leases VALUES ('first', 'elsewhere:1', 1e12)")
    sql(location, "INSERT INTO asyncdag_hosts VALUES ('Cell', 5, 1, 'actor', 0, 'first', 'another cluster')")
    opening = start(asyncdag.keyed(Cell, store=store, hosts=1))
    await until(lambda: "wait for another cluster's hosts" in caplog.text)
    async with asyncdag.keyed(Cell, store=store, hosts=2) as cells:
        call = start(cells["a"].add(1))
        await until(lambda: len(sql(location, "SELECT * FROM asyncdag_leases")) > 2)
        assert sql(location, "SELECT number FROM asyncdag_hosts") == [(5,)]
        assert sql(location, "SELECT hosts FROM asyncdag_keyed") == [(2,)]
        sql(location, "DELETE FROM asyncdag_hosts")
        assert await call == 1
        await (await opening).aclose()


async def test_a_suspect_that_goes_alone_holds_other_calls_back():
    suspects = Suspects(Residents(1))
    assert await suspects.admit("suspect", True, 3600)
    await suspects.hold_back("suspect")
    other = start(suspects.hold_back("other"))
    await asyncio.sleep(0)
    assert not other.done()
    suspects.release("suspect")
    await other


async def test_a_suspect_is_not_isolated_while_another_call_runs(quick, worker, key):
    call = start(quick["a"].add_and_hold(1, worker, key))
    await worker.until(key, "start")
    assert not await Suspects(inside_host(quick, "a").server.residents).admit("suspect", True, 0)
    await worker.open(key)
    await call
