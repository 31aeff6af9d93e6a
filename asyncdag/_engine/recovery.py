"""The rules for what follows a failed attempt. Every driver uses `decide`, a pure function of plain data."""

from __future__ import annotations

import enum
from collections.abc import Set
from typing import NamedTuple

from .._errors import RecoveryFailed
from .._wire.failures import Failure

_MAX_DOUBLINGS = 20


class RetryPolicy(NamedTuple):
    """The options of `compile` that govern retries."""

    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = ()
    backoff: float = 0.0

    def delay(self, spent: int, chance: float) -> float:
        """Return the seconds to wait before retry number `spent`, counting from 1: exponential backoff with jitter.

        `chance` is a random number from 0 to 1.
        """
        return self.backoff * 2.0 ** min(spent - 1, _MAX_DOUBLINGS) * (0.5 + chance)


class FailureReport(NamedTuple):
    """A failure, with the facts that decide a retry. It describes a failed attempt, or the loss of a held value."""

    failure: Failure
    needs_retry: bool = True
    """Whether another attempt is a retry rather than a free resend: a node may have run, or the execution must go on
    without state that it left on an actor."""
    hopeless: bool = False
    """Whether another attempt would meet the same fault, as when an actor that the plan needs is dead for good."""
    delivered: bool = False
    """Whether the caller has had an item of a stream that a retry would have to start again."""
    incarnations: Set[str] = frozenset()
    """The ended incarnations that the attempt had used. They identify a death, so that it costs only one retry."""
    round: int = 0
    """The value of `RetryBudget.round` when the attempt was sent."""
    crash: Crash | None = None
    """Set if an actor died, and one of this process's executions may be the cause."""


class Crash(NamedTuple):
    """The end of an actor's process while executions were in flight there, as one execution sees it."""

    actor: str
    """The name of the actor's class."""
    others_in_flight: bool
    """Whether any other execution was in flight on the actor, and so may be the cause."""
    age: float | None
    """For how many seconds this execution's attempt had been in flight, or `None` if it was not in flight on the
    actor."""
    is_final: bool
    """Whether the actor stays dead."""


class RetryVerdict(enum.Enum):
    """What a driver does after a failure."""

    GIVE_UP = enum.auto()
    """Raise the failure to the caller."""
    RESEND = enum.auto()
    """Nothing has run that cannot be repeated, so make a new attempt, with no backoff. This is not a retry."""
    REPLAY = enum.auto()
    """Retry in the same scope. Nodes that had finished send their cached outputs without running again."""
    RECOMPUTE = enum.auto()
    """Retry from the inputs in a new scope, running every node again."""


def decide(
    policy: RetryPolicy, failure_report: FailureReport, spent: int, *, free: bool, own_scope: bool
) -> RetryVerdict:
    """Return what is to follow a failure.

    Args:
        policy: The graph's retry options.
        failure_report: The failure. A *fault* is a death or a lost link, as opposed to an exception from a node.
        spent: How many retries the execution has spent.
        free: Whether this retry would not be counted, and so is allowed even if none is left.
        own_scope: Whether the execution can start again in a new scope, as it shares its scope with no other.
    """
    failure = failure_report.failure
    if failure_report.delivered or failure.final or (failure.is_fault and failure_report.hopeless):
        return RetryVerdict.GIVE_UP
    if not failure_report.needs_retry:
        return RetryVerdict.RESEND if failure.is_fault else RetryVerdict.GIVE_UP
    if not policy.retries or (spent >= policy.retries and not free):
        return RetryVerdict.GIVE_UP
    if failure.is_fault:
        return RetryVerdict.REPLAY
    error = failure.error()
    if isinstance(error, RecoveryFailed):  # A replay in the same scope would find the same state lost.
        return RetryVerdict.RECOMPUTE if own_scope else RetryVerdict.GIVE_UP
    return RetryVerdict.REPLAY if isinstance(error, policy.retry_on) else RetryVerdict.GIVE_UP
