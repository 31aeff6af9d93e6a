"""Nothing is kept that nobody can use any more, and nothing is kept twice."""

import asyncio
import gc
import weakref

import numpy as np
import psutil
import pytest
import uvloop
from support import Counter, start

import asyncdag

from .gauges import MIB, round_trips, soon

CONSTANTS = {
    "array": lambda: np.ones(MIB, np.uint8),
    "bytes": lambda: bytes(MIB),
    "list": lambda: [bytes([number]) * (MIB // 256) for number in range(256)],
}


def add_length(total, table):
    return total + len(table)


@pytest.mark.parametrize("kind", CONSTANTS)
@pytest.mark.parametrize("nested", [False, True], ids=["bare", "beside a placeholder"])
async def test_a_constant_of_many_nodes_is_held_once_by_each_actor(a, b, held, kind, nested):
    table = CONSTANTS[kind]()

    def chain(total):
        for worker in [a, b] * 50:
            if nested:
                total = worker.apply.bind(lambda both: add_length(**both), {"total": total, "table": table})
            else:
                total = worker.apply.bind(add_length, total, table)
        return total

    before = held()
    async with asyncdag.compile(chain) as graph:
        assert await graph.execute(0) == 100 * len(table)
        assert held() - before < 25


async def test_a_constant_that_changes_between_two_nodes_is_captured_for_each(a):
    table = np.zeros(MIB, np.uint8)

    def pipeline():
        first = a.apply.bind(np.max, table)
        table[-1] = 1
        return first, a.apply.bind(np.max, table)

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == (0, 1)


def siblings():
    return {"large": np.ones(7 * MIB, np.uint8), "small": np.ones(MIB // 16, np.uint8)}


async def give_siblings(self):
    yield siblings()


def keep_the_small_one(self, both):
    self.kept[len(self.kept)] = both["small"]
    return both["small"][:1].copy()


async def small_from_a_result(worker):
    return (await worker.apply(siblings))["small"]


async def small_from_an_item(worker):
    (small,) = [both["small"] async for both in worker.generate(give_siblings)]
    return small


async def small_from_an_argument(worker):
    return await worker.run(keep_the_small_one, siblings())


@pytest.mark.parametrize("keep", [small_from_a_result, small_from_an_item, small_from_an_argument])
@pytest.mark.parametrize("carrier", ["shared memory", "socket"])
async def test_a_small_array_that_is_kept_does_not_pin_its_large_sibling(a, held, monkeypatch, keep, carrier):
    if carrier == "socket":
        monkeypatch.setenv("ASYNCDAG_SHM_BYTES", "0")
    before = held()
    kept = [await keep(a) for _ in range(20)]
    assert held() - before < 40
    assert all(small.all() for small in kept)


class Scales:
    """A remote object that keeps nothing."""

    def weigh(self, blob):
        return len(blob)

    def make(self, size):
        return bytes(size)


def run_and_close(coroutine):
    """Unlike `asyncio.run`, this gives the loop no iteration after the coroutine's last."""
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run, run_and_close], ids=["asyncio", "uvloop", "closed at once"])
async def test_the_journal_forgets_the_calls_of_loops_that_have_ended(held, run):
    def visit():
        for _ in range(20):
            assert run(scales.weigh(bytes(MIB))) == MIB
            assert len(run(scales.make(MIB))) == MIB

    async with asyncdag.open_state() as state:
        scales = await state.create("scales", Scales)
        before = held()
        await asyncio.to_thread(visit)
        await scales.weigh(bytes(MIB))

        async def shrunk():
            while (grown := held() - before) >= 20:
                await scales.weigh(b"")
            return grown

        assert await soon(shrunk()) < 20


def descriptors():
    gc.collect()
    return psutil.Process().num_fds()


async def until_freed(loops, before, worker):
    """Return how many of the loops live on, and how many descriptors have been added, once both are few."""

    def left():
        return max(0, descriptors() - before), sum(loop() is not None for loop in loops)

    try:
        async with asyncio.timeout(10):
            while left() != (0, 0):  # nothing announces that a link's other end has closed
                await round_trips(worker)
    except TimeoutError:
        pass
    return left()


@pytest.fixture(params=["call", "large call", "graph", "sequential graph", "remote object"])
async def request_(request, a, b):
    """A coroutine function that uses the library in one way, from whichever loop runs it."""
    sequential = request.param == "sequential graph"
    graph = await asyncdag.compile(lambda: b.echo.bind(a.echo.bind(1)), sequential=sequential)
    async with graph, asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        uses = {"call": a.echo, "large call": lambda: a.echo(bytes(MIB)), "remote object": counter.read}
        use = uses.get(request.param, graph.execute)
        await use()
        await round_trips(a)
        yield use


# uvloop never frees a loop that is not closed, with or without asyncdag, so only a closed one can be asked to.
@pytest.mark.parametrize(
    ("new_loop", "closed"),
    [(asyncio.SelectorEventLoop, False), (asyncio.SelectorEventLoop, True), (uvloop.new_event_loop, True)],
    ids=["dropped", "closed", "closed uvloop"],
)
@pytest.mark.filterwarnings("ignore:unclosed event loop:ResourceWarning", "ignore:unclosed <socket:ResourceWarning")
async def test_a_loop_that_is_let_go_is_freed_with_its_links(a, request_, new_loop, closed):
    def visit():
        loop = new_loop()
        loop.run_until_complete(request_())
        if closed:
            loop.close()
        return weakref.ref(loop)

    before = descriptors()
    loops = [await asyncio.to_thread(visit) for _ in range(10)]
    assert await until_freed(loops, before, a) == (0, 0)


@pytest.mark.filterwarnings("ignore:unclosed event loop:ResourceWarning", "ignore:unclosed <socket:ResourceWarning")
async def test_dropping_a_loop_cancels_the_call_that_it_left_running(a, board):
    def visit():
        loop = asyncio.SelectorEventLoop()
        loop.set_exception_handler(lambda loop, context: None)  # asyncio would report the task that was pending

        async def begin():
            call = start(a.hold("left"))
            await a.until("left", "start")  # a wait on the board itself would keep this loop alive
            return call

        loop.run_until_complete(begin())

    async def collected():
        while "cancelled" not in board.logs["left"]:
            gc.collect()
            await round_trips(a)

    await asyncio.to_thread(visit)
    await soon(collected())
    assert board.logs["left"] == ["start", "cancelled"]
