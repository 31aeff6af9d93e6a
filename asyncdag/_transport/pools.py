"""The segments that this process has made, and fills again once their holders have let go."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from .._parts import ProcessPart, parts
from . import mappings, settings
from .segments import SOLE, Claim, Segment, Segments

IDLE_SECONDS = 5.0
_MAX_SEGMENTS = 4096  # well under the kernel's limit on a process's mappings
_LOOKS = 16
"""At how many segments it looks for each that it takes, so that kept values make later ones no dearer."""


class Budget(ProcessPart):
    """The cap on all the segments that this process has made and not retired."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """It guards every pool too."""
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.bytes = self.segments = 0
        self._refusals = 0

    def take(self, size: int) -> bool:
        """Make room for a segment, at the cost of free ones if need be."""
        if not self._has_room(size):
            self._refusals += 1
            if self._refusals * _LOOKS < self.segments:
                return False
            self._refusals = 0
            for pool in list(self.pools):
                pool.shrink(0)
            if not self._has_room(size):
                return False
        self.bytes += size
        self.segments += 1
        return True

    def _has_room(self, size: int) -> bool:
        return self.bytes + size <= settings.shared_memory_cap() and self.segments < _MAX_SEGMENTS

    def give(self, size: int) -> None:
        # No lock, as finalisers call this. The GIL does not change hands in the middle of a subtraction.
        self.bytes -= size
        self.segments -= 1


class _Shelf:
    """A pool's segments of one capacity."""

    def __init__(self) -> None:
        self.lent: list[Segment] = []
        self.free: list[Segment] = []
        """Both oldest first."""
        self.added = 0
        """How many have been asked for since all that are lent were looked at."""


class Pool:
    def __init__(self, on_discard: Callable[[Segment], None] = lambda _: None) -> None:
        self._on_discard = on_discard
        self._budget = budget = parts[Budget]
        self._all: set[Segment] = set()
        self._shelves: dict[int, _Shelf] = defaultdict(_Shelf)
        with budget.lock:
            budget.pools.add(self)
        weakref.finalize(self, _refund, budget, self._all).atexit = False

    def take(self, size: int) -> Claim | None:
        """Return the claim on a segment to fill, or `None` if there is no room."""
        # Powers of two, so that segments fit again. Pages that are never touched cost nothing.
        capacity = 1 << (size - 1).bit_length()
        with self._budget.lock:
            shelf = self._shelves[capacity]
            lent = shelf.lent
            # The one that was filled last is the likeliest to be free, and to be in the processor's cache.
            if not (lent and lent[-1].is_free() and not lent[-1].is_retired()) and not self._add(shelf, capacity):
                return None
            claim = Claim(segment := lent[-1], SOLE)
            segment.flags[SOLE] = 1
            return claim

    def _add(self, shelf: _Shelf, capacity: int) -> bool:
        """Put a free segment last among those that are lent, if there can be one."""
        shelf.added += 1
        if not shelf.free and shelf.added * _LOOKS >= len(shelf.lent):
            self._collect(shelf)
        while shelf.free and shelf.free[-1].is_retired():
            self._discard(shelf.free.pop())
        if segment := shelf.free.pop() if shelf.free else self._make(capacity):
            shelf.lent.append(segment)
        return segment is not None

    def _collect(self, shelf: _Shelf) -> None:
        """Take back the segments that their holders have let go of."""
        lent, returned = [], []
        for segment in shelf.lent:
            if segment.is_free():
                returned.append(segment)
            elif segment.is_retired():
                self._discard(segment)
            else:
                lent.append(segment)
        shelf.lent[:], shelf.added = lent, 0  # first, so that an interrupt cannot leave a segment in both
        shelf.free += returned

    def _make(self, capacity: int) -> Segment | None:
        if not mappings.AVAILABLE or not self._budget.take(capacity):
            return None
        segment = None
        try:
            segment = parts[Segments].make(capacity)
            self._all.add(segment)
        except OSError as error:
            mappings.reraise_interrupt(error)
        finally:
            if segment not in self._all:
                self._budget.give(capacity)
        return segment

    def shrink(self, idle: float = IDLE_SECONDS) -> None:
        """Retire the free segments that have not been used for this long."""
        with self._budget.lock:
            for shelf in list(self._shelves.values()):
                self._collect(shelf)
                since = monotonic() - idle
                stale = [segment for segment in shelf.free if segment.used_at <= since]
                shelf.free = [segment for segment in shelf.free if segment.used_at > since]
                for segment in stale:
                    self._discard(segment)

    def _discard(self, segment: Segment) -> None:
        if segment not in self._all:
            return
        self._all.remove(segment)
        self._budget.give(segment.capacity)
        segment.retire()
        if segment.is_free():  # others that it was passed on to will take a while to notice
            segment.mapping.free_pages(segment.capacity)
            self._on_discard(segment)

    def close(self) -> None:
        with self._budget.lock:
            self._shelves.clear()
            for segment in list(self._all):
                self._discard(segment)


class ProcessPool(Pool, ProcessPart):
    """The segments that are made for no one link."""


def _refund(budget: Budget, segments: set[Segment]) -> None:
    while segments:
        budget.give(segments.pop().capacity)
