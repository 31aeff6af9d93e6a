"""What is on its way to a slow or stalled reader is bounded, and the bound causes no deadlock."""

import asyncio

import pytest
from support import Boom, Counter, cancel, collect, start

import asyncdag
from asyncdag._worker import node_runner

from .gauges import MIB, Load, Watched, round_trips, soon, stalled, steady

WINDOW = 128 * MIB
STREAM_WINDOW = 16 * MIB
BOUND = WINDOW + STREAM_WINDOW + 8 * MIB
"""An edge's window, with room for the stream or the values that were begun just before it filled."""

SMALL = 60_000
"""Too small for shared memory, so it takes the socket."""

either_size = pytest.mark.parametrize("size", [SMALL, MIB])


def overflowing(size):
    """Return how many values of this size are well over the bound."""
    return 3 * WINDOW // 2 // size


class Stage(Watched):
    def make(self, size, *after):
        return Load(self.board, size)

    async def pour(self, size, count):
        for _ in range(count):
            yield Load(self.board, size)
        self.board.note("pour", "end")

    def use(self, load, *after):
        return load.use()

    async def use_all(self, loads):
        return sum([load.use() async for load in loads])

    async def use_when_open(self, load):
        await self.board.opened("reader")
        return load.use()

    @asyncdag.batch(max_size=4, max_wait=0)
    async def use_in_fours(self, loads):
        await self.board.opened("reader")
        return [load.use() for load in loads]

    @asyncdag.batch(max_size=overflowing(MIB), max_wait=3600)
    async def use_at_once(self, loads):
        self.board.note("batches", len(loads))
        return [load.use() for load in loads]

    async def meet(self, parties, load):
        counter = await asyncdag.current_state().get("arrivals")
        await counter.add()
        await counter.meet(parties)
        return load and load.use()

    async def make_and_arrive(self, size):
        self.board.note("arrivals", "one")
        await (await asyncdag.current_state().get("arrivals")).add()
        return Load(self.board, size)

    async def await_arrivals(self, parties, unseen, result):
        counter = await asyncdag.current_state().get("arrivals")
        await (self.board.until("arrivals", "one", parties) if unseen else counter.meet(parties))
        return result


class NarrowStage(Stage, max_concurrency=1):
    pass


@pytest.fixture
def source(board):
    return Stage.remote(board, "source")


@pytest.fixture
def reader(board):
    return Stage.remote(board, "reader")


@pytest.fixture
def narrow(board):
    return NarrowStage.remote(board, "narrow")


async def release_when_steady(calls, board, *workers):
    """Start the calls, let the reader go once nothing more is being sent, and return their results."""
    results = asyncio.gather(*calls)
    await steady(board, *workers)
    board.open("reader")
    return await soon(results)


# Bounds


@either_size
async def test_direct_calls_wait_in_the_caller_for_a_slow_actor(narrow, board, size):
    count = overflowing(size)
    calls = [narrow.use_when_open(Load(board, size)) for _ in range(count)]
    assert await release_when_steady(calls, board, narrow) == [size] * count
    assert board.peak * size < BOUND


@either_size
async def test_a_slow_node_holds_back_the_node_before_it(source, narrow, board, size):
    count = overflowing(size)
    async with asyncdag.compile(lambda: narrow.use_when_open.bind(source.make.bind(size))) as graph:
        results = await release_when_steady([graph.execute() for _ in range(count)], board, source, narrow)
    assert results == [size] * count
    assert board.peak * size < BOUND


@either_size
async def test_a_slow_batch_holds_back_the_node_before_it(source, narrow, board, size):
    count = overflowing(size)
    async with asyncdag.compile(lambda: narrow.use_in_fours.bind(source.make.bind(size))) as graph:
        results = await release_when_steady([graph.execute() for _ in range(count)], board, source, narrow)
    assert results == [size] * count
    assert board.peak * size < BOUND


async def test_a_slow_batch_holds_back_direct_calls(narrow, board):
    count = overflowing(MIB)
    calls = [narrow.use_in_fours(Load(board, MIB)) for _ in range(count)]
    assert await release_when_steady(calls, board, narrow) == [MIB] * count
    assert board.peak * MIB < BOUND


async def test_a_sequential_graph_does_not_capture_the_inputs_of_all_that_wait(reader, board):
    size, count = MIB, 2 * overflowing(MIB)
    async with asyncdag.compile(lambda load: reader.use_when_open.bind(load), sequential=True) as graph:
        results = await release_when_steady([graph.execute(Load(board, size)) for _ in range(count)], board, reader)
    assert results == [size] * count
    assert board.peak * size < WINDOW + BOUND  # one window has been sent, and one is ready to be


@pytest.mark.parametrize(("form", "size"), [("graph", SMALL), ("call", SMALL), ("retrying graph", MIB), ("pool", MIB)])
async def test_executions_that_are_given_up_on_do_not_pile_up_for_a_stalled_actor(reader, board, form, size):
    target = asyncdag.pool([reader]) if form == "pool" else reader
    retries = int(form == "retrying graph")
    async with asyncdag.compile(lambda load: target.use.bind(load), max_in_flight=10, retries=retries) as graph:
        execute = reader.use if form == "call" else graph.execute
        await execute(Load(board, size))
        async with stalled(reader, board):
            for _ in range(overflowing(size) // 10):
                executions = [start(execute(Load(board, size))) for _ in range(10)]
                await asyncio.sleep(0)
                for execution in executions:
                    await cancel(execution)
            peak = board.peak
        assert await soon(execute(Load(board, size))) == size
    assert WINDOW / 2 < peak * size < BOUND


@either_size
async def test_the_results_of_cancelled_executions_do_not_pile_up_for_a_stalled_node(source, reader, board, size):
    at_once = overflowing(size) // 20
    async with asyncdag.compile(lambda: reader.use.bind(source.make.bind(size))) as graph:
        async with stalled(reader, board):
            for _ in range(20):
                executions = [start(graph.execute()) for _ in range(at_once)]
                await steady(board, source, group=None)
                for execution in executions:
                    await cancel(execution)
            peak = board.peak
        assert await soon(graph.execute()) == size
    assert WINDOW / 2 < peak * size < BOUND


@either_size
@pytest.mark.parametrize("length", [12 * MIB, 1000 * MIB], ids=["ended", "unfinished"])
async def test_cancelled_streams_do_not_pile_up_for_a_stalled_reader(source, reader, board, length, size):
    async with asyncdag.compile(lambda count: reader.use_all.bind(source.pour.bind(size, count))) as graph:
        async with stalled(reader, board):
            for _ in range(20):
                execution = start(graph.execute(length // size))
                await steady(board, source, group=None)
                await cancel(execution)
            peak = board.peak
        assert await soon(graph.execute(20)) == 20 * size
    assert WINDOW / 2 < peak * size < BOUND


async def test_ended_streams_count_against_the_edge_while_their_reader_waits_for_a_slot(source, narrow, board):
    async with asyncdag.compile(lambda: narrow.use_all.bind(source.pour.bind(MIB, 12))) as graph:
        occupant = start(narrow.hold("slot"))
        await board.until("slot", "start")
        executions = []
        for number in range(20):
            executions.append(start(graph.execute()))
            if number * 12 * MIB < WINDOW:  # one at a time, as all that begin while there is room run on
                await board.until("pour", "end", number + 1)
        await steady(board, source)
        peak = board.peak
        board.open("slot")
        assert await soon(asyncio.gather(occupant, *executions)) == [None] + [12 * MIB] * 20
    assert peak * MIB < BOUND


async def test_a_later_execution_that_is_cancelled_does_not_lift_the_bound(source, narrow, board):
    count = overflowing(MIB)
    async with asyncdag.compile(lambda: narrow.use_when_open.bind(source.make.bind(MIB))) as graph:
        *earlier, last = [start(graph.execute()) for _ in range(count + 1)]
        await steady(board, source)
        await cancel(last)
        assert await release_when_steady(earlier, board, source) == [MIB] * count
    assert board.peak * MIB < BOUND


async def test_executions_that_have_been_overtaken_overdraw_by_one_window_at_most(source, narrow, a, board):
    count = 2 * overflowing(MIB)
    graph = await asyncdag.compile(lambda gate: narrow.use_when_open.bind(source.make.bind(MIB, a.hold.bind(gate))))
    async with graph:
        board.open("last")
        executions = [start(graph.execute(gate)) for gate in ["earlier"] * count + ["last"]]
        await steady(board, source)
        board.open("earlier")
        await board.until("earlier", "end", count)
        assert await release_when_steady(executions, board, source) == [MIB] * (count + 1)
    assert board.peak * MIB < WINDOW + BOUND


class Sink:
    def stall(self, board):
        board.note("stall", "start")
        board.gate("stall").result(timeout=60)

    def use(self, blob):
        return len(blob)


async def test_calls_that_are_given_up_on_do_not_pile_up_for_a_stalled_remote_object(board, held):
    async with asyncdag.open_state() as state:
        sink = await state.create("sink", Sink)
        stall = start(sink.stall(board))
        await board.until("stall", "start")
        for _ in range(3 * overflowing(MIB)):
            call = start(sink.use(bytes(MIB)))
            await asyncio.sleep(0)
            await cancel(call)
        peak, later = held(), asyncio.gather(*[sink.use(bytes(size)) for size in range(3)])
        board.open("stall")
        assert await soon(asyncio.gather(stall, later)) == [None, [0, 1, 2]]
    assert peak * MIB < 2 * BOUND  # a segment may be twice the size of its contents


# No deadlock


@pytest.mark.parametrize("form", ["call", "graph"])
async def test_a_batch_that_is_larger_than_the_window_fills(source, reader, board, form):
    count = overflowing(MIB)
    async with asyncdag.compile(lambda: reader.use_at_once.bind(source.make.bind(MIB))) as graph:
        calls = [reader.use_at_once(Load(board, MIB)) if form == "call" else graph.execute() for _ in range(count)]
        assert await soon(asyncio.gather(*calls)) == [MIB] * count
    assert board.logs["batches"] == [count]


async def test_a_barrier_opens_though_its_parties_hold_more_than_the_window(source, narrow):
    count = overflowing(MIB)
    graph = await asyncdag.compile(lambda: narrow.meet.bind(count, source.make.bind(MIB)))
    async with graph, asyncdag.open_state() as state:
        await state.create("arrivals", Counter)
        assert await soon(asyncio.gather(*[graph.execute() for _ in range(count)])) == [MIB] * count


@pytest.mark.parametrize("sender", ["caller", "node"])
async def test_a_join_behind_a_barrier_takes_up_more_than_the_window(source, reader, narrow, board, sender):
    count = overflowing(MIB)

    def pipeline(given):
        load = given if sender == "caller" else source.make.bind(MIB)
        meet = narrow.meet if sender == "caller" else narrow.meet.options(after=load)
        return reader.use.bind(load, meet.bind(count, None))

    async with asyncdag.compile(pipeline) as graph, asyncdag.open_state() as state:
        await state.create("arrivals", Counter)
        results = await soon(asyncio.gather(*[graph.execute(Load(board, MIB)) for _ in range(count)]))
    assert results == [MIB] * count


@pytest.mark.parametrize("wait", ["barrier", "barrier on another loop", "unseen"])
async def test_a_sequential_node_that_waits_for_later_executions_lets_them_by(source, reader, board, wait, monkeypatch):
    count = overflowing(MIB)
    if wait == "unseen":
        monkeypatch.setattr(node_runner, "_GRACE_SECONDS", 1)
    else:
        monkeypatch.setattr(node_runner, "_GRACE_SECONDS", 3600)

    def pipeline():
        size = reader.use.bind(source.make_and_arrive.bind(MIB))
        group = "compute" if wait == "barrier on another loop" else None
        return reader.await_arrivals.options(concurrency_group=group).bind(count, wait == "unseen", size)

    async with asyncdag.compile(pipeline, sequential=True) as graph, asyncdag.open_state() as state:
        await state.create("arrivals", Counter)
        assert await soon(asyncio.gather(*[graph.execute() for _ in range(count)])) == [MIB] * count


async def test_a_join_completes_though_its_two_inputs_come_in_opposite_orders(source, narrow, reader, a, board):
    count = overflowing(MIB)

    def pipeline(number):
        backwards = narrow.make.bind(MIB, a.hold.bind(("gate", number)))
        return reader.use.bind(source.make.bind(MIB), backwards)

    async with asyncdag.compile(pipeline) as graph:
        results = asyncio.gather(*map(graph.execute, range(count)))
        await board.until(("gate", count - 1), "start")
        for number in reversed(range(count)):
            board.open(("gate", number))
            await board.until(("gate", number), "end")
        assert await soon(results) == [MIB] * count


async def test_a_value_larger_than_the_window_passes_and_so_do_those_after_it(source, reader, board):
    sizes = [MIB, WINDOW + MIB, 1, MIB]
    assert await soon(asyncio.gather(*[reader.use(Load(board, size)) for size in sizes])) == sizes
    async with asyncdag.compile(lambda size: reader.use.bind(source.make.bind(size))) as graph:
        assert await soon(asyncio.gather(*map(graph.execute, sizes))) == sizes


async def test_an_input_larger_than_the_window_keeps_its_place_in_a_sequential_graph(reader, board):
    sizes = [MIB, WINDOW + MIB, 1, MIB]
    async with asyncdag.compile(lambda x: reader.record.bind("order", reader.use.bind(x)), sequential=True) as graph:
        await soon(asyncio.gather(*[graph.execute(Load(board, size)) for size in sizes]))
    assert board.logs["order"] == sizes


async def test_items_larger_than_a_streams_window_pass(source):
    size = STREAM_WINDOW + MIB
    assert [load.use() for load in await soon(collect(source.pour(size, 3)))] == [size] * 3


async def test_values_that_a_failed_execution_never_used_give_their_credit_back(source, reader, a):
    def check(fails):
        if fails:
            raise Boom

    def pipeline(fails):
        load = source.make.bind(8 * MIB)
        return reader.use.bind(load, a.apply.options(after=load).bind(check, fails))

    async with asyncdag.compile(pipeline) as graph:
        for _ in range(overflowing(8 * MIB)):
            with pytest.raises(Boom):
                await soon(graph.execute(True))
        assert await soon(graph.execute(False)) == 8 * MIB


async def test_a_full_edge_holds_up_neither_cancellations_nor_other_methods(reader, board):
    single = reader.hold.options(concurrency_group="compute")
    calls = [start(single("full", Load(board, MIB))) for _ in range(overflowing(MIB))]
    await board.until("full", "start")
    await steady(board, reader)
    other = start(reader.whoami.options(concurrency_group="compute")())
    await round_trips(reader)
    for call in reversed(calls):
        await cancel(call)
    assert await soon(other) == "reader"
    assert board.logs["full"] == ["start", "cancelled"]
