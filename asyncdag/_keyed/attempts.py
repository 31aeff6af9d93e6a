"""`Attempts`, with which a host refuses a call that a retry of the same call has overtaken. This module does no I/O.

A call from the top level that is sent again and changes nothing stores no answer. If the earlier send came later and
took effect, the caller would have been told of an outcome other than the true one. So the host remembers its latest
repeats, in memory only. That is enough, since a send that is held up on its way is lost with its host.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import cast

from .._wire.contexts import ANCESTRY, Ancestry, Packed
from .._worker.call import Call

_MAX_CALLS = 10_000


class Attempts:
    def __init__(self) -> None:
        self._latest: OrderedDict[str, list[int]] = OrderedDict()
        """By the id of a call that has been repeated: the attempt numbers of its retriers, outermost first."""

    def is_resent(self, call: Call) -> bool:
        """Return whether an earlier send of a call may have run, or a later one has. This is on every call's path."""
        identity, retriers, *_ = cast(Packed, call.packed_context)[ANCESTRY]
        _, _, attempt, _ = retriers[-1]
        return attempt > 0 or identity in self._latest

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
