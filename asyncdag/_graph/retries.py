"""Whether an execution is tried again, and in which scope."""

from __future__ import annotations

import enum
from typing import NamedTuple

from .._codec.failures import Failure
from .._errors import RecoveryFailed


class Verdict(enum.Enum):
    GIVE_UP = enum.auto()
    REPLAY = enum.auto()
    """Try again in the same scope, sparing the nodes that finished."""
    RECOMPUTE = enum.auto()
    """Try again from the inputs, in a new scope."""


class Policy(NamedTuple):
    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = ()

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
