"""What a caller that is retried, resumed or sent again gets from its calls, and which answers the store keeps."""

import asyncio
import contextlib
import types
import uuid

import pytest
from stores import sql, until
from support import Boom, Flaky, collect, start

import asyncdag
from asyncdag._engine.execution import current_parent
from asyncdag._engine.scopes import Scopes
from asyncdag._keyed import answers, tables
from asyncdag._keyed.protocol import Layout
from asyncdag._keyed.server import Server
from asyncdag._parts import parts
from asyncdag._transport import service

from .actors import Cell, key_on, kill_host, loop_of_host, losing_outcomes
from .test_calls import TRACE_ID
from .test_faults import cut_links
from .test_graphs import as_awaiting, fail_nth, fail_once, review


def clear(self):
    self.items = []


def pop(self):
    if not self.items:
        raise Boom("empty")
    return self.items.pop()


async def drain(self):
    while self.items:
        yield self.items.pop()


async def pop_as_a_node(cell):
    async with asyncdag.compile(lambda: cell.run.bind(pop), retries=1, retry_on=Boom) as graph:
        await graph.execute()


FIRST_CALLS = {
    "unchanged": lambda cell: cell.run(clear),
    "raised": lambda cell: cell.run(pop),
    "raised-node": pop_as_a_node,
    "stream": lambda cell: collect(cell.generate(drain)),
}


async def fill(cell, first):
    """Make a call that leaves an empty cell as it is, and would undo the `add` if it ran again."""
    with contextlib.suppress(Boom):
        await FIRST_CALLS[first](cell)
    return await cell.add("tea")


async def retried(worker, node):
    async def once_more():
        result = await node()
        fail_once()
        return result

    async with asyncdag.compile(lambda: worker.apply.bind(once_more), retries=1, retry_on=Flaky) as graph:
        return await graph.execute()


async def test_a_retry_does_not_run_again_a_call_that_changed_nothing_or_raised(cells, worker):
    for first in FIRST_CALLS:
        assert await retried(worker, lambda first=first: fill(cells[first], first)) == 1
        assert await cells[first].read() == ["tea"]


async def test_a_keyed_call_that_is_sent_again_does_not_undo_its_own_work(quick, worker, key):
    outer, inner = key_on(quick, 0), key_on(quick, 1)

    async def order(self):
        if not await quick[inner].read():
            self.items.append(await fill(quick[inner], "unchanged"))
        await worker.hold(key)

    call = start(quick[outer].run(order))
    await worker.until(key, "start")
    kill_host(quick, outer)
    await worker.until(key, "start", 2)
    await worker.open(key)
    await call
    assert [await quick[outer].read(), await quick[inner].read()] == [[1], ["tea"]]


async def fill_and_hold(worker, cell, first, gate):
    count = await fill(cell, first)
    await worker.hold(gate)
    return count


@pytest.mark.parametrize("first", ["unchanged", "raised"])
async def test_a_resumed_step_does_not_undo_its_own_work(quick, on_file, worker, key, first):
    async def job():
        return await worker.run.bind(fill_and_hold, quick["a"], first, key)

    async with asyncdag.compile(job, store=on_file) as graph:
        await graph.start("run")
        await worker.until(key, "start")
    async with asyncdag.compile(job, store=on_file) as graph:
        await worker.until(key, "start", 2)
        await worker.open(key)
        assert await graph.run("run").result() == 1
    assert await quick["a"].read() == ["tea"]


async def test_a_retry_sees_what_the_first_attempt_saw(cells, worker):
    async def each(self):
        for item in self.items:
            yield item
        raise Boom("end")

    async def node():
        seen = [await cells["a"].read()]
        with pytest.raises(Boom, match="end"):
            async for item in cells["a"].generate(each):
                seen.append(item)
        await cells["a"].add(2)
        return seen

    await cells["a"].add(1)
    assert await retried(worker, node) == [[1], 1]
    assert await cells["a"].read() == [1, 2]


async def test_the_repeat_of_a_read_whose_result_cannot_be_stored_is_refused(quick, worker):
    async def node():
        assert await quick["a"].run(lambda self: quick["b"]) == quick["b"]

    with pytest.raises(asyncdag.RecoveryFailed, match="could not be stored"):
        await retried(worker, node)


@pytest.mark.parametrize("wrap", [lambda function: function, as_awaiting], ids=["fixed", "awaiting"])
async def test_a_keyed_node_that_raised_runs_again_for_its_own_graph_only(cells, worker, key, wrap):
    async def add(self):
        await worker.run(fail_nth, key, 2)
        self.items.append(1)

    async def node():
        async with asyncdag.compile(wrap(lambda: cells["a"].run.bind(add)), retries=2, retry_on=Flaky) as graph:
            await graph.execute()

    await retried(worker, node)
    assert await cells["a"].read() == [1]
    assert (await worker.log(key)).count("try") == 3


async def test_calls_that_nothing_repeats_and_a_runs_own_steps_store_no_reads(quick, on_file, worker, monkeypatch):
    async def job():
        with contextlib.suppress(Boom):
            await quick["a"].run(pop)
        return await quick["a"].read(), await quick["a"].read.bind(), await collect(quick["a"].generate(drain))

    async def save(*args):
        saves.append(args)

    saves = []
    monkeypatch.setattr(Server, "_save", save)
    await quick["a"].read()
    await worker.apply(lambda: quick["a"].read())
    for function in (job, lambda: quick["a"].read.bind()):
        for options in ({}, {"store": on_file, "name": "job", "retries": 1}):
            async with asyncdag.compile(function, **options) as graph:
                await graph.execute()
    assert saves == []


async def test_a_call_that_is_sent_again_has_its_first_arguments(quick, worker, key):
    buffer = ["tea", bytearray(100_000)]
    call = start(quick["a"].add_and_hold(buffer, worker, key))
    await worker.until(key, "start")
    buffer[0], buffer[1][0] = "changed", 1
    kill_host(quick, "a")
    await worker.until(key, "start", 2)
    await worker.open(key)
    await call
    assert await quick["a"].read() == [["tea", bytearray(100_000)]]


async def test_a_send_that_is_held_up_cannot_take_effect_after_the_next_has_changed_nothing(on_file, monkeypatch):
    def take(self):
        return self.items.pop() if self.items else None

    async def hold_up_the_first(server, method, request):
        if method != "run" or gates:
            return await serve(server, method, request)
        gates.append(gate := asyncio.Event())
        cut_links(cells, "a")
        while not gate.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await gate.wait()
        try:
            outcomes.append(await serve(server, method, request))
        except asyncdag.RecoveryFailed as error:
            outcomes.append(str(error))

    serve, gates, outcomes = Server.call, [], []
    monkeypatch.setattr(Server, "call", hold_up_the_first)
    async with asyncdag.keyed(Cell, store=on_file) as cells:
        await cells["a"].read()
        try:
            assert await cells["a"].run(take) is None
            await cells["a"].add(1)
        finally:
            loop_of_host(cells, "a").loop.call_soon_threadsafe(gates[0].set)
        await until(lambda: outcomes)
        assert await cells["a"].read() == [1]
        assert "a later attempt" in outcomes[0]


async def test_a_first_attempt_that_calls_after_the_answer_has_lapsed_is_refused(
    cells, worker, key, location, monkeypatch
):
    async def late(worker):
        await worker.hold(key)
        return await cells["a"].add(1)

    async def node(worker):
        if not asyncdag.current().attempt:
            worker.kept[key] = start(late(worker))
            raise Flaky
        await cells["a"].add(1)

    async def outcome(worker):
        return await worker.kept[key]

    sql(location, "INSERT INTO asyncdag_lapses VALUES ('long gone', 1, 0)")
    async with asyncdag.compile(lambda: worker.run.bind(node), retries=1, retry_on=Flaky) as graph:
        await graph.execute()
    monkeypatch.setattr(answers, "LAPSE_SECONDS", -60)
    await review(cells, "a")
    assert sql(location, "SELECT * FROM asyncdag_answers") == []
    assert [process for (process,) in sql(location, "SELECT process FROM asyncdag_lapses")] == [service.PROCESS]
    kill_host(cells, "a")
    await cells["a"].read()
    await worker.open(key)
    with pytest.raises(asyncdag.RecoveryFailed, match="no telling"):
        await worker.run(outcome)
    assert await cells["a"].read() == [1]


async def race(cell, answered):
    """Add two items from two tasks, in the other order at the retry. The first attempt gets so far as `answered`."""

    async def add(item):
        await cell.add(item)

    for item in "yx" if asyncdag.current().attempt else "xy"[:answered]:
        await start(add(item))
    fail_once()


@pytest.mark.parametrize("answered", [1, 2])
async def test_the_tasks_of_a_durable_step_may_call_in_another_order_when_repeated(quick, on_file, worker, answered):
    async def job():
        await worker.apply.bind(race, quick["a"], answered)

    async with asyncdag.compile(job, store=on_file, retries=1, retry_on=Flaky) as graph:
        await graph.execute()
    assert await quick["a"].read() == ["x", "y"]


async def add_the_attempt(cell, in_a_task):
    call = cell.add(asyncdag.current().attempt)
    await (start(call) if in_a_task else call)
    fail_once()


@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_durable_step_that_repeats_a_call_with_other_arguments_is_refused(cells, store, worker, in_a_task):
    async def job():
        await worker.apply.bind(add_the_attempt, cells["a"], in_a_task)

    async with asyncdag.compile(job, store=store, retries=1, retry_on=Flaky) as graph:
        with pytest.raises(asyncdag.RecoveryFailed, match="another key, method or arguments"):
            await graph.execute()
    assert await cells["a"].read() == [0]


async def test_a_resumed_record_that_repeats_a_call_with_other_arguments_is_refused(quick, on_file, file):
    async def job():
        await asyncdag.record(lambda: quick["a"].add(uuid.uuid4()))

    with losing_outcomes():
        async with asyncdag.compile(job, store=on_file) as graph:
            await graph.start("run")
            await until(lambda: sql(file, "SELECT * FROM asyncdag_answers"))
    async with asyncdag.compile(job, store=on_file) as graph:
        with pytest.raises(asyncdag.RecoveryFailed, match="another key, method or arguments"):
            await graph.run("run").result()
    assert len(await quick["a"].read()) == 1


async def test_a_call_is_sent_again_with_the_variables_that_it_began_with(quick, worker, key):
    async def add_the_tags(self):
        await worker.hold(key)
        self.items += TRACE_ID.get()

    asyncdag.propagate(TRACE_ID).set(tags := ["first"])
    call = start(quick["a"].run(add_the_tags))
    await worker.until(key, "start")
    tags.append("later")
    kill_host(quick, "a")
    await worker.until(key, "start", 2)
    await worker.open(key)
    await call
    assert await quick["a"].read() == ["first"]


async def test_a_caller_that_nothing_repeats_keeps_nothing_for_each_key(quick, worker):
    async def visit():
        for key in range(30):
            await quick[key].read()
        return len(current_parent()._counts)

    assert await worker.apply(visit) <= 2  # One for each host.


async def test_a_task_that_outlives_a_durable_run_is_told_why_it_cannot_call(quick, on_file, worker, key):
    async def later():
        await worker.hold(key)
        try:
            await quick["a"].add(1)
        except asyncdag.RecoveryFailed as error:
            await worker.record(key, str(error))
        await worker.record(key, "ended")

    def spawn(self):
        asyncio.get_running_loop().call_soon(start, later())

    async with asyncdag.compile(lambda: quick["a"].run.bind(spawn), store=on_file, name="job") as graph:
        await graph.execute()
    await worker.open(key)
    await worker.until(key, "ended")
    assert any("a durable run that has ended" in event for event in await worker.log(key))


async def test_a_host_reviews_its_own_answers_and_pauses_after_a_pass_that_deletes_none():
    class Committer:
        async def read(self, operation, after):
            reads.append(after[2:])
            return [(tables.Repeat("name", str(call), "", [(service.PROCESS, number)]), 0) for call in range(40)]

    reads, number = [], parts[Scopes].open()
    try:
        for host in (0, 1):
            reviewer = answers.Answers("name", host, types.SimpleNamespace(layout=Layout(1, 2)))
            for _ in range(4):
                await reviewer.review_stored(Committer())
    finally:
        parts[Scopes].close(number)
    assert reads == [(0, 0)] * 2 + [(1, 2**31 - 1)] * 2


async def test_the_answers_of_a_host_that_has_been_removed_are_deleted(quick, on_file, file):
    async def job():
        await quick[removed].add(1)
        await asyncdag.receive("go")

    removed = key_on(quick, 1)
    async with asyncdag.compile(job, store=on_file) as graph:
        run = await graph.start("run")
        await until(lambda: sql(file, "SELECT host FROM asyncdag_answers") == [(1,)])
        await quick.resize(1)
        await run.send("go")
        await run.result()
    await until(lambda: sql(file, "SELECT * FROM asyncdag_answers") == [])
