"""Other code cancels the library's own tasks, as a program's shutdown does. Nothing hangs, and no run fails."""

import asyncio
import threading

import pytest
from stores import sql, until, until_status
from support import cancel, start

import asyncdag
from asyncdag._durable.step_launcher import StepLauncher


@pytest.fixture
def location(tmp_path):
    """Nothing here depends on the kind of store."""
    return str(tmp_path / "store.db")


def cancel_task(name):
    [task] = [task for task in asyncio.all_tasks() if task.get_name() == name]
    task.cancel()


async def wait_for_note():
    return await asyncdag.receive("note")


@pytest.mark.parametrize("then", ["goes on", "drains"])
async def test_a_step_whose_task_is_cancelled_before_it_starts_runs_later(store, a, key, then, monkeypatch):
    launch, draining = StepLauncher._launch, asyncio.get_running_loop().create_future()

    def launch_and_cancel(launcher, step, work):
        monkeypatch.undo()
        launch(launcher, step, work)
        cancel_task("Worker.record")
        draining.set_result(start(graph.aclose(drain=True)) if then == "drains" else None)

    async def job():
        return await a.record.bind(key, "ran")

    monkeypatch.setattr(StepLauncher, "_launch", launch_and_cancel)
    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("one")
        await (await draining or run.result())
    async with asyncdag.compile(job, store=store) as graph:
        assert await graph.run("one").result() == "ran"
    assert await a.log(key) == ["ran"]


async def test_a_step_whose_task_is_cancelled_in_flight_runs_again(store, a, key, caplog):
    async def job():
        return await a.hold.bind(key, "done")

    async with asyncdag.compile(job, store=store, max_in_flight=1) as graph:
        run = await graph.start("one")
        await a.until(key, "start")
        cancel_task("Worker.hold")
        await a.until(key, "start", 2)
        await a.open(key)
        assert await run.result() == "done"
    assert "step 0 (Worker.hold)" in caplog.text


async def test_a_function_that_cancels_its_own_task_does_not_run_forever(store):
    async def give_up():
        calls.append("called")
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    async def job():
        await asyncdag.record(give_up)

    calls = []
    async with asyncdag.compile(job, store=store) as graph:
        with pytest.raises(asyncdag.Error, match=r"record\(give_up\).*second time"):
            await graph.execute()
    assert len(calls) == 2


async def test_a_nested_run_outlives_the_task_of_its_step(store, location):
    async def parent():
        return await children.execute()

    async with (
        asyncdag.compile(wait_for_note, store=store) as children,
        asyncdag.compile(parent, store=store) as parents,
    ):
        run = await parents.start("one")
        await until(lambda: sql(location, "SELECT id FROM asyncdag_runs WHERE status = 'waiting'"))
        [nested] = [each async for each in children.runs()]
        cancel_task("wait_for_note")
        await nested.send("note", 7)
        assert await run.result() == 7


@pytest.mark.parametrize("started", [False, True])
async def test_a_graph_whose_poll_is_cancelled_closes_and_hands_its_runs_back(store, location, started):
    async with asyncdag.compile(wait_for_note, store=store) as graph:
        if started:
            await until_status(await graph.start("one"), "waiting")
        cancel_task("runs of wait_for_note")
        await until(lambda: not sql(location, "SELECT 1 FROM asyncdag_leases"))
        with pytest.raises(asyncdag.GraphClosedError):
            await graph.start("two")


async def test_a_wait_on_another_loop_raises_when_the_graphs_loop_ends(store):
    graphs = []

    async def main():
        graphs.append(graph := await asyncdag.compile(wait_for_note, store=store))
        await graph.start("one")
        graphs.append(graph)
        await until(lambda: graph._scheduler.watches.by_id)

    thread = start(asyncio.to_thread(asyncio.run, main()))
    await until(lambda: len(graphs) == 2)
    with pytest.raises(asyncdag.GraphClosedError):
        await graphs[0].run("one").result()
    await thread


async def test_cancelling_execute_on_another_loop_cancels_a_run_that_has_just_been_stored(store, location):
    stored = threading.Event()

    async def main():
        execution = start(graph.execute())
        await asyncio.sleep(0)
        assert stored.wait(60)  # The loop is blocked, so `execute` cannot learn that its run has been stored.
        await cancel(execution)

    async with asyncdag.compile(wait_for_note, store=store) as graph:
        thread = start(asyncio.to_thread(asyncio.run, main()))
        await until(lambda: sql(location, "SELECT 1 FROM asyncdag_runs WHERE status = 'waiting'"))
        stored.set()
        await thread
        await until(lambda: not sql(location, "SELECT 1 FROM asyncdag_runs"))
