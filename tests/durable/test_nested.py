"""Runs that are steps of other runs, and the ids of other work that is nested in a step."""

import asyncio

import pytest
from stores import sql, until, until_status
from support import Worker

import asyncdag
from asyncdag._durable import tables


async def only_run(graph):
    """Wait for a graph's one run to be waiting, and return it."""

    async def waiting():
        return [run async for run in graph.runs("waiting")]

    await until(waiting)
    return (await waiting())[0]


async def test_a_nested_run_stays_until_its_outcome_is_in_the_parents_history(store, location, monkeypatch):
    histories, forget = [], tables.forget

    def spy(database, names):
        histories.append(database.execute("SELECT 1 FROM asyncdag_events WHERE kind = 'result' AND name = 'child'"))
        return forget(database, names)

    async def child():
        return 1

    async def parent():
        await children.execute()
        await asyncdag.receive("go")

    monkeypatch.setattr(tables, "forget", spy)
    async with asyncdag.compile(child, store=store) as children, asyncdag.compile(parent, store=store) as parents:
        await until_status(await parents.start("one"), "waiting")
        await until(lambda: sql(location, "SELECT id FROM asyncdag_runs") == [("one",)])
    assert histories == [[(1,)]]


async def test_a_blocked_nested_run_blocks_its_parent_and_nothing_is_lost(store, a, key):
    def make_child(value):
        async def child():
            return await a.record.bind(key, value), await asyncdag.receive("go")

        return child

    async def parent():
        return await children.execute()

    async with (
        asyncdag.compile(make_child("old"), store=store) as children,
        asyncdag.compile(parent, store=store) as parents,
    ):
        await parents.start("one")
        nested = await only_run(children)
    await nested.send("go", "sent")
    async with (
        asyncdag.compile(make_child("new"), store=store) as children,
        asyncdag.compile(parent, store=store) as parents,
    ):
        await until_status(parents.run("one"), "blocked")
    async with (
        asyncdag.compile(make_child("old"), store=store) as children,
        asyncdag.compile(parent, store=store) as parents,
    ):
        assert await parents.run("one").result() == ("old", "sent")
    assert await a.log(key) == ["old"]


@pytest.mark.parametrize("then", ["ends", "goes on"])
async def test_a_parent_that_is_cancelled_while_no_process_has_it_cancels_its_nested_run(store, location, a, key, then):
    async def child():
        try:
            await asyncdag.receive("never")
        finally:
            await a.hold.bind(key)

    async def parent():
        try:
            await children.execute()
        finally:
            if then == "goes on":
                await asyncdag.receive("go")

    async with asyncdag.compile(child, store=store) as children:
        async with asyncdag.compile(parent, store=store) as parents:
            run = await parents.start("one")
            await only_run(children)
        await run.cancel()
        async with asyncdag.compile(parent, store=store) as parents:
            await a.until(key, "start")
            if then == "goes on":
                await run.send("go")
            await until_status(run, "cancelled")
            assert sql(location, "SELECT sent FROM asyncdag_runs WHERE graph = 'child'") == [(1,)]
            await a.open(key)
            await until(lambda: sql(location, "SELECT id FROM asyncdag_runs") == [("one",)])
    assert await a.log(key) == ["start", "end"]


async def test_draining_does_not_wait_for_a_nested_run(store):
    async def job(depth):
        return await (graph.execute(depth - 1) if depth else asyncdag.receive("go"))

    graph = await asyncdag.compile(job, store=store)
    await graph.start("one", 2)
    nested = await only_run(graph)
    await graph.aclose(drain=True)
    await nested.send("go", "sent")
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == "sent"


async def test_a_call_that_a_node_makes_keeps_its_id_on_new_actors(store, a, key):
    async def get_id(worker):
        return asyncdag.current().step

    async def call_and_hold(worker, other):
        worker.board.note((key, "ids"), await other.run(get_id))
        await worker.hold(key)

    async def job():
        await a.run.bind(call_and_hold, other)

    for count in (1, 2):
        async with Worker.remote() as other, asyncdag.compile(job, store=store) as graph:
            await graph.start("one")
            await a.until(key, "start", count)
    first, second = await a.log((key, "ids"))
    assert first == second


async def test_a_graph_that_stays_closed_raises_in_the_run(tmp_path):
    async def child():
        await asyncio.sleep(0)

    async def parent():
        try:
            await closed.execute()
        except asyncdag.GraphClosedError:
            return "caught"

    await (closed := await asyncdag.compile(child)).aclose()
    async with (
        asyncdag.open_store(tmp_path / "store.db", lease=0.2) as store,
        asyncdag.compile(parent, store=store) as graph,
    ):
        assert await graph.execute() == "caught"


async def test_a_loop_that_ends_with_its_graphs_open_does_not_cancel_a_nested_run(store):
    graphs = []

    async def job(depth):
        return await (graphs[-1].execute(depth - 1) if depth else asyncdag.receive("go"))

    async def main():
        graphs.append(await asyncdag.compile(job, store=store))
        await graphs[-1].start("one", 8)
        return await only_run(graphs[-1])

    nested = await asyncio.to_thread(asyncio.run, main())  # This cancels every task, in no particular order.
    async with asyncdag.compile(job, store=store) as graph:
        graphs.append(graph)
        await graph.run(nested.id).send("go", "sent")
        assert await graph.run("one").result() == "sent"
