import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import Boom, Flaky

import asyncdag
from asyncdag._engine.recovery import FailureReport, RetryPolicy, RetryVerdict, decide
from asyncdag._parts import parts
from asyncdag._wire.failures import Failure
from asyncdag._wire.values import Picklers, ValuePickler


@pytest.fixture(scope="module", autouse=True)
def _pickler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(parts, Picklers, Picklers(ValuePickler))
        yield


class VeryFlaky(Flaky):
    pass


class Executions(RuleBasedStateMachine):
    """One execution after another, each meeting setbacks until it succeeds or gives up."""

    @initialize(
        retries=st.integers(0, 4),
        retry_on=st.sampled_from([(), (Flaky,), (VeryFlaky, Boom), (Exception,)]),
        own_scope=st.booleans(),
    )
    def compile(self, retries, retry_on, own_scope):
        self.policy, self.own_scope = RetryPolicy(retries, retry_on), own_scope
        self.succeed()

    @rule()
    def succeed(self):
        self.scopes = [0]
        """The scope of each attempt so far."""
        self.spoilt = set()
        self.delivered_by = set()

    @rule()
    def deliver_an_item(self):
        self.delivered_by.add(len(self.scopes))

    @rule(failure=st.sampled_from([Failure.died("A"), Failure.link_lost("A")]))
    def meet_a_fault(self, failure):
        self.set_back(failure, curable=True)

    @rule(kind=st.sampled_from([Flaky, VeryFlaky, Boom, asyncdag.ActorDiedError, asyncdag.BrokenStateError]))
    def raise_in_a_node(self, kind):
        self.set_back(
            Failure.raised(kind(), "a node"), curable=any(base in self.policy.retry_on for base in kind.__mro__)
        )

    @rule()
    def lose_a_remote_object(self):
        self.spoilt.add(self.scopes[-1])
        self.set_back(Failure.raised(asyncdag.RecoveryFailed(), "a node"), curable=self.own_scope)

    def set_back(self, failure, curable):
        spent = len(self.scopes) - 1
        failure_report = FailureReport(failure, delivered=bool(self.delivered_by))
        verdict = decide(self.policy, failure_report, spent, free=False, own_scope=self.own_scope)
        hopeful = curable and not self.delivered_by and len(self.scopes) <= self.policy.retries
        assert (verdict is not RetryVerdict.GIVE_UP) == hopeful
        if verdict is RetryVerdict.GIVE_UP:
            self.succeed()
        else:
            self.scopes.append(self.scopes[-1] + (verdict is RetryVerdict.RECOMPUTE))

    @invariant()
    def attempts_are_bounded(self):
        assert len(self.scopes) <= self.policy.retries + 1

    @invariant()
    def the_caller_gets_the_items_of_the_last_attempt_only(self):
        assert self.delivered_by <= {len(self.scopes)}

    @invariant()
    def a_scope_is_left_exactly_when_it_is_spoilt(self):
        assert set(self.scopes) - {self.scopes[-1]} == self.spoilt

    @invariant()
    def a_shared_scope_is_never_left(self):
        assert self.own_scope or set(self.scopes) == {0}


TestExecutions = Executions.TestCase
TestExecutions.settings = settings(max_examples=100, stateful_step_count=30, derandomize=True, deadline=None)


@pytest.mark.parametrize("failure", [Failure.closed("pipeline"), Failure.unreachable("A", "no route")])
def test_a_closed_graph_or_an_actor_that_cannot_be_reached_is_not_retried(failure):
    assert decide(RetryPolicy(1), FailureReport(failure), 0, free=False, own_scope=True) is RetryVerdict.GIVE_UP
