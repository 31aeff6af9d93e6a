"""One scope's objects, answers and waiting calls, with no loop and no actor."""

import itertools
import random
import threading

import pytest
from state_bench import WAITING, Bench
from support import Boom, Counter

import asyncdag
from asyncdag._state.guards import guard_of, guarded


@pytest.fixture(scope="module", autouse=True)
def _pickler():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()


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

    def locate(self):
        return f"{self}"


def test_a_repeat_gets_the_recorded_answer_even_from_a_later_incarnation():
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
    bench.scope.data.answers.close(-1)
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


def test_the_outermost_attempt_decides_which_of_two_runs_is_the_straggler():
    bench = Bench(Counter)
    later = bench.send("take", 1, key="call", attempt=(1, 0))
    with pytest.raises(asyncdag.LinkLostError, match="taken over"):
        bench.call("take", 1, key="call", attempt=(0, 2))
    latest = bench.send("take", 1, key="call", attempt=(1, 1))
    with pytest.raises(asyncdag.LinkLostError, match="taken over"):
        bench.result(later)
    bench.call("add", 2)
    assert bench.result(latest) == bench.call("read") == 1


def test_a_straggler_can_make_no_new_call_once_a_later_attempt_has_called():
    bench = Bench(Counter)
    bench.call("add", key="first", attempt=1)
    with pytest.raises(asyncdag.LinkLostError, match="taken over"):
        bench.call("add", key="second")
    assert bench.call("read") == 1


@pytest.mark.parametrize("then", ["waits on", "is withdrawn", "loses its actor"])
def test_the_repeat_of_a_call_that_was_waiting_must_have_its_arguments(then):
    bench = Bench(asyncdag.IncrementalIndex)
    first = bench.send("offset", 1, 20, key="call")
    if then == "is withdrawn":
        bench.scope.withdraw(first)
    elif then == "loses its actor":
        bench.restart()
    with pytest.raises(asyncdag.RecoveryFailed, match="other arguments"):
        bench.call("offset", 2, 20, key="call", attempt=1)
    repeat = bench.send("offset", 1, 20, key="call", attempt=1)
    bench.call("offset", 0, 10)
    assert bench.result(repeat) == 10


@pytest.mark.parametrize("padding", [0, 100_000], ids=["log", "snapshot"])
def test_a_nested_ledger_keeps_the_outer_one_in_a_later_incarnation_too(padding):
    bench = Bench(Shelf)
    bench.call("put", bytes(padding), key="call", ledger=1)
    bench.scope.data.answers.pin(1, 2)
    bench.restart()
    answers = bench.scope.data.answers
    assert (answers.close(1), list(answers.entries)) == ([], ["call"])
    assert (answers.close(2), answers.entries, answers.ledgers) == ([2, 1], {}, {})


def test_a_chunk_that_was_waiting_keeps_its_length_in_the_next_incarnation():
    bench = Bench(asyncdag.IncrementalIndex)
    assert bench.call("offset", 1, 20) is WAITING
    bench.restart()
    assert [bench.call("offset", 0, 10), bench.call("offset", 2, 0)] == [0, 30]


def test_an_object_stays_lost_through_snapshots_and_later_incarnations():
    bench = Bench(Shelf)
    bench.call("locate")
    first_incarnation = bench.scope  # The next object has another address while this one lives.
    for _ in range(3):
        bench.restart()
        with pytest.raises(asyncdag.RecoveryFailed, match="locate gave another answer"):
            bench.call("put", bytes(100_000))
    assert not first_incarnation.data.named("it").lost


def test_an_object_that_stops_pickling_serves_on_and_is_lost_at_a_death():
    bench = Bench(Shelf)
    bench.call("grow_a_lock")
    bench.commit()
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
        bench.scope.data.answers.close(-number)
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
        bench.scope.data.answers.close(1)
        written += bench.commit()
    assert written < 10 * 2000 * 1000


def test_the_journal_shrinks_when_a_large_object_is_destroyed():
    bench = Bench(Counter, bytes(1_000_000))
    bench.commit()
    assert bench.journal_bytes() > 1_000_000
    bench.scope.data.destroy(bench.scope.data.named("it"))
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
