"""One scope's objects, answers and waiting calls, with no loop and no actor."""

import itertools
import random
import threading

import numpy as np
import pytest
from support import Boom, Counter

import asyncdag
from asyncdag._codec.failures import Failure
from asyncdag._codec.payloads import size_of
from asyncdag._codec.values import decode, encode
from asyncdag._state.equality import same
from asyncdag._state.guards import guard_of, guarded
from asyncdag._state.journal import Journal
from asyncdag._state.serving import Request, Scope
from asyncdag._state.stores import Store

WAITING = object()


@pytest.fixture(scope="module", autouse=True)
def _pickler():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()


class Bench:
    """Plays the state actor and its journal, for a scope with one object."""

    def __init__(self, cls, *args):
        self.journal = Journal()
        self.answers = {}
        self.scope = Scope(Store(), self)
        self.number = self.scope.store.create("it", cls, args, {}, False).number
        self._ids = itertools.count()

    def send(self, method, *args, key=None, ledger=0, attempt=0):
        call = self.number, "it", method, attempt, encode((args, {}), True)
        request = Request(None, 0, next(self._ids), 1, ledger, key, call)
        self.scope.serve(request)
        return request

    def call(self, method, *args, **options):
        return self.result(self.send(method, *args, **options))

    def result(self, request):
        answer = self.answers.get(request)
        if answer is not None and not answer.succeeded:
            raise Failure.unpack(answer.payload).error()
        return WAITING if answer is None else decode(answer.payload)

    def answer(self, request, answer):
        self.answers[request] = answer

    def tell_waiting(self, request):
        pass

    def commit(self):
        """Give the size of what was written."""
        batch = encode({1: self.scope.store.take_records()}, True)
        self.journal.append(self.journal.last + 1, decode(batch))
        return size_of(batch)

    def restart(self):
        self.commit()
        self.scope = Scope(Store.rebuild(self.journal.scopes[1]), self)

    def journal_bytes(self):
        return size_of(encode(self.journal.scopes, True))


class Shelf:
    def __init__(self):
        self.items = []

    def put(self, item):
        self.items.append(item)
        return len(self.items)

    def put_and_fail(self, item):
        self.items.append(item)
        raise Boom(len(self.items))

    def grow_a_lock(self):
        self.items.append(threading.Lock())

    def roll(self):
        return random.SystemRandom().random()


def test_a_repeat_gets_the_recorded_answer_even_from_a_later_life():
    bench = Bench(Counter)
    assert [bench.call("add", 5, key="first"), bench.call("add", 5, key="second")] == [5, 10]
    assert bench.call("add", 5, key="first") == 5
    bench.restart()
    assert [bench.call("add", 5, key="first"), bench.call("read")] == [5, 10]


def test_a_repeat_with_other_arguments_is_refused_and_has_no_effect():
    bench = Bench(Counter)
    bench.call("add", 5, key="call")
    with pytest.raises(asyncdag.RecoveryFailed, match="other arguments"):
        bench.call("add", 6, key="call")
    assert [bench.call("add", 5, key="call"), bench.call("read")] == [5, 5]


def test_a_call_that_raised_is_replayed_for_its_effect_and_repeated_as_its_exception():
    bench = Bench(Shelf)
    for _ in range(2):
        with pytest.raises(Boom, match="1"):
            bench.call("put_and_fail", "x", key="call")
        bench.restart()
    assert bench.call("put", "y") == 2


def test_closing_a_ledger_forgets_its_answers_alone():
    bench = Bench(Counter)
    bench.call("add", key="over", ledger=-1)
    bench.call("add", key="running", ledger=-2)
    bench.scope.close_ledger(-1, [])
    bench.restart()
    assert [bench.call("add", key="running", ledger=-2), bench.call("add", key="over")] == [2, 3]


def test_a_later_attempt_takes_over_a_waiting_call():
    bench = Bench(Counter)
    bench.send("take", 1, key="call")
    later = bench.send("take", 1, key="call", attempt=1)
    bench.call("add", 2)
    assert bench.result(later) == bench.call("read") == 1


def test_a_straggler_cannot_take_a_waiting_call_from_a_later_attempt():
    bench = Bench(Counter)
    later = bench.send("take", 1, key="call", attempt=1)
    bench.scope.withdraw(bench.send("take", 1, key="call"))
    bench.call("add", 2)
    assert bench.result(later) == bench.call("read") == 1


def test_a_chunk_that_was_waiting_keeps_its_length_in_the_next_life():
    bench = Bench(asyncdag.IncrementalIndex)
    assert bench.call("offset", 1, 20) is WAITING
    bench.restart()
    assert [bench.call("offset", 0, 10), bench.call("offset", 2, 0)] == [0, 30]


def test_an_object_stays_lost_through_snapshots_and_later_lives():
    bench = Bench(Shelf)
    bench.call("roll")
    for _ in range(3):
        bench.restart()
        with pytest.raises(asyncdag.RecoveryFailed, match="roll gave another answer"):
            bench.call("put", bytes(100_000))


def test_an_object_that_stops_pickling_serves_on_and_is_lost_only_after_a_snapshot():
    bench = Bench(Shelf)
    bench.call("grow_a_lock")
    bench.restart()
    assert bench.call("put", bytes(100_000)) == 2
    bench.commit()
    assert bench.call("put", None) == 3
    bench.restart()
    with pytest.raises(asyncdag.RecoveryFailed, match="does not pickle"):
        bench.call("put", None)


def test_the_journal_does_not_grow_with_the_number_of_calls():
    bench, sizes = Bench(Counter), []
    for number in range(1, 10_001):
        bench.call("add", key=number, ledger=-number)
        bench.scope.close_ledger(-number, [])
        if number % 50 == 0:
            bench.commit()
            sizes.append(bench.journal_bytes())
    assert max(sizes) < 64 * 1024
    bench.restart()
    assert bench.call("read") == 10_000


def test_snapshots_of_a_growing_object_cost_a_constant_factor():
    bench, written = Bench(Shelf), 0
    for number in range(1, 2001):
        bench.call("put", number.to_bytes(1000), key=number)
        bench.scope.store.forget(number)
        written += bench.commit()
    assert written < 10 * 2000 * 1000


def test_the_journal_shrinks_when_a_large_object_is_destroyed():
    bench = Bench(Counter, bytes(1_000_000))
    bench.commit()
    assert bench.journal_bytes() > 1_000_000
    bench.scope.store.destroy(bench.scope.store.named("it"))
    bench.commit()
    assert bench.journal_bytes() < 1000


@pytest.mark.parametrize("order", ["forward", "reverse", "shuffled"])
@pytest.mark.parametrize("chunks", [200, 2000])
def test_the_incremental_index_tests_its_guard_at_most_three_times_a_chunk(order, chunks):
    guard, evaluations = guard_of(asyncdag.IncrementalIndex.offset), itertools.count()

    def holds(*args):
        next(evaluations)
        return guard.holds(*args)

    class Counted(asyncdag.IncrementalIndex):
        @guarded(guard._replace(holds=holds))
        def offset(self, position, length):
            return super().offset(position, length)

    positions = {
        "forward": range(chunks),
        "reverse": reversed(range(chunks)),
        "shuffled": random.Random(0).sample(range(chunks), chunks),
    }[order]
    bench = Bench(Counted)
    requests = {position: bench.send("offset", position, 2) for position in positions}
    assert all(bench.result(request) == 2 * position for position, request in requests.items())
    assert chunks <= next(evaluations) <= 3 * chunks


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({8, 0}, {0, 8}, True),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        ([float("nan"), {8, 0}], [float("nan"), {0, 8}], True),
        ([np.arange(3), {8, 0}], [np.arange(3), {0, 8}], True),
        (Counter({8, 0}), Counter({0, 8}), True),
        (np.arange(3), np.arange(1, 4), False),
        (Counter(1), Counter(2), False),
        ([1], [True], False),
        ([1], [1, 1], False),
    ],
)
def test_arguments_are_the_same_by_value_whatever_their_pickles(first, second, expected):
    assert same(encode(first, True), encode(second, True)) is expected
