"""`Attempts`, with which a host refuses a call that a retry of the same call has overtaken. This module does no I/O.

A retry that changes nothing stores no answer. If the earlier attempt's call came later and took effect, the caller
would have been told of an outcome other than the true one. Inside a durable run the store prevents that. Elsewhere the
host remembers its latest repeats, in memory only, since a call that changes nothing must write nothing.
"""

from __future__ import annotations

from collections import OrderedDict

from .._wire.contexts import Ancestry

_MAX_CALLS = 10_000


class Attempts:
    def __init__(self) -> None:
        self._latest: OrderedDict[str, list[int]] = OrderedDict()
        """By the id of a call that has been repeated: the attempt numbers of its retriers, outermost first."""

    def is_overtaken(self, ancestry: Ancestry) -> bool:
        """Record a call's attempt, and return whether a later attempt has come before it."""
        # A run that is resumed counts its attempts from 0 again, under another lease.
        call, attempt = ancestry.identity + ancestry.run, [retrier.attempt for retrier in ancestry.retriers]
        if attempt < self._latest.get(call, attempt):
            return True
        if any(attempt):
            self._latest[call] = attempt
            if len(self._latest) > _MAX_CALLS:
                self._latest.popitem(last=False)
        return False
