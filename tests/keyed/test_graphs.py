"""Keyed actors in fixed graphs, in functions that await, and in durable runs, with and without retries."""

import asyncio

import pytest
from stores import sql, until
from support import Flaky, cancel, collect, start

import asyncdag

from .actors import Cell, inside_host, loop_of_host, losing_outcomes


class Batcher(asyncdag.Actor):
    @asyncdag.batch(max_size=1, max_wait=0)
    async def add(self, cells):
        await cells[0].add(1)
        if asyncdag.current().batch and await cells[0].read() == [1]:
            raise Flaky
        return [None]


def as_awaiting(function):
    async def awaiting(*args):
        return await function(*args)

    return awaiting


def fail_once(*after):
    if not asyncdag.current().attempt:
        raise Flaky


def fail_nth(worker, key, count):
    """As a method of `Worker`: raise at the first `count` calls."""
    worker.board.note(key, "try")
    if worker.board.counts[key, "try"] <= count:
        raise Flaky


async def review(cells, key):
    """Have a key's host review all its answers, and wait for that."""
    host = inside_host(cells, key)
    reviewing = host.server.answers.review_stored(host._committer)
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(reviewing, loop_of_host(cells, key).loop))


@pytest.fixture(params=["fixed", "awaiting", "durable"])
def compiled(request, on_file):
    def compile(function, **options):
        if request.param == "durable":
            return asyncdag.compile(function, store=on_file, name="graph", **options)
        return asyncdag.compile(as_awaiting(function) if request.param == "awaiting" else function, **options)

    return compile


async def test_a_key_may_be_a_constant_an_input_or_a_node(quick, worker, compiled):
    def function(key):
        first = quick[key].add.bind(worker.echo.bind("x"))
        second = quick[key, worker.add.bind(first)].add.bind(item=first)
        return worker.echo.bind([quick["c"].add.options(after=second).bind(key), quick[key].read.bind(first)[0]])

    async with compiled(function) as graph:
        assert [await graph.execute(key) for key in "ab"] == [[1, "x"], [2, "x"]]
    assert [await quick[key].read() for key in ["a", ("a", 2), "c"]] == [["x"], [1], ["a", "b"]]


async def test_a_keyed_stream_can_be_a_result_or_be_read_by_a_node(quick, worker, on_file):
    async def awaiting(key):
        items = quick[key].each.bind([1, 2])
        doubled = worker.collect.bind(worker.doubled.bind(items))
        return [item async for item in items], await doubled, await collect(quick[key].each([3]))

    async with asyncdag.compile(lambda key: quick[key].each.bind([1, 2])) as graph:
        assert await collect(graph.stream("a")) == [1, 2]
    async with asyncdag.compile(lambda key: worker.collect.bind(quick[key].each.bind([3]))) as graph:
        assert await graph.execute("a") == [3]
    for key, options in [("b", {}), ("c", {"store": on_file})]:
        async with asyncdag.compile(awaiting, **options) as graph:
            assert await graph.execute(key) == ([1, 2], [2, 4], [3])


async def test_keyed_nodes_work_beside_pools_meshes_and_a_sequential_order(quick, worker):
    pool, mesh = asyncdag.pool([worker]), asyncdag.mesh(Cell, 2).remote()

    def routed(key):
        items = pool.collect.options(key=quick[key].read.bind()[0]).bind(quick["s"].each.bind([1]))
        return mesh.add.bind(items)

    await quick["a"].add("route")
    async with mesh, asyncdag.compile(routed) as graph:
        assert await graph.execute("a") == [1, 1]
    async with asyncdag.compile(lambda x: [quick["b"].add.bind(x), quick["b"].add.bind(0)], sequential=True) as graph:
        await asyncio.gather(*map(graph.execute, [1, 2, 3]))
    assert await quick["b"].read() == [1, 0, 2, 0, 3, 0]


async def test_return_ends_the_execution_and_keeps_the_state(quick, worker, compiled):
    def add_and_return(self):
        self.items.append(1)
        raise asyncdag.Return("early")

    async with compiled(lambda: worker.fail.bind("late", quick["a"].run.bind(add_and_return))) as graph:
        assert await graph.execute() == "early"
    assert await quick["a"].run(add_and_return) == "early"
    await quick.resize(3)
    assert await quick["a"].read() == [1, 1]


async def test_cancelling_an_execution_undoes_its_running_keyed_node(quick, worker, key, compiled):
    async with compiled(lambda: quick["a"].add_and_hold.bind(1, worker, key)) as graph:
        execution = start(graph.execute())
        await worker.until(key, "start")
        await cancel(execution)
        await worker.until(key, "cancelled")
    assert await quick["a"].read() == []


async def test_a_keyed_node_that_raises_is_retried_from_the_stored_state(quick, worker, key, compiled):
    async def add(self):
        self.items.append(1)
        await worker.run(fail_nth, key, 2)

    async with compiled(lambda: quick["a"].run.bind(add), retries=2, retry_on=Flaky) as graph:
        await graph.execute()
    assert await quick["a"].read() == [1]


async def test_the_calls_of_a_retried_node_take_effect_once_at_any_depth(quick, worker, key, compiled):
    async def inner(self):
        self.items.append("inner")
        return await quick["c"].add(1)

    async def node(worker):
        counts = [await quick["a"].add(1), await quick["a"].add(1), await quick["b"].run(inner)]
        await quick.delete("d")
        await quick["d"].add(1)
        for key_of_host in "abcd":
            await review(quick, key_of_host)
        fail_nth(worker, key, 2)
        return counts

    async with compiled(lambda: worker.run.bind(node), retries=2, retry_on=Flaky) as graph:
        assert await graph.execute() == [1, 2, 1]
    assert [await quick[key].read() for key in "abcd"] == [[1, 1], ["inner"], [1], [1]]


async def test_a_keyed_node_of_a_graph_that_a_retried_node_runs_takes_effect_once(cells, worker):
    async def node(wrap):
        async with asyncdag.compile(wrap(lambda key: cells[key].add.bind(1))) as graph:
            count = await graph.execute("a")
        fail_once()
        return count

    async with asyncdag.compile(lambda wrap: worker.apply.bind(node, wrap), retries=1, retry_on=Flaky) as graph:
        assert [await graph.execute(lambda function: function), await graph.execute(as_awaiting)] == [1, 2]


@pytest.mark.parametrize("differs", ["arguments", "key"])
async def test_a_repeat_that_differs_from_the_first_call_is_refused(cells, worker, differs):
    async def node():
        attempt = asyncdag.current().attempt
        async with asyncdag.compile(lambda key, item: cells[key].add.bind(item)) as graph:
            await graph.execute(*((attempt, "x") if differs == "key" else (0, attempt)))
        raise Flaky

    async with asyncdag.compile(lambda: worker.apply.bind(node), retries=1, retry_on=Flaky) as graph:
        with pytest.raises(asyncdag.RecoveryFailed, match="another key, method or arguments"):
            await graph.execute()
    assert [len(await cells[key].read()) for key in (0, 1)] == [1, 0]


async def test_an_earlier_attempt_that_calls_late_has_no_second_effect(cells, worker, key):
    async def late(worker):
        await worker.hold(key)
        worker.board.note(key, ("late", await cells["a"].add(1)))

    async def node(worker):
        if not asyncdag.current().attempt:
            worker.kept[key] = start(late(worker))
            raise Flaky
        return await cells["a"].add(1)

    async with asyncdag.compile(lambda: worker.run.bind(node), retries=1, retry_on=Flaky) as graph:
        assert await graph.execute() == 1
    await review(cells, "a")
    await worker.open(key)
    await worker.until(key, ("late", 1))
    assert await cells["a"].read() == [1]


async def test_an_earlier_attempt_cannot_take_effect_after_its_retry_has_changed_nothing(quick, worker, key):
    def take(self):
        return self.items.pop() if self.items else None

    async def late(worker):
        await worker.hold(key)
        return await quick["a"].run(take)

    async def node(worker):
        if not asyncdag.current().attempt:
            worker.kept[key] = start(late(worker))
            raise Flaky
        return await quick["a"].run(take)

    async def outcome(worker):
        return await worker.kept[key]

    async with asyncdag.compile(lambda: worker.run.bind(node), retries=1, retry_on=Flaky) as graph:
        assert await graph.execute() is None
    await quick["a"].add(1)
    await worker.open(key)
    assert await worker.run(outcome) is None
    assert await quick["a"].read() == [1]


async def test_a_repeat_whose_answer_has_lapsed_is_refused(cells, worker, key, location, monkeypatch):
    async def late(worker):
        await worker.hold(key)
        return await cells["a"].add(1)

    async def node(worker):
        if asyncdag.current().attempt:
            worker.kept[key] = start(late(worker))
        else:
            await cells["a"].add(1)
            raise Flaky

    async def outcome(worker):
        return await worker.kept[key]

    async with asyncdag.compile(lambda: worker.run.bind(node), retries=1, retry_on=Flaky) as graph:
        await graph.execute()
    monkeypatch.setattr("asyncdag._keyed.answers.LAPSE_SECONDS", -60)
    await review(cells, "a")
    assert sql(location, "SELECT * FROM asyncdag_answers") == []
    await worker.open(key)
    with pytest.raises(asyncdag.RecoveryFailed, match="no telling"):
        await worker.run(outcome)


async def test_a_repeated_stream_that_has_taken_effect_raises(quick, worker):
    async def node():
        await collect(quick["a"].add_each([1]))
        raise Flaky

    async with asyncdag.compile(lambda: worker.apply.bind(node), retries=1, retry_on=Flaky) as graph:
        with pytest.raises(asyncdag.RecoveryFailed, match="its items were lost"):
            await graph.execute()
    assert await quick["a"].read() == [1]


async def test_a_batch_that_may_be_repeated_cannot_call_twice(quick, on_file):
    async with Batcher.remote() as batcher:
        async with asyncdag.compile(lambda: batcher.add.bind(quick["a"]), retries=1, retry_on=Flaky) as graph:
            with pytest.raises(asyncdag.RecoveryFailed, match="a batch that is being retried"):
                await graph.execute()
        async with asyncdag.compile(lambda: batcher.add.bind(quick["a"]), store=on_file, name="batch") as graph:
            with pytest.raises(asyncdag.Error, match="a batch that serves a durable run"):
                await graph.execute()
    assert await quick["a"].read() == [1]


@pytest.mark.parametrize("how", ["bound", "called", "nested"])
async def test_a_step_that_is_resumed_in_a_durable_run_gets_its_stored_answer(cells, store, location, worker, how):
    async def job():
        if how == "nested":
            count = await worker.apply.bind(add, cells["a"])
        else:
            count = await (cells["a"].add.bind(1) if how == "bound" else cells["a"].add(1))
        return count, await asyncdag.receive("go")

    with losing_outcomes():
        async with asyncdag.compile(job, store=store) as graph:
            await graph.start("run")
            await until(lambda: sql(location, "SELECT * FROM asyncdag_answers"))
    await cells["a"].add(2)
    await review(cells, "a")
    async with asyncdag.compile(job, store=store) as graph:
        await graph.run("run").send("go", "done")
        assert await graph.run("run").result() == (1, "done")
    assert await cells["a"].read() == [1, 2]
    await until(lambda: sql(location, "SELECT * FROM asyncdag_answers") == [])


def add(cell):
    return cell.add(1)


@pytest.mark.parametrize(
    "change", ["ended = 1", "lease = (SELECT max(lease) FROM asyncdag_hosts)"], ids=["ended", "taken"]
)
async def test_a_call_that_commits_after_its_run_has_gone_on_without_it_is_refused(
    cells, store, location, worker, key, change
):
    async def job():
        await cells["a"].add_and_hold(1, worker, key)

    async with asyncdag.compile(job, store=store) as graph:
        run = await graph.start("run")
        await worker.until(key, "start")
        sql(location, f"UPDATE asyncdag_runs SET {change}")  # As another process does while this one is paused.
        await worker.open(key)
        with pytest.raises(asyncdag.RecoveryFailed, match="a durable run that has ended"):
            await run.result()
    assert await cells["a"].read() == sql(location, "SELECT * FROM asyncdag_answers") == []


async def test_a_durable_run_in_another_store_is_refused(quick, tmp_path):
    async with (
        asyncdag.open_store(tmp_path / "runs.db") as runs,
        asyncdag.compile(lambda: quick["a"].add.bind(1), store=runs, name="job") as graph,
    ):
        with pytest.raises(asyncdag.RecoveryFailed, match="in one store"):
            await graph.execute()


async def test_a_durable_run_can_delete_a_key_but_not_list_the_keys(quick, on_file):
    async def job():
        await quick["a"].add(1)
        await quick.delete("a")
        await collect(quick.keys())

    async with asyncdag.compile(job, store=on_file) as graph:
        with pytest.raises(asyncdag.Error, match="could not be replayed"):
            await graph.execute()
    assert await quick["a"].read() == []
