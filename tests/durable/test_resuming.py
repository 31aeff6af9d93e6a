"""Runs that leave memory, and go on from their histories: with the same code, or with changed code."""

import asyncio
import contextlib
import functools
import sys
import time
import uuid

import pytest
from stores import sql, until, until_status
from support import collect, start

import asyncdag


class Receipt:
    pass


def make_receipt():
    return Receipt()


async def hold_with_id(worker, key):
    worker.board.note((key, "ids"), asyncdag.current().step)
    return await worker.hold(key)


async def test_nothing_that_is_stored_runs_again(store, other_store, a, key):
    tickets = []

    async def nested(value):
        return await a.record.bind(key, value)

    async def job():
        await a.record.bind(key, "node")
        await a.record(key, "call")
        await awaiting.execute("awaiting")
        await fixed.execute("fixed")
        await durable.execute("durable")
        await collect(fixed.map(["map"]))
        await collect(a.count.bind((key, "stream"), 2))
        tickets.append(await asyncdag.record(uuid.uuid4))
        yield tickets[-1]
        yield await asyncdag.receive("go")

    async with (
        asyncdag.compile(nested) as awaiting,
        asyncdag.compile(lambda value: a.record.bind(key, value)) as fixed,
        asyncdag.compile(nested, store=store) as durable,
    ):
        async with asyncdag.compile(job, store=store) as graph:
            await until_status(await graph.start("one"), "waiting")
        async with asyncdag.compile(job, store=other_store) as graph:
            await graph.run("one").send("go", "end")
            assert await collect(graph.run("one").stream()) == [tickets[0], "end"]
    assert tickets == [tickets[0]] * 2
    assert await a.log(key) == ["node", "call", "awaiting", "fixed", "durable", "map"]
    assert await a.log((key, "stream")) == ["start", "closed"]


@pytest.mark.parametrize("how", ["node", "call", "nested", "nested run"])
async def test_a_step_in_flight_runs_again_with_the_same_id_and_its_clean_up_does_nothing(store, a, key, how):
    async def nested():
        await a.record.bind((key, "nested"), "once")
        await a.run.bind(hold_with_id, key)

    async def job():
        try:
            if how.startswith("nested"):
                await inner.execute()
            else:
                await (a.run.bind if how == "node" else a.run)(hold_with_id, key)
        except BaseException:
            a.record.bind(key, "bound")
            with contextlib.suppress(BaseException):
                await a.record(key, "called")
            with contextlib.suppress(BaseException):
                await asyncdag.record(a.record, key, "recorded")
            yield "from the clean-up"
        yield "done"

    async with asyncdag.compile(nested, **{"store": store} if how == "nested run" else {}) as inner:
        async with asyncdag.compile(job, store=store) as graph:
            await graph.start("one")
            await a.until(key, "start")
        async with asyncdag.compile(job, store=store) as graph:
            if how != "nested run":  # A nested run goes on by itself, and the step finds it again.
                await a.until(key, "start", 2)
                await a.until(key, "cancelled")
            await a.open(key)
            assert await collect(graph.run("one").stream()) == ["done"]
    assert set(await a.log(key)) <= {"start", "cancelled", "end"}
    assert len(set(await a.log((key, "ids")))) == 1
    assert len(await a.log((key, "nested"))) == {"nested": 2, "nested run": 1}.get(how, 0)


async def test_closing_a_nested_graph_first_does_not_fail_the_run(location, a, key, caplog):
    store = await asyncdag.open_store(location, lease=1000)

    async def job():
        return await nested.execute()

    nested = await asyncdag.compile(lambda: a.hold.bind(key, "done"))
    async with asyncdag.compile(job, store=store) as graph:
        await graph.start("one")
        await a.until(key, "start")
        await nested.aclose()
        await until(lambda: "unless its own graph is closed" in caplog.text)
        await graph.aclose(drain=True)
    await a.open(key)
    nested = await asyncdag.compile(lambda: a.hold.bind(key, "done"))
    async with nested, asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == "done"
    await store.aclose()


async def test_draining_stores_the_nodes_in_flight_and_starts_no_more(store, a, key):
    async def job():
        await a.hold.bind(key)
        return await a.record.bind(key, "next")

    graph = await asyncdag.compile(job, store=store)
    await graph.start("one")
    await a.until(key, "start")
    closing = start(graph.aclose(drain=True))
    await asyncio.sleep(0)
    with pytest.raises(asyncdag.GraphClosedError):
        await graph.start("two")
    await a.open(key)
    await closing
    assert await a.log(key) == ["start", "end"]
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == "next"
    assert await a.log(key) == ["start", "end", "next"]


async def test_a_stream_that_was_cut_raises_after_its_stored_items(store, a, key):
    async def two_then_hang(worker):
        yield 1
        yield 2
        await worker.hold(key)

    async def job():
        try:
            async for item in a.generate.bind(two_then_hang):
                yield item
        except asyncdag.Error as error:
            yield str(error)

    async with asyncdag.compile(job, store=store) as graph:
        assert await anext((await graph.start("one")).stream(1)) == 2
    async with asyncdag.compile(job, store=store) as graph:
        *items, error = await collect(graph.run("one").stream())
    assert items == [1, 2]
    assert "Worker.generate) was cut" in error


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_message_and_a_timeout_keep_their_order_while_no_process_runs(store, a, in_time, monkeypatch):
    async def job():
        try:
            async with asyncio.timeout(86400):
                answer = await asyncdag.receive("approval")
        except TimeoutError:
            answer = "too late"
        async with asyncio.timeout(3600):  # This starts when the run is resumed, and not when the message was sent.
            return await a.echo.bind(answer)

    async with asyncdag.compile(job, store=store) as graph:
        await until_status(run := await graph.start("one"), "waiting")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + (0 if in_time else 2 * 86400))
    await run.send("approval", "yes")
    monkeypatch.setattr(time, "time", lambda: now() + 3 * 86400)
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == ("yes" if in_time else "too late")


CHANGES = {
    "method": r"step 1 was Worker.add, but now it is Worker.echo",
    "arguments": r"step 1, Worker.add, now has other arguments",
    "bug": r"step 1 was Worker.add, but now the function raises ZeroDivisionError",
    "extra": r"waited for the messages \[\"go\"\], but now the function waits for Worker.record",
    "class": r"result of step 0 \(Worker.apply\) no longer loads",
}


@pytest.mark.parametrize("change", CHANGES)
async def test_changed_code_blocks_a_run_until_the_old_code_is_back(store, a, key, change, caplog, monkeypatch):
    changed = None

    async def job():
        try:
            await a.apply.bind(make_receipt)
            if changed == "bug":
                raise ZeroDivisionError
            total = await (a.echo if changed == "method" else a.add).bind(2 if changed == "arguments" else 1)
            if changed == "extra":
                await a.record.bind(key, "extra")
            return total, await asyncdag.receive("go")
        finally:
            if changed != "bug":
                await a.record.bind(key, "finally")

    async with asyncdag.compile(job, store=store) as graph:
        for id in ("one", "two"):
            await until_status(await graph.start(id), "waiting")
    changed = change
    with monkeypatch.context() as patch:
        if change == "class":
            patch.delattr(sys.modules[__name__], "Receipt")
        async with asyncdag.compile(job, store=store) as graph:
            for run in map(graph.run, ("one", "two")):
                await run.send("go", "kept")
                with pytest.raises(asyncdag.Error, match=CHANGES[change]):
                    await run.result()
                assert await run.status() == "blocked"
            await run.cancel()
            assert await run.status() == "cancelled"
    assert "The run 'one' of job is blocked" in caplog.text
    assert await a.log(key) == []
    changed = None
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == (2, "kept")


@pytest.mark.parametrize("how", ["node", "call", "record"])
async def test_a_step_is_in_the_history_before_it_has_any_effect(store, location, a, how):
    """Otherwise a crash could lose the step, and changed code could make another in its place without being blocked."""

    def begun(*_):
        return sql(location, "SELECT step FROM asyncdag_events WHERE kind = 'begun' ORDER BY number")

    async def job():
        return [await {"node": a.apply.bind, "call": a.apply, "record": asyncdag.record}[how](begun) for _ in range(2)]

    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.execute() == [[(0,)], [(0,), (1,)]]


async def test_changed_code_is_checked_against_a_step_that_was_in_flight(store, a, key):
    value = 1

    async def job():
        await a.hold.bind(key, value)

    async with asyncdag.compile(job, store=store) as graph:
        await graph.start("one")
        await a.until(key, "start")
    value = 2
    async with asyncdag.compile(job, store=store) as graph:
        with pytest.raises(asyncdag.Error, match="now has other arguments"):
            await graph.run("one").result()


async def test_a_run_goes_on_from_a_history_that_has_lost_a_begun_event(store, location, a):
    async def job():
        return await a.echo.bind(1), await asyncdag.receive("go")

    async with asyncdag.compile(job, store=store) as graph:
        await until_status(run := await graph.start("one"), "waiting")
    sql(location, "DELETE FROM asyncdag_events WHERE kind = 'begun'")
    await run.send("go", 2)
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == (1, 2)


async def test_a_run_is_resumed_only_by_its_own_version(store):
    async def old():
        return "old", await asyncdag.receive("go")

    async def new():
        return "new"

    async with asyncdag.compile(old, store=store, name="job", version=1) as graph:
        await graph.start("one")
    async with asyncdag.compile(new, store=store, name="job", version=2) as graph:
        await graph.run("one").send("go", 1)
        assert await (await graph.start("two")).result() == "new"
        async with asyncdag.compile(old, store=store, name="job", version=1):
            assert await graph.run("one").result() == ("old", 1)


async def test_a_function_that_will_not_be_cancelled_still_leaves_memory(store, a, key):
    ended = []

    async def job():
        try:
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await a.hold(key)
        finally:
            ended.append(True)

    async with asyncdag.compile(job, store=store) as graph:
        await graph.start("one")
        await a.until(key, "start")
    await until(lambda: ended)
    await a.until(key, "cancelled")
    assert await a.log(key) == ["start", "cancelled"]


async def test_a_run_that_was_cancelled_while_no_process_had_it_launches_nothing(store):
    calls = []

    async def pay():
        calls.append("pay")
        await asyncio.Event().wait()

    async def job():
        await asyncdag.record(pay)

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one")
        await until(lambda: calls)
    await run.cancel()
    async with asyncdag.compile(job, store=store):
        await until_status(run, "cancelled")
    assert calls == ["pay"]


@pytest.mark.parametrize("how", ["closure", "default", "partial", "method", "argument", "key", "key of a call"])
async def test_steps_that_differ_only_in_what_they_carry_are_told_apart(tmp_path, a, b, how):
    pool = asyncdag.pool([a, b])

    def step(name):
        return {
            "closure": lambda: asyncdag.record(lambda: name.upper()),
            "default": lambda: asyncdag.record(lambda text=name: text.upper()),
            "partial": lambda: asyncdag.record(functools.partial(str.upper, name)),
            "method": lambda: asyncdag.record(name.upper),
            "argument": lambda: a.apply.bind(lambda *_: name),
            "key": lambda: pool.whoami.options(key=name).bind(),
            "key of a call": lambda: pool.whoami.options(key=name)(),
        }[how]()

    async def job():
        for name in names:
            await step(name)
        await asyncdag.record(lambda: setting)  # This belongs to the process, and may change.
        await asyncdag.receive("go")

    async with asyncdag.open_store(tmp_path / "store.db") as store:
        names, setting = ["ann", "bob"], 1
        async with asyncdag.compile(job, store=store) as graph:
            await until_status(run := await graph.start("one"), "waiting")
        await run.send("go")
        names, setting = ["bob", "ann"], 2
        async with asyncdag.compile(job, store=store):
            await until_status(run, "blocked")
        names = ["ann", "bob"]
        async with asyncdag.compile(job, store=store):
            await until_status(run, "succeeded")


async def test_draining_does_not_wait_for_a_chain_of_readers_whose_stream_it_keeps_from_starting(store, a, b, key):
    async def job():
        return await b.collect.bind(b.doubled.bind(a.count.bind(a.hold.bind(key, ""), 3)))

    graph = await asyncdag.compile(job, store=store)
    await graph.start("one")
    await a.until(key, "start")
    await asyncio.gather(graph.aclose(drain=True), a.open(key))
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == [0, 2, 4]
    assert await a.log(key) == ["start", "end"]


async def test_draining_stores_a_reader_whose_stream_ends_meanwhile(store, a, b, key):
    async def produce(worker):
        await worker.hold(key)
        yield "item"

    async def read(worker, items):
        worker.board.note(key, "reading")
        found = [item async for item in items]
        await a.record(key, "read")
        return found

    async def job():
        return await b.run.bind(read, a.generate.bind(produce))

    graph = await asyncdag.compile(job, store=store)
    await graph.start("one")
    await asyncio.gather(a.until(key, "start"), b.until(key, "reading"))
    await asyncio.gather(graph.aclose(drain=True), a.open(key))
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == ["item"]
    assert await b.log(key) == ["reading"]
