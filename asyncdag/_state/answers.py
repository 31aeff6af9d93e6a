"""The answers that one scope remembers, so that a repeated call has no second effect. This module does no I/O.

The answer to a call that has no retrier is remembered only until the caller acknowledges it, in case the link is lost
and the call is sent again. Any other answer goes in a ledger, which belongs to one retrier and is closed when that
retrier ends.

Nested work can outlive the execution that started it, so the ledger of a nested retrier *pins* the ledger of the
enclosing retrier. A ledger is dropped once it is closed and no other ledger pins it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .._wire.payloads import Payload, size_of
from .journal import ANSWERED, DROPPED, FORGOTTEN, PINNED, JournalRecord, Ledger

Attempts: TypeAlias = tuple[int, ...]
"""The attempt number of each of a call's retriers, outermost first, so that a later attempt compares as greater."""


class Answer(NamedTuple):
    """The outcome of a call: an encoded result, or a packed `Failure`."""

    succeeded: bool
    payload: Payload


class CallOrigin(NamedTuple):
    """The step that made a call, and the attempt that the step belonged to."""

    step: str
    attempts: Attempts


class _Entry(NamedTuple):
    """One remembered call."""

    ledger: Ledger
    arguments: Payload
    answer: Answer | None
    """`None` for a call that has begun and has not finished."""
    origin: CallOrigin | None
    size: int
    """The size in bytes of the arguments and the answer together."""

    def record(self, key: Hashable) -> JournalRecord:
        ledger, arguments, answer, origin, _ = self
        return ANSWERED, key, ledger, arguments, answer and answer[:], origin and origin[:]


# Faster than a named tuple's own `__new__`, which is written in Python.
_new_entry = tuple.__new__


class ScopeAnswers:
    """One scope's remembered calls, by idempotency key, and the ledgers that group them.

    Each change is passed to `log` as a journal record, with the size in bytes of the values that it adds or removes.
    """

    def __init__(self, log: Callable[[JournalRecord, int], None]) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self.ledgers: dict[Ledger, set[Hashable]] = {}
        """The keys of the entries in each ledger."""
        self.lapsed: set[Ledger] = set()
        """The ledgers that were closed because their process's lease expired. Their retriers may still be running."""
        self._log = log
        self._closed: set[Ledger] = set()
        self._outer: dict[Ledger, Ledger] = {}
        """For each nested ledger: the enclosing ledger that it pins."""
        self._pins: dict[Ledger, int] = {}
        """For each pinned ledger: the number of nested ledgers that pin it."""
        self._counts: dict[str, int] = {}
        """By step id: how many of the step's calls are remembered."""
        self._latest: dict[str, Attempts] = {}
        """For each step in `_counts`: the latest attempt that has made a call. This is the step's fencing token."""

    # Calls

    def remember(
        self, key: Hashable, ledger: Ledger, arguments: Payload, answer: Answer | None, origin: CallOrigin | None = None
    ) -> None:
        """Record a call's answer, or with `answer=None` record only that the call has begun."""
        if origin is not None:
            # A call that has begun before stays in its first ledger.
            if key in self.entries:
                ledger = self.entries[key].ledger
            else:
                self._counts[origin.step] = self._counts.get(origin.step, 0) + 1
            self.admits(origin)
        size = size_of(arguments) + (size_of(answer.payload) if answer else 0)
        entry = self.entries[key] = _new_entry(_Entry, (ledger, arguments, answer, origin, size))
        if ledger:
            self.ledgers.setdefault(ledger, set()).add(key)
        self._log(entry.record(key), size)

    def forget(self, key: Hashable) -> None:
        """Forget the answer to a call that has no retrier, once the caller has received or withdrawn the call."""
        if (entry := self.entries.pop(key, None)) is not None:
            self._log((FORGOTTEN, key), entry.size)

    def _uncount(self, step: str) -> None:
        self._counts[step] -= 1
        if not self._counts[step]:
            del self._counts[step], self._latest[step]

    def admits(self, origin: CallOrigin) -> bool:
        """Note the attempt that a call comes from. Return `False` if a later attempt of the step has called already."""
        step = origin.step
        if origin.attempts < self._latest.get(step, ()):
            return False
        if step in self._counts:
            self._latest[step] = origin.attempts
        return True

    # Ledgers

    def pin(self, outer: Ledger, inner: Ledger) -> None:
        """Keep the ledger `outer` for as long as the nested ledger `inner` exists."""
        if inner not in self._outer:
            self._outer[inner] = outer
            self._pins[outer] = self._pins.get(outer, 0) + 1
            self.ledgers.setdefault(outer, set())
            self.ledgers.setdefault(inner, set())
            self._log((PINNED, outer, inner), 0)

    def close(self, ledger: Ledger, *, lapsed: bool = False) -> Sequence[Ledger]:
        """Close a ledger, and return the ledgers that are dropped as a result.

        Dropping a ledger unpins the enclosing ledger, which is then dropped too if it was already closed.
        """
        dropped = []
        if ledger in self.ledgers:
            self._closed.add(ledger)
            if lapsed:
                self.lapsed.add(ledger)
        while ledger in self._closed and ledger not in self._pins:
            dropped.append(ledger)
            ledger = self.drop(ledger, ledger in self.lapsed)
        return dropped

    def drop(self, ledger: Ledger, lapsed: bool) -> Ledger:
        """Forget a ledger's answers. Return the enclosing ledger that it pinned, or 0 if there is none."""
        size = 0
        for key in self.ledgers.pop(ledger, ()):
            entry = self.entries.pop(key)
            if entry.origin is not None:
                self._uncount(entry.origin.step)
            size += entry.size
        self._closed.discard(ledger)
        if lapsed:
            self.lapsed.add(ledger)
        self._log((DROPPED, ledger, lapsed), size)
        if outer := self._outer.pop(ledger, 0):
            self._pins[outer] -= 1
            if not self._pins[outer]:
                del self._pins[outer]
        return outer

    # The journal

    def snapshot(self) -> Iterator[tuple[JournalRecord, int]]:
        """Yield the journal records that rebuild these answers, each with the size in bytes of its values."""
        yield from (((DROPPED, ledger, True), 0) for ledger in self.lapsed if ledger not in self.ledgers)
        yield from (((PINNED, outer, inner), 0) for inner, outer in self._outer.items())
        yield from ((entry.record(key), entry.size) for key, entry in self.entries.items())
