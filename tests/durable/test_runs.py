"""Starting, watching, cancelling and forgetting runs."""

import asyncio
import dataclasses
import pickle
import weakref

import pytest
from stores import sql, until, until_status
from support import Boom, cancel, collect, start

import asyncdag
from asyncdag._durable import resident, scheduler
from asyncdag._store import values


@dataclasses.dataclass
class Order:
    items: set
    total: int = 0


class Refused(Exception):
    def __init__(self, who, *, code):
        super().__init__(f"{who} refused")
        self.code = code


async def echo(value=None):
    return value


async def inbox():
    return await asyncdag.receive("note")


async def count_of(graph, status=None):
    return len(await collect(graph.runs(status)))


async def test_the_same_id_and_arguments_give_the_same_run(store, a, key):
    async def job(order, note=""):
        return await a.record.bind(key, order.total)

    async with asyncdag.compile(job, store=store) as graph:
        runs = await asyncio.gather(*[graph.start("one", Order({"x", "y"}, 3)) for _ in range(3)])
        assert [await run.result() for run in runs] == [3, 3, 3]
        assert await graph.start("one", order=Order({"y", "x"}, 3)) == runs[0]
        with pytest.raises(ValueError, match="other arguments"):
            await graph.start("one", Order({"x"}, 3))
        with pytest.raises(TypeError, match="job"):
            await graph.start("two")
        assert await a.log(key) == [3]


async def test_a_failure_keeps_its_type_its_attributes_and_its_traceback(store):
    async def job():
        raise Refused("the bank", code=7)

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one")
        for _ in range(2):
            with pytest.raises(Refused, match="the bank refused") as raised:
                await run.result()
            assert raised.value.code == 7
            assert "in job" in str(raised.value.__cause__)
        assert await run.status() == "failed"


async def test_every_method_of_a_missing_run_raises_key_error(store):
    async with asyncdag.compile(echo, store=store) as graph:
        run = graph.run("nobody")
        for use in (run.result, run.status, run.cancel, run.delete, lambda: run.send("a"), lambda: anext(run.stream())):
            with pytest.raises(KeyError, match="nobody"):
                await use()


async def test_ids_and_names_are_only_text(store):
    nasty = "'); DROP TABLE asyncdag_runs; -- ? %s $1 {rows} {now} é"

    async def job():
        return await asyncdag.receive(nasty)

    async with asyncdag.compile(job, store=store, name=nasty, version=nasty) as graph:
        for id in (nasty, ""):
            await (await graph.start(id)).send(nasty, id)
        assert [(run.id, await run.result()) async for run in graph.runs()] == [("", ""), (nasty, nasty)]
        for bad in ("a\0b", "\ud800", "x" * 1001):
            with pytest.raises(ValueError, match="id must be"):
                await graph.start(bad)
        with pytest.raises(TypeError, match="must be a str"):
            await graph.start(17)


async def test_messages_come_in_order_from_any_process_and_a_timeout_loses_none(store, other_store):
    async def job():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncdag.receive("note"), 0.01)
        yield "ready"
        await asyncdag.receive("go")
        yield [await asyncdag.receive("note") for _ in range(5)]

    async with (
        asyncdag.compile(job, store=store) as graph,
        asyncdag.compile(job, store=other_store, version="only a client") as client,
    ):
        await graph.start("one")
        run = client.run("one")
        assert await anext(run.stream()) == "ready"
        await until_status(run, "waiting")
        await asyncio.gather(*[run.send("note", number) for number in range(5)], run.send("go"))
        assert await collect(run.stream(1)) == [[0, 1, 2, 3, 4]]
        with pytest.raises(asyncdag.Error, match="has ended"):
            await run.send("note")


async def test_cancelling_a_run_lets_it_clean_up_but_cancelling_a_wait_does_nothing(store, a, key):
    async def job():
        try:
            await a.hold.bind(key)
        finally:
            await a.until.bind(key, "cancelled")
            await a.record.bind(key, "undone")

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one")
        waiting = start(run.result())
        await a.until(key, "start")
        await cancel(waiting)
        assert await run.status() == "running"
        with pytest.raises(asyncdag.Error, match="cannot be deleted"):
            await run.delete()
        await run.cancel()
        with pytest.raises(asyncdag.Error, match="was cancelled"):
            await run.result()
        await run.cancel()
        assert (await run.status(), await a.log(key)) == ("cancelled", ["start", "cancelled", "undone"])


async def test_a_run_can_sleep_until_it_is_cancelled(store):
    async def job():
        try:
            await asyncio.sleep(float("inf"))
        except asyncio.CancelledError:
            return "woken"

    async with asyncdag.compile(job, store=store) as graph:
        await until_status(run := await graph.start("one"), "waiting")
        await run.cancel()
        assert await run.result() == "woken"


async def test_a_finished_run_keeps_only_its_outcome_and_items_until_it_is_deleted(store, location, a):
    async def job(value):
        yield await a.echo.bind(value)

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one", 1)
        assert await run.result() is None
        assert sql(location, "SELECT * FROM asyncdag_events") == []
        await run.delete()
        assert sql(location, "SELECT * FROM asyncdag_items") == []
        assert await collect((await graph.start("one", 2)).stream()) == [2]


async def test_a_run_expires_after_keep(store):
    async with asyncdag.compile(inbox, store=store, keep=0.01) as graph:
        await graph.start("stays")
        await (await graph.start("goes")).send("note")

        async def only_one_is_left():
            return [run.id async for run in graph.runs()] == ["stays"]

        await until(only_one_is_left)


async def test_runs_are_listed_by_status_in_pages(store):
    async with asyncdag.compile(inbox, store=store) as graph, asyncdag.compile(echo, store=store) as unrelated:
        await unrelated.start("other")
        runs = await asyncio.gather(*[graph.start(f"{number:03}") for number in range(300)])
        await runs[7].send("note")
        await runs[7].result()
        assert await collect(graph.runs()) == runs
        assert await collect(graph.runs("succeeded")) == [runs[7]]
        with pytest.raises(ValueError, match="not a status"):
            await anext(graph.runs("done"))


async def test_a_stream_has_any_number_of_readers_and_ends_with_the_failure(store):
    async def job():
        for number in range(300):
            yield number
        await asyncdag.receive("go")
        raise Boom

    async def read(first):
        items = []
        with pytest.raises(Boom):
            async for item in run.stream(first):
                items.append(item)
                if item == 299 and not first:
                    await run.send("go")
        return items

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one")
        assert await asyncio.gather(read(0), read(298), read(999)) == [list(range(300)), [298, 299], []]
        assert await read(1) == list(range(1, 300))


async def test_execute_stream_and_map_forget_their_runs(store, a, key):
    async def numbers(stop):
        async for number in a.count.bind(key, stop):
            yield number

    async with (
        asyncdag.compile(lambda x: a.add.bind(a.add.bind(x)), store=store, name="plain") as plain,
        asyncdag.compile(numbers, store=store) as streaming,
    ):
        assert await plain.execute(1) == 3
        assert await collect(plain.map(range(5))) == [2, 3, 4, 5, 6]
        with pytest.raises(TypeError):
            await plain.execute("text")
        with pytest.raises(TypeError, match="not a stream"):
            await collect(plain.stream(1))
        with pytest.raises(TypeError, match="is a stream"):
            await streaming.execute(1)
        assert await collect(streaming.stream(3)) == [0, 1, 2]
        assert await count_of(plain) == await count_of(streaming) == 0
        async with streaming.stream(None) as endless:
            assert await anext(endless) == 0
        await a.until(key, "closed", 2)

        async def is_forgotten():
            return not await count_of(streaming)

        await until(is_forgotten)


async def test_cancelling_execute_cancels_its_run_even_before_it_is_stored(store, location):
    async with asyncdag.compile(inbox, store=store) as graph:
        execution = start(graph.execute())
        await asyncio.sleep(0)
        await cancel(execution)
        await store._committer.flush()
        await until(lambda: not sql(location, "SELECT * FROM asyncdag_runs"))


async def test_a_map_that_is_started_again_skips_what_has_succeeded(store, a, key):
    broken = {2}

    async def job(number):
        await a.record.bind(key, number)
        if number in broken:
            raise Boom
        return number * 10

    async with asyncdag.compile(job, store=store) as graph:
        first = await collect(graph.map(range(4), run_id=str, return_exceptions=True))
        assert [type(result) for result in first] == [int, int, Boom, int]
    broken.clear()
    async with asyncdag.compile(job, store=store) as graph, asyncdag.compile(job) as ordinary:
        assert await collect(graph.map(range(5), run_id=str)) == [0, 10, 20, 30, 40]
        with pytest.raises(TypeError, match="with a store"):
            ordinary.map(range(5), run_id=str)
    assert sorted(await a.log(key)) == [0, 1, 2, 2, 3, 4]


async def test_only_runs_that_work_hold_a_place(store, a, key):
    async def job(waits):
        return await (asyncdag.receive("note") if waits else a.hold.bind(key))

    async with asyncdag.compile(job, store=store, max_in_flight=1, max_waiting=0) as graph:
        waiting = [await graph.start(f"waits {number}", True) for number in range(3)]
        for run in waiting:
            await until_status(run, "waiting")
        working = [await graph.start(f"works {number}", False) for number in range(2)]
        await a.until(key, "start")
        await waiting[0].send("note")
        with pytest.raises(asyncdag.OverloadedError):
            await graph.execute(False)
        assert await a.log(key) == ["start"]
        await a.open(key)
        await asyncio.gather(*[run.result() for run in (waiting[0], *working)])
        assert await a.log(key) == ["start", "end", "start", "end"]


async def test_waiting_runs_leave_memory_and_come_back_for_a_message_or_a_timer(store, location, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_WAITING", 0)
    began = []

    async def job(value):
        began.append(weakref.ref(asyncio.current_task()))
        await asyncio.sleep(0.05)
        return value, await asyncdag.receive("note")

    async with asyncdag.compile(job, store=store) as graph:
        runs = [await graph.start(str(number), number) for number in range(3)]
        statement = "SELECT 1 FROM asyncdag_runs WHERE lease IS NULL AND status = 'waiting' AND wake IS NULL"
        await until(lambda: len(sql(location, statement)) == 3)
        await until(lambda: not any(task() for task in began))
        for run in runs:
            await run.send("note", "hello")
        assert [await run.result() for run in runs] == [(number, "hello") for number in range(3)]
        assert len(began) == 9


async def test_values_that_cannot_be_stored_are_refused_by_name(store, a, monkeypatch):
    async def job(kind):
        if kind == "result":
            return lambda: None
        return await a.echo.bind(a)

    async with asyncdag.compile(job, store=store) as graph:
        monkeypatch.setattr(values, "MAX_BYTES", 1 << 16)
        for argument in (a, lambda: None, a.echo.remote(), graph, bytes(1 << 17)):
            with pytest.raises(asyncdag.Error, match="An argument of job cannot be stored"):
                await graph.start("one", argument)
        assert await count_of(graph) == 0
        with pytest.raises(asyncdag.Error, match=r"result of step 0 \(Worker.echo\) cannot be stored.*a process"):
            await graph.execute("handle")
        with pytest.raises(asyncdag.Error, match="result of the run cannot be stored"):
            await graph.execute("result")
        with pytest.raises(asyncdag.Error, match="message 'note' cannot be stored"):
            await graph.run("one").send("note", a)


async def test_a_history_has_a_limit(store, monkeypatch):
    monkeypatch.setattr(resident, "MAX_EVENTS", 20)

    async def job():
        while True:
            await asyncdag.record(int)

    async with asyncdag.compile(job, store=store) as graph:
        with pytest.raises(asyncdag.Error, match="history has passed 20 events"):
            await graph.execute()


async def test_another_thread_can_use_the_graph(store):
    async def use():
        run = await graph.start("one", 1)
        return await run.result(), await graph.execute(2)

    async with asyncdag.compile(echo, store=store) as graph:
        assert await asyncio.to_thread(asyncio.run, use()) == (1, 2)


async def test_closing_ends_the_waits_but_not_the_runs(store):
    graph = await asyncdag.compile(inbox, store=store)
    run = await graph.start("one")
    waits = [start(run.result()), start(anext(run.stream())), start(graph.execute())]
    await until_status(run, "waiting")
    await graph.aclose()
    for wait in (*waits, graph.start("two")):
        with pytest.raises(asyncdag.GraphClosedError):
            await wait
    assert await run.status() == "waiting"


async def test_a_dropped_graph_hands_its_runs_back(store, location):
    await (await asyncdag.compile(inbox, store=store)).start("one")
    await until(lambda: sql(location, "SELECT lease FROM asyncdag_runs") == [(None,)])


async def test_mistakes_in_compile_are_explained(store, tmp_path):
    for options, error, text in [
        ({"store": "shop.db"}, TypeError, "takes an open store"),
        ({"store": asyncdag.open_store(tmp_path / "unopened")}, TypeError, "not been awaited"),
        ({"name": "x"}, TypeError, "need store="),
        ({"store": store, "keep": -1}, ValueError, "keep must be"),
        ({"store": store, "sequential": True}, asyncdag.CompileError, "no fixed order"),
    ]:
        with pytest.raises(error, match=text):
            asyncdag.compile(echo, **options)
    with pytest.raises(asyncdag.CompileError, match="Give name="):
        asyncdag.compile(lambda: None, store=store)
    with pytest.raises(RuntimeError, match="compiled with a store"):
        await asyncdag.receive("note")
    async with asyncdag.compile(echo, store=store) as graph:
        with pytest.raises(TypeError, match="belongs to its process"):
            pickle.dumps(graph)
