"""Whether an execution may wait, and whether it is tried again: when, and in which scope."""

from __future__ import annotations

import enum
from typing import NamedTuple

from .._codec.failures import Failure
from .._errors import RecoveryFailed

_MAX_DOUBLINGS = 20


class Verdict(enum.Enum):
    GIVE_UP = enum.auto()
    REPLAY = enum.auto()
    """Try again in the same scope, sparing the nodes that finished."""
    RECOMPUTE = enum.auto()
    """Try again from the inputs, in a new scope."""


class Policy(NamedTuple):
    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = ()
    backoff: float = 0.0
    max_waiting: int | None = None

    def delay(self, spent: int, chance: float) -> float:
        """Return the wait before the retry that has just been `spent`, given a random number from 0 to 1."""
        return self.backoff * 2.0 ** min(spent - 1, _MAX_DOUBLINGS) * (0.5 + chance)

    def decide(self, failure: Failure, spent: int, *, own_scope: bool, delivered: bool) -> Verdict:
        """`spent` counts the retries so far, and `delivered` says that the caller has had an item of the stream."""
        if spent >= self.retries or delivered:
            return Verdict.GIVE_UP
        error = failure.error()
        if isinstance(error, RecoveryFailed):
            # A replay in the same scope would only meet the same loss.
            return Verdict.RECOMPUTE if own_scope else Verdict.GIVE_UP
        if failure.is_fault or isinstance(error, self.retry_on):
            return Verdict.REPLAY
        return Verdict.GIVE_UP
