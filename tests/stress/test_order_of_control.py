"""Cancelling and stopping keep their order with the calls that come before and after them."""

import asyncio
import collections
import contextlib
import time

import pytest
from support import Flaky, cancel, collect, start

import asyncdag

from .gauges import MIB, Watched, round_trips, soon, stalled


class Grinder(Watched):
    """Its methods never await, so its loop iterates only between calls."""

    def grind(self, number):
        self.board.note("ground", number)
        self.board.gate("grind").result(timeout=60)

    @asyncdag.batch(max_size=1, max_wait=0)
    def grind_in_batches(self, numbers):
        return [self.grind(number) for number in numbers]

    def weigh(self, blob):
        self.board.note("weigh", "run")
        return len(blob)


@pytest.fixture
def grinder(board):
    return Grinder.remote(board)


@pytest.mark.parametrize("group", [None, "compute"])
@pytest.mark.parametrize("form", ["call", "batch", "graph", "later node"])
async def test_cancelled_calls_to_a_blocking_method_do_not_start(grinder, a, board, form, group):
    method = (grinder.grind_in_batches if form == "batch" else grinder.grind).options(concurrency_group=group)
    async with asyncdag.compile(lambda n: method.bind(a.echo.bind(n) if form == "later node" else n)) as graph:
        grind = method if form in ("call", "batch") else graph.execute
        # The loop is to find them all waiting, and so run them one after another without turning.
        blocking = start(grinder.block.options(concurrency_group=group)("stall"))
        await board.until("stall", "start")
        calls = [start(grind(number)) for number in range(100)]
        await round_trips(a, grinder)
        board.open("stall")
        await board.until("ground", 0)
        for call in calls[:-1]:
            await cancel(call)
        await round_trips(grinder)
        board.open("grind")
        await soon(asyncio.gather(blocking, calls[-1]))
    assert board.logs["ground"] == [0, 99]


async def test_closing_a_graph_keeps_its_waiting_calls_to_a_blocking_method_from_starting(grinder, board):
    async with asyncdag.compile(lambda number: grinder.grind.bind(number)) as graph:
        executions = asyncio.gather(*map(graph.execute, range(100)), return_exceptions=True)
        await board.until("ground", 0)
    assert {type(error) for error in await executions} == {asyncdag.GraphClosedError}
    await round_trips(grinder)
    board.open("grind")
    await soon(grinder.grind("last"))
    assert board.logs["ground"] == [0, "last"]


# Stopping


@pytest.mark.parametrize("size", [50_000, MIB])
@pytest.mark.parametrize("linked", [True, False], ids=["linked", "first calls"])
@pytest.mark.parametrize("group", [None, "compute"])
async def test_stop_lets_the_calls_that_were_made_before_it_finish(grinder, size, linked, group):
    weigh = grinder.weigh.options(concurrency_group=group)
    if linked:
        await weigh(b"")
    blob = bytes(size)
    *weights, _ = await soon(asyncio.gather(*[weigh(blob) for _ in range(200)], asyncdag.stop(grinder)))
    assert weights == [size] * 200


async def test_stop_waits_for_calls_whose_tasks_have_been_made_but_have_not_run(grinder):
    await grinder.weigh(b"")
    calls = [start(grinder.weigh(bytes(50_000))) for _ in range(200)]
    await asyncdag.stop(grinder)
    assert await soon(asyncio.gather(*calls)) == [50_000] * 200


@pytest.mark.parametrize("sequential", [False, True])
async def test_stop_lets_the_executions_that_were_sent_to_its_actor_finish(grinder, sequential):
    def pipeline(blob):
        return grinder.add.bind(grinder.weigh.bind(blob))

    async with asyncdag.compile(pipeline, sequential=sequential) as graph:
        executions = [graph.execute(bytes(50_000)) for _ in range(200)]
        *weights, _ = await soon(asyncio.gather(*executions, asyncdag.stop(grinder)))
    assert weights == [50_001] * 200


async def test_stop_ends_though_a_sequential_graph_always_has_a_backlog(a, board):
    async def client():
        with pytest.raises(asyncdag.ActorDiedError):
            while True:
                await graph.execute()
                board.note("client", "served")

    async with asyncdag.compile(lambda: a.apply.bind(time.sleep, 0.001), sequential=True) as graph:
        clients = asyncio.gather(*[client() for _ in range(8)])
        await board.until("client", "served", 20)
        await soon(asyncio.gather(asyncdag.stop(a), clients))


@pytest.mark.parametrize("sequential", [False, True])
async def test_stop_does_not_wait_for_executions_that_another_actor_holds_up(a, b, board, sequential):
    graph = await asyncdag.compile(lambda blob: (a.echo.bind(), b.apply.bind(len, blob)), sequential=sequential)
    async with graph, stalled(b, board):
        executions = asyncio.gather(*[graph.execute(bytes(16 * MIB)) for _ in range(12)], return_exceptions=True)
        await round_trips(a)
        await soon(asyncdag.stop(a))
    assert isinstance((await executions)[-1], asyncdag.Error)


class Quitter(Grinder, max_concurrency=1):
    async def quit_behind(self, count, size):
        itself = asyncdag.current().actor
        self.calls = [start(itself.weigh(bytes(size))) for _ in range(count)]
        await asyncdag.stop(itself)
        return "stopping"


async def test_a_call_that_stops_its_own_actor_does_not_wait_for_the_calls_behind_it(board):
    quitter = Quitter.remote(board)  # Dropping the handle would stop it too, without regard for its calls to itself.
    assert await soon(quitter.quit_behind(6, 32 * MIB)) == "stopping"
    await board.until("weigh", "run", 6)


async def test_leaving_a_pools_block_lets_its_calls_finish(board):
    async with asyncdag.pool(Grinder.remote(board) for _ in range(3)) as grinders:
        calls = [start(grinders.weigh(bytes(50_000))) for _ in range(200)]
        await asyncio.sleep(0)
    assert await soon(asyncio.gather(*calls)) == [50_000] * 200


async def test_stop_from_another_loop_lets_this_loops_calls_finish(grinder, board):
    await grinder.weigh(b"")
    blocking = start(grinder.block("stall"))
    await board.until("stall", "start")
    calls = [start(grinder.weigh(bytes(50_000))) for _ in range(200)]
    await round_trips(grinder)
    stopping = start(asyncio.to_thread(asyncio.run, asyncdag.stop(grinder)))
    with pytest.raises(asyncdag.ActorDiedError):
        while True:  # the idle loop is the first to refuse calls
            await soon(round_trips(grinder))
    board.open("stall")
    assert await soon(asyncio.gather(blocking, *calls, stopping)) == ["unblocked", *[50_000] * 200, None]


@pytest.mark.parametrize("blocks_the_loop", [False, True])
async def test_shutdown_lets_the_calls_that_were_made_before_it_run(grinder, board, blocks_the_loop):
    await grinder.weigh(b"")
    calls = [start(grinder.weigh(bytes(50_000))) for _ in range(200)]
    await asyncio.sleep(0)
    if blocks_the_loop:
        asyncdag.shutdown()
    else:
        await asyncio.to_thread(asyncdag.shutdown)
    outcomes = await soon(asyncio.gather(*calls, return_exceptions=True))
    assert board.counts["weigh", "run"] == 201
    if not blocks_the_loop:
        assert outcomes == [50_000] * 200


# Work that a stopping replica does not take


class Replica(Watched):
    async def serve(self, number):
        self.board.note("served", number)
        return self.name

    async def serve_as_a_stream(self, number):
        yield await self.serve(number)

    async def serve_at_the_second_try(self, number):
        await self.serve(number)
        if self.board.counts["served", number] == 1:
            raise Flaky
        return self.name


@contextlib.asynccontextmanager
async def two_replicas(board):
    """Give a pool, and a function that calls it until one replica, which is stopping, has long stopped answering."""
    leaving, staying = Replica.remote(board, "leaving"), Replica.remote(board, "staying")
    await staying.echo()
    lingering = start(leaving.hold("linger"))
    await board.until("linger", "start")

    async def call_across_the_stop(call):
        names = [await call(number) for number in range(4)]
        assert "leaving" in names
        stopping = start(asyncdag.stop(leaving))
        while "leaving" in names[-20:]:
            names.append(await call(len(names)))
        board.open("linger")
        await asyncio.gather(lingering, stopping)
        return len(names)

    yield asyncdag.pool([leaving, staying]), lambda call: soon(call_across_the_stop(call))


async def test_a_call_that_a_stopping_replica_did_not_take_goes_to_another(board):
    async with two_replicas(board) as (replicas, across_the_stop):
        count = await across_the_stop(replicas.serve)
    assert board.logs["served"] == list(range(count))


async def test_a_stream_that_a_stopping_replica_did_not_take_goes_to_another(board):
    async def read(number):
        (name,) = await collect(replicas.serve_as_a_stream(number))
        return name

    async with two_replicas(board) as (replicas, across_the_stop):
        count = await across_the_stop(read)
    assert board.logs["served"] == list(range(count))


@pytest.mark.parametrize("followed", [False, True], ids=["only node", "first node"])
async def test_an_execution_that_a_stopping_replica_did_not_take_needs_no_retry(a, board, followed):
    def pipeline(number):
        name = replicas.serve.bind(number)
        return a.echo.bind(name) if followed else name

    async with two_replicas(board) as (replicas, across_the_stop), asyncdag.compile(pipeline) as graph:
        count = await across_the_stop(graph.execute)
    assert board.logs["served"] == list(range(count))


async def test_an_execution_that_a_stopping_replica_did_not_take_keeps_its_retry(a, board):
    def pipeline(number):
        return replicas.serve_at_the_second_try.bind(a.record.bind("before", number))

    async with (
        two_replicas(board) as (replicas, across_the_stop),
        asyncdag.compile(pipeline, retries=1, retry_on=Flaky) as graph,
    ):
        count = await across_the_stop(graph.execute)
    assert collections.Counter(board.logs["served"]) == dict.fromkeys(range(count), 2)
    assert board.logs["before"] == list(range(count))
