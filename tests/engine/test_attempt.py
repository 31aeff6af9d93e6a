"""When an attempt is concluded and when it has drained, and whether a lost link matters to it."""

import concurrent.futures
import itertools

import pytest

from asyncdag._engine.deployments.attempt import Attempt, AttemptTable
from asyncdag._engine.deployments.diagnosis import still_needs
from asyncdag._plan.plan import CALLER, Carries, Edge
from asyncdag._wire.failures import Failure
from asyncdag._wire.messages import SKIP

FAILURE, LATER_FAILURE = Failure.link_lost("A"), Failure.died("B")


class Events(list):
    def cancelled(self, attempt):
        self.append("cancelled")

    def drained(self, attempt):
        self.append("drained")


def new_attempt(id=1, outputs=2):
    return Attempt(id, id, None, outputs, concurrent.futures.Future())


@pytest.fixture
def events():
    return Events()


@pytest.fixture
def table(events):
    return AttemptTable(events, cancels=True)


@pytest.fixture
def attempt(table):
    attempt = new_attempt()
    table.add(attempt)
    return attempt


def test_an_attempt_succeeds_once_every_edge_has_brought_its_value(table, attempt, events):
    table.record(attempt, 1, "second")
    assert attempt.may_have_run and not attempt.waiter.done()
    table.record(attempt, 0, None)
    assert attempt.waiter.done() and attempt.failure is None and attempt.values == [None, "second"]
    assert not table.by_id and not events


def test_one_with_no_edges_is_over_at_once(table):
    table.add(attempt := new_attempt(outputs=0))
    assert attempt.waiter.done() and not table.by_id


@pytest.mark.parametrize("order", list(itertools.permutations(["value", "skip", "failure"])), ids="-".join)
def test_a_failure_is_told_at_once_and_a_skip_that_overtakes_it_is_no_success(order, table, attempt, events):
    steps = {
        "value": lambda: table.record(attempt, 0, 7),
        "skip": lambda: table.record(attempt, 1, SKIP),
        "failure": lambda: table.abandon(attempt, FAILURE),
    }
    for count, step in enumerate(order, 1):
        steps[step]()
        assert attempt.waiter.done() == ("failure" in order[:count])
        assert attempt.in_flight == (attempt.id in table.by_id) == (count < 3)
    assert attempt.failure is FAILURE
    assert events == ([] if order[-1] == "failure" else ["cancelled", "drained"])


def test_abandoning_again_cancels_once_and_keeps_the_first_failure(table, attempt, events):
    table.abandon(attempt, FAILURE)
    table.abandon(attempt, LATER_FAILURE)
    assert attempt.failure is FAILURE and events == ["cancelled"]


def test_one_that_was_never_sent_is_not_taken_and_needs_no_cancelling(table, events):
    table.abandon(attempt := new_attempt(), FAILURE)
    assert attempt.waiter.done() and not attempt.may_have_run and not events


def test_in_a_table_that_does_not_cancel_an_abandoned_attempt_runs_on(events):
    table, attempt = AttemptTable(events, cancels=False), new_attempt(outputs=1)
    attempt.when_drained(lambda: events.append("over"))
    table.add(attempt)
    table.abandon(attempt)
    assert attempt.waiter.done() and table.all_concluded() and not events
    table.record(attempt, 0, 7)
    assert events == ["over"]


def test_ending_all_fails_the_unconcluded_and_sends_nothing(table, attempt, events):
    table.add(other := new_attempt(2))
    other.when_drained(lambda: events.append("over"))
    table.abandon(attempt, FAILURE)
    assert not table.all_concluded()
    table.end_all(LATER_FAILURE)
    assert (attempt.failure, other.failure) == (FAILURE, LATER_FAILURE)
    assert not table.by_id and events == ["cancelled", "over"]


TO_CALLER = Edge(10, 0, CALLER, 0, CALLER, Carries.VALUE, ())
TO_PEER = Edge(11, 0, 1, 0, 1, Carries.VALUE, ())
FROM_PEER = Edge(12, 1, CALLER, 1, CALLER, Carries.VALUE, ())


@pytest.mark.parametrize(
    ("brought", "receipts", "needs"),
    [
        pytest.param({}, set(), True, id="nothing has left the partition"),
        pytest.param({0: 7}, set(), True, id="the peer lacks its value"),
        pytest.param({}, {(1, TO_PEER.id)}, True, id="the caller lacks its value"),
        pytest.param({0: 7}, {(2, TO_PEER.id)}, True, id="the receipt is another attempt's"),
        pytest.param({0: 7}, {(1, TO_PEER.id)}, False, id="both have theirs"),
        pytest.param({0: None}, {(1, TO_PEER.id)}, False, id="None is a value"),
        pytest.param({0: SKIP}, {(1, TO_PEER.id)}, True, id="the cause of a skip may be lost"),
    ],
)
def test_an_attempt_needs_a_partition_until_all_that_leaves_it_has_arrived(brought, receipts, needs, table, attempt):
    for position, payload in brought.items():
        table.record(attempt, position, payload)
    assert still_needs(attempt, [TO_CALLER, TO_PEER], [TO_CALLER, FROM_PEER], receipts) is needs
