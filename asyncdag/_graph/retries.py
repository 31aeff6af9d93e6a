"""Whether an execution is tried again, and in which scope."""

from __future__ import annotations

import enum
from typing import NamedTuple

from .._errors import RecoveryFailed


class Verdict(enum.Enum):
    GIVE_UP = enum.auto()
    REPLAY = enum.auto()
    """Try again in the same scope, sparing the nodes that finished."""
    RECOMPUTE = enum.auto()
    """Try again from the inputs, in a new scope."""


class Setback(NamedTuple):
    """How an attempt failed."""

    error: BaseException
    attempt: int
    fault: bool
    """A death or a lost link, as opposed to an exception that a node raised."""
    own_scope: bool
    delivered: bool
    """Whether the caller has had an item of the stream."""


class Policy(NamedTuple):
    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = ()

    def decide(self, setback: Setback) -> Verdict:
        if setback.attempt >= self.retries or setback.delivered:
            return Verdict.GIVE_UP
        if isinstance(setback.error, RecoveryFailed):
            # A replay in the same scope would only meet the same loss.
            return Verdict.RECOMPUTE if setback.own_scope else Verdict.GIVE_UP
        if setback.fault or isinstance(setback.error, self.retry_on):
            return Verdict.REPLAY
        return Verdict.GIVE_UP
