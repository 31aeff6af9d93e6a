"""What a run's function can do. It means what it means in any graph that awaits."""

import asyncio
import concurrent.futures
import contextvars
import gc
import json
import threading

import numpy
import pytest
from stores import sql, until
from support import Boom, Flaky, Worker, collect, crash, start

import asyncdag
from asyncdag._parts import parts
from asyncdag._runtime.propagation import Propagation

TENANT = contextvars.ContextVar("TENANT")


@pytest.fixture
def location(tmp_path):
    """Nothing here depends on the kind of store."""
    return str(tmp_path / "store.db")


@pytest.fixture(params=["durable", "ordinary"])
def compiled(request, store):
    """`compile`, with a store and without, so that each test also shows that the two agree."""
    options = {"store": store, "name": "job"} if request.param == "durable" else {}
    return lambda function, **more: asyncdag.compile(function, **options, **more)


async def execute(compiled, function, **options):
    async with compiled(function, **options) as graph:
        return await graph.execute()


def flaky(worker, key):
    worker.board.note(key, asyncdag.current().step)
    if len(worker.board.logs[key]) % 3:
        raise Flaky


async def test_nodes_can_be_nested_selected_ordered_and_resolved(compiled, a, b, key):
    async def job():
        pair = a.echo.bind({"numbers": [1, 2]})
        (await pair)["numbers"].append("only the function's copy")
        assert await pair is await pair
        first = a.record.bind(key, "first", b.echo.bind())
        a.record.options(after=first).bind(key, "second")
        return {"sum": b.add.bind(pair["numbers"][0], right=pair["numbers"][1]), "all": b.echo.bind([pair])}, (
            await asyncdag.resolve([a.echo.bind(3j).imag])
        )

    assert await execute(compiled, job) == ({"sum": 3, "all": [{"numbers": [1, 2]}]}, [3])
    assert await a.log(key) == ["first", "second"]


async def test_a_failure_reaches_its_readers_and_is_never_lost(compiled, a, b):
    async def catches():
        with pytest.raises(Boom):
            await b.echo.bind(a.fail.bind())
        return "caught"

    async def ignores():
        b.echo.bind(a.fail.bind("unseen"))

    assert await execute(compiled, catches) == "caught"
    with pytest.raises(Boom, match="unseen"):
        await execute(compiled, ignores)


async def test_cancelling_a_wait_cancels_the_node_and_at_the_end_its_sources(compiled, a, key):
    async def job():
        node = a.echo.bind(a.hold.bind(key))
        waiting = asyncio.ensure_future(node)
        await a.until.bind(key, "start")
        waiting.cancel()
        await asyncio.wait([waiting])
        with pytest.raises(asyncdag.Error, match="cancelled"):
            await node

    await execute(compiled, job)
    await a.until(key, "cancelled")


async def test_return_in_a_node_ends_the_run(compiled, a, key):
    async def job():
        await asyncio.gather(a.hold.bind(key), a.throw.bind(asyncdag.Return("early")))

    async def streaming():
        yield "first"
        await a.throw.bind(asyncdag.Return("last"))
        yield "never"

    assert await execute(compiled, job) == "early"
    async with compiled(streaming) as graph:
        assert await collect(graph.stream()) == ["first", "last"]


async def test_streams_can_be_read_left_passed_on_and_returned(compiled, a, b, key):
    async def job():
        async for number in a.count.bind(key):
            if number == 300:
                break
        await a.until.bind(key, "closed")
        items = []
        with pytest.raises(Boom):
            async for number in a.count.bind("", 2, Boom()):
                items.append(number)
        a.count.bind("unread")
        return items, b.collect.bind(b.doubled.bind(a.count.bind("", 3))), await collect(a.count("", 2))

    assert await execute(compiled, job) == ([0, 1], [0, 2, 4], [0, 1])
    async with compiled(lambda: a.count.bind("", 2)) as graph:
        assert await collect(graph.stream()) == [0, 1]


async def test_each_node_has_the_retries_and_keeps_its_step_id(store, a, key):
    async def job():
        await a.run.bind(flaky, key)
        await a.run.bind(flaky, key)
        with pytest.raises(Flaky):
            await a.run(flaky, key)  # A direct call is never retried.

    async with asyncdag.compile(job, store=store, retries=2, retry_on=Flaky) as graph:
        await graph.execute()
        assert (await graph.statistics()).nodes["Worker.run"].calls == 6
    steps = await a.log(key)
    assert steps[:6] == [steps[0]] * 3 + [steps[3]] * 3
    assert len(set(steps)) == 3


async def test_a_runs_nodes_show_in_its_graphs_trace_and_pending_work(store, a, key, tmp_path):
    async def job():
        await a.hold.bind(key)
        return await collect(a.count.bind("", 2))

    async with asyncdag.compile(job, store=store) as graph, graph.trace(tmp_path / "trace.json"):
        run = await graph.start("one")
        await a.until(key, "start")
        assert "Worker.hold" in str(await graph.pending())
        await a.open(key)
        await run.result()
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"Worker.hold", "Worker.count"} <= names


async def test_return_in_a_streaming_node_ends_the_run_after_the_items_before_it(compiled, a):
    async def job():
        async for number in a.count.bind("", 3, asyncdag.Return("last")):
            yield number
        yield "never"

    async with compiled(job) as graph:
        assert await collect(graph.stream()) == [0, 1, 2, "last"]


async def test_the_value_of_a_return_reaches_no_reader_and_no_other_task(compiled, a, b, key):
    async def job():
        node = a.throw.bind(asyncdag.Return("early"))
        b.record.bind(key, node)
        other = asyncio.ensure_future(node)
        try:
            await node
        finally:
            await b.record.bind(key, "clean-up")
            await asyncio.wait([other])
            cancelled.append(other.cancelled())

    cancelled = []
    assert await execute(compiled, job) == "early"
    assert (await b.log(key), cancelled) == (["clean-up"], [True])


async def test_a_node_whose_replica_dies_is_retried_on_another_which_the_run_then_keeps(compiled, a, key):
    async with Worker.remote("one") as one, Worker.remote("other") as other:
        pool, workers = asyncdag.pool([one, other]), {"one": one, "other": other}

        async def job():
            names.append(await pool.whoami.bind())
            await pool.hold.bind(key)
            return {await pool.whoami.bind() for _ in range(4)}

        names = []
        execution = start(execute(compiled, job, retries=1))
        await until(lambda: names)
        await (first := workers.pop(names[0])).until(key, "start")
        asyncdag.kill(first)
        [(name, survivor)] = workers.items()
        await survivor.open(key)
        assert await execution == {name}


async def test_a_run_leaves_no_reference_cycles(store, a):
    pool = asyncdag.pool([a])

    async def job():
        await asyncio.gather(a.echo.bind(1), pool.echo.bind(2), collect(a.count.bind("", 2)), asyncdag.record(int))
        try:
            await a.fail.bind()
        except Boom:
            await asyncio.sleep(0.001)

    gc.collect()
    gc.disable()
    try:
        async with asyncdag.compile(job, store=store) as graph:
            await graph.execute()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert [kind for kind in map(type, gc.garbage) if kind.__module__.startswith("asyncdag._durable")] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


async def test_a_node_is_retried_after_its_actor_dies(store, key):
    worker = Worker.options(max_restarts=1).remote()

    async def job():
        return await worker.hold.bind(key, "done")

    async with asyncdag.compile(job, store=store, retries=1) as graph:
        run = await graph.start("one")
        await worker.until(key, "start")
        await crash(worker, restart=True)
        await worker.open(key)
        assert await run.result() == "done"


async def test_a_run_keeps_its_replica_and_follows_keys(compiled, a, b):
    pool = asyncdag.pool([a, b])

    async def job():
        kept = {await pool.whoami.bind() for _ in range(4)}
        keyed = [await pool.whoami.options(key=a.echo.bind(number)).bind() for number in range(6)]
        return len(kept), keyed, await pool.whoami.broadcast(), (await pool.where.bind())[0]

    keyed = [await pool.whoami.options(key=number)() for number in range(6)]
    assert await execute(compiled, job, concurrency_group="wide") == (1, keyed, ["a", "b"], "wide")


async def test_a_run_keeps_its_replica_while_it_waits(compiled, a, b):
    pool = asyncdag.pool([a, b])

    async def job():
        return {await asyncio.sleep(0.001, await pool.whoami.bind()) for _ in range(8)}

    assert len(await execute(compiled, job)) == 1


async def test_a_timer_takes_any_kind_of_number(store, location):
    async def job():
        loop = asyncio.get_running_loop()
        due = loop.call_later(numpy.float32(0.5), int).when() - loop.time()
        async with asyncio.timeout_at(10**30):
            await asyncdag.receive("go")
        return due

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one")
        await until(lambda: sql(location, "SELECT 1 FROM asyncdag_runs WHERE wake > 1e29"))
        await run.send("go")
        assert await run.result() == pytest.approx(0.5, abs=0.001)


async def test_a_set_of_gathers_has_one_order(store):
    async def job():
        done, _ = await asyncio.wait([asyncio.gather(asyncio.sleep(0, number)) for number in range(20)])
        return [future.result() for future in done]

    async with asyncdag.compile(job, store=store) as graph:
        first, *others = await asyncio.gather(*[graph.execute() for _ in range(4)])
    assert others == [first] * 3


async def test_a_run_can_recurse_however_few_places_there_are(compiled):
    async def factorial(number):
        await asyncio.sleep(0.001)  # A durable run gives up its place here, and needs one again.
        return number * await graph.execute(number - 1) if number else 1

    async with compiled(factorial, max_in_flight=1) as graph:
        assert await graph.execute(4) == 24


async def test_a_map_in_the_function_captures_each_input_before_it_takes_the_next(compiled, a):
    def refilling():
        buffer = [0]
        for buffer[0] in range(3):
            yield buffer

    async def job():
        return await collect(nested.map(refilling()))

    async with asyncdag.compile(lambda value: a.echo.bind(value)) as nested:
        assert await execute(compiled, job) == [[0], [1], [2]]


async def test_polling_with_sleep_zero_lets_events_in(compiled, a):
    async def job():
        task = asyncio.ensure_future(a.echo.bind(1))
        while not task.done():
            await asyncio.sleep(0)
        return task.result()

    assert await execute(compiled, job) == 1


async def test_propagated_variables_are_stored_with_the_run(store, a, monkeypatch):
    monkeypatch.setattr(parts[Propagation], "variables", [TENANT])

    async def job():
        await asyncdag.receive("go")
        return TENANT.get(), await a.apply.bind(lambda: TENANT.get())

    async with asyncdag.compile(job, store=store) as graph:
        TENANT.set("ann")
        await graph.start("one")
    TENANT.set("bob")
    async with asyncdag.compile(job, store=store) as graph:
        await graph.run("one").send("go")
        assert await graph.run("one").result() == ("ann", "ann")


async def test_what_could_not_be_replayed_raises(store, a):
    outside = asyncio.get_running_loop().create_future()
    threaded = concurrent.futures.Future()

    async def from_a_thread():
        wrapped = asyncio.wrap_future(threaded)
        threading.Thread(target=threaded.set_result, args=[1]).start()
        await asyncio.wait_for(wrapped, 3600)

    async def call(function):
        function()

    mistakes = [
        lambda: asyncio.to_thread(int),
        lambda: asyncio.open_unix_connection("nowhere"),
        lambda: outside,
        lambda: asyncio.Event().wait(),
        from_a_thread,
        lambda: call(asyncdag.current_state),
        lambda: call(a.echo.remote),
        lambda: call(Worker.remote),
        lambda: graph.start("child", 0),
    ]

    async def job(number):
        await mistakes[number]()

    async with asyncdag.compile(job, store=store) as graph:
        for number in range(len(mistakes)):
            with pytest.raises(asyncdag.Error, match="Put it in a node"):
                await graph.execute(number)


async def test_record_takes_a_coroutine_function_and_works_outside_a_run(compiled):
    async def job():
        with pytest.raises(ValueError, match="invalid literal"):
            await asyncdag.record(int, "x")
        return await asyncdag.record(asyncio.to_thread, int, "7")

    assert await execute(compiled, job) == 7
