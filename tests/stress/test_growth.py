"""Work grows with the sum of things, and not with their product."""

import asyncio
import collections
import itertools
import math
import threading

import pytest
from support import cancel, start

import asyncdag
from asyncdag._pool import outliers
from asyncdag._wire.messages import Connect, Install
from asyncdag._worker.actor_loop import ActorLoop
from asyncdag._worker.partition_runner import PartitionRunner

from .gauges import soon

SIZES = (7, 8, 9)
WAITERS = 200


class Signer(asyncdag.Actor):
    def __init__(self, number):
        self.number = number

    def sign(self, signatures):
        return (*signatures, self.number)


@pytest.fixture
def orders(monkeypatch):
    """The type of each message that installs a partition, or links it to another."""
    seen = []

    def watch(receiver, kind):
        handle = receiver.handlers[kind]
        monkeypatch.setitem(receiver.handlers, kind, lambda *args: (seen.append(kind), handle(*args)))

    watch(ActorLoop, Install)
    watch(PartitionRunner, Connect)
    return seen


@pytest.mark.parametrize("at_once", [False, True], ids=["one by one", "at once"])
async def test_several_pools_install_the_sum_of_their_replicas(orders, at_once, monkeypatch):
    monkeypatch.setattr(outliers, "_SLOW", math.inf)  # A replica that seemed slow would lose its turns.
    first, second, third = (asyncdag.pool(Signer.remote(number) for number in range(size)) for size in SIZES)
    every_choice = set(itertools.product(*map(range, SIZES)))
    async with asyncdag.compile(lambda: third.sign.bind(second.sign.bind(first.sign.bind(())))) as graph:
        executions = [graph.execute() for _ in every_choice]
        choices = await asyncio.gather(*executions) if at_once else [await execution for execution in executions]
    assert [set(numbers) for numbers in zip(*choices, strict=True)] == [set(range(size)) for size in SIZES]
    assert at_once or set(choices) == every_choice
    counts = collections.Counter(orders)
    assert counts[Install] == sum(SIZES)
    assert counts[Connect] <= sum(senders * readers for senders, readers in itertools.pairwise(SIZES))


class Tripwire:
    def __init__(self, board, name):
        self.board = board
        self.name = name

    def __getstate__(self):
        self.board.note(self.name, "pickled")
        return vars(self)


class Exits:
    def __reduce__(self):
        raise SystemExit(1)


class Ledger:
    """A remote object whose pickling gets through all of its rows before it can fail."""

    def __init__(self, board, name):
        self.tripwire = Tripwire(board, name)
        self.rows = [str(number) for number in range(100_000)]
        self.last = None

    def spoil(self, make):
        self.last = make()

    def write(self, row, text):
        self.rows[row] = text


def spoilt_ledger(board, name, make):
    ledger = Ledger(board, name)
    ledger.spoil(make)
    return ledger


def new_lock():
    return threading.Lock()


@pytest.mark.parametrize(("make", "from_the_start"), [(new_lock, True), (new_lock, False), (Exits, False)])
async def test_an_object_that_does_not_pickle_is_tried_about_as_seldom_as_one_that_does(board, make, from_the_start):
    async def tries(name, make):
        async with asyncdag.open_state() as state:
            ledger = await state.create(name, spoilt_ledger, board, name, make if from_the_start else int)
            await ledger.spoil(make)
            for row in range(300):
                await ledger.write(row, "x" * 10_000)
        return board.counts[name, "pickled"]

    assert await tries("spoilt", make) <= 4 * await tries("sound", int)


def has(self, amount):
    self.board.note("guard", "evaluated")
    return self.stock >= amount


class Depot:
    def __init__(self, board):
        self.board = board
        self.stock = 0

    def put(self, amount=1):
        self.stock += amount

    def look(self):
        return self.stock

    @asyncdag.when(has)
    def reach(self, amount):
        return amount

    @asyncdag.when(has, barrier=True)
    def meet(self, amount):
        return amount

    @asyncdag.when(has)
    def take(self, amount):
        self.stock -= amount
        return amount


@pytest.fixture
async def depots(board):
    async with asyncdag.open_state() as state:
        yield [await state.create(name, Depot, board) for name in ("first", "second")]


async def park(calls, board):
    """Start calls, and return them once each has had its guard evaluated."""
    calls = [start(call) for call in calls]
    await board.until("guard", "evaluated", len(calls))
    return calls


def evaluations_each(board):
    return board.counts["guard", "evaluated"] / WAITERS


async def test_waiters_with_different_arguments_do_not_have_each_others_guards_evaluated(depots, board):
    depot, amounts = depots[0], list(range(1, WAITERS + 1))
    waiters = await park(map(depot.reach, amounts), board)
    await depot.put(WAITERS)
    assert await soon(asyncio.gather(*waiters)) == amounts
    assert evaluations_each(board) <= 3


async def test_each_party_of_a_barrier_costs_a_few_evaluations(depots, board):
    async def arrive(depot):
        await depot.put()
        return await depot.meet(WAITERS)

    parties = []
    for _ in range(WAITERS):
        parties.append(start(arrive(depots[0])))
        await depots[1].look()
    assert await soon(asyncio.gather(*parties)) == [WAITERS] * WAITERS
    assert evaluations_each(board) <= 4


async def test_a_queue_of_takers_is_served_in_order_for_a_few_evaluations_each(depots, board):
    depot = depots[0]
    takers = await park([depot.take(1) for _ in range(WAITERS)], board)
    for taker in takers:
        await depot.put()
        assert await soon(taker) == 1
    assert evaluations_each(board) <= 5


async def test_a_call_that_opens_no_guard_costs_one_evaluation_for_all_who_wait_alike(depots, board):
    depot = depots[0]
    waiters = await park([depot.reach(1) for _ in range(WAITERS)], board)
    for _ in range(WAITERS):
        await depot.look()
    await depot.put()
    await soon(asyncio.gather(*waiters))
    assert evaluations_each(board) <= 4


async def test_cancelled_waiters_and_calls_to_other_objects_have_no_guard_evaluated(depots, board):
    depot, other = depots
    for waiter in await park(map(depot.reach, range(1, WAITERS + 1)), board):
        await other.put()
        await cancel(waiter)
    await depot.put(WAITERS)
    assert evaluations_each(board) == 1


async def test_a_reader_that_cannot_start_raises_before_its_stream_fills_the_memory(monkeypatch):
    monkeypatch.setattr("asyncdag._transport.settings.backlog_cap", lambda: 50_000)

    class Numbers(asyncdag.Actor):
        async def count(self, stop):
            for number in range(stop):
                yield number

        async def total(self, numbers, start=0):
            return start + sum([number async for number in numbers])

    def twice(stop):
        stream = actor.count.bind(stop)
        return actor.total.bind(stream, actor.total.bind(stream))

    async with Numbers.remote() as actor, asyncdag.compile(twice) as graph:
        assert await graph.execute(100) == 9900
        with pytest.raises(asyncdag.Error, match="cannot start until a stream has ended"):
            await graph.execute(5000)
