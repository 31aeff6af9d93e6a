"""`SegmentPool`, which creates segments and reuses them, and `SegmentBudget`, which caps their total size.

Each link that shares memory has a pool, so that it keeps sending segments that its peer has already mapped. One more
pool, `ProcessSegmentPool`, serves values that are not meant for any particular link.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from ..._parts import ProcessPart, parts
from .. import settings
from . import mappings
from .segments import SOLE, Claim, Segment, Segments

IDLE_SECONDS = 5.0
"""How long a free segment may go unused before its pool retires it."""
_MAX_SEGMENTS = 4096  # Well under the kernel's limit on the mappings of one process.
_CHECKS_PER_TAKE = 16
"""About how many segments are checked per request, when the cost of scanning for free segments is amortised.

Without this bound, each value that a program keeps would make every later send slower.
"""


class SegmentBudget(ProcessPart):
    """Enforces the cap on the total size and number of the segments that this process has created and not retired."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Guards the budget and every pool."""
        self.pools: weakref.WeakSet[SegmentPool] = weakref.WeakSet()
        self.bytes = self.segments = 0
        self._refusals = 0

    def take(self, size: int) -> bool:
        """Reserve `size` bytes for a new segment, retiring free ones if necessary. Return whether they fit."""
        if not self._fits(size):
            self._refusals += 1
            # Shrinking scans every segment, so amortise that cost over several refusals.
            if self._refusals * _CHECKS_PER_TAKE < self.segments:
                return False
            self._refusals = 0
            for pool in list(self.pools):
                pool.shrink(0)
            if not self._fits(size):
                return False
        self.bytes += size
        self.segments += 1
        return True

    def _fits(self, size: int) -> bool:
        return self.bytes + size <= settings.shared_memory_cap() and self.segments < _MAX_SEGMENTS

    def give(self, size: int) -> None:
        """Release a reservation that `take` made."""
        # Take no lock, because finalisers call this method. The GIL is not released in the middle of a subtraction.
        self.bytes -= size
        self.segments -= 1


class _SizeClass:
    """A pool's segments of one capacity."""

    def __init__(self) -> None:
        self.lent: list[Segment] = []
        """The segments that were in use when they were last checked, oldest first."""
        self.free: list[Segment] = []
        """The segments that are known to be free, oldest first."""
        self.added = 0
        """How many segments have been requested since `lent` was last scanned."""


class SegmentPool:
    """Creates segments, and hands each out again once all the claims on it have been dropped."""

    def __init__(self, on_discard: Callable[[Segment], None] = lambda _: None) -> None:
        """`on_discard` is called with each free segment that the pool retires."""
        self._on_discard = on_discard
        self._budget = budget = parts[SegmentBudget]
        self._all: set[Segment] = set()
        self._size_classes: dict[int, _SizeClass] = defaultdict(_SizeClass)
        with budget.lock:
            budget.pools.add(self)
        weakref.finalize(self, _refund, budget, self._all).atexit = False

    def take(self, size: int) -> Claim | None:
        """Return the sole claim on a segment of at least `size` bytes, or `None` if no segment can be had."""
        # Round up to a power of two, so that the segment fits later values too. Untouched pages cost no memory.
        capacity = 1 << (size - 1).bit_length()
        with self._budget.lock:
            size_class = self._size_classes[capacity]
            lent = size_class.lent
            # The segment that was filled last is the likeliest to be free, and to be in the processor's cache.
            if not (lent and lent[-1].is_free() and not lent[-1].is_retired()) and not self._add(size_class, capacity):
                return None
            claim = Claim(segment := lent[-1], SOLE)
            segment.flags[SOLE] = 1
            return claim

    def _add(self, size_class: _SizeClass, capacity: int) -> bool:
        """Append a free or a new segment to `lent`. Return whether there was one to append."""
        size_class.added += 1
        if not size_class.free and size_class.added * _CHECKS_PER_TAKE >= len(size_class.lent):
            self._collect(size_class)
        while size_class.free and size_class.free[-1].is_retired():
            self._discard(size_class.free.pop())
        if segment := size_class.free.pop() if size_class.free else self._make(capacity):
            size_class.lent.append(segment)
        return segment is not None

    def _collect(self, size_class: _SizeClass) -> None:
        """Scan `lent`: move the segments that have no claims to `free`, and discard those that are held but retired."""
        lent, returned = [], []
        for segment in size_class.lent:
            if segment.is_free():
                returned.append(segment)
            elif segment.is_retired():
                self._discard(segment)
            else:
                lent.append(segment)
        # Update `lent` first, so that an interrupt cannot leave a segment in both lists.
        size_class.lent[:], size_class.added = lent, 0
        size_class.free += returned

    def _make(self, capacity: int) -> Segment | None:
        """Create a segment, or return `None` if the budget or the operating system refuses."""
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
        """Retire the free segments that have not been used for `idle` seconds."""
        with self._budget.lock:
            for size_class in list(self._size_classes.values()):
                self._collect(size_class)
                since = monotonic() - idle
                stale = [segment for segment in size_class.free if segment.used_at <= since]
                size_class.free = [segment for segment in size_class.free if segment.used_at > since]
                for segment in stale:
                    self._discard(segment)

    def _discard(self, segment: Segment) -> None:
        """Retire a segment, and stop counting it against the budget."""
        if segment not in self._all:
            return
        self._all.remove(segment)
        self._budget.give(segment.capacity)
        segment.retire()
        # Free the pages here, because other processes that map the segment take a while to notice its retirement.
        if segment.is_free():
            segment.mapping.free_pages(segment.capacity)
            self._on_discard(segment)

    def close(self) -> None:
        with self._budget.lock:
            self._size_classes.clear()
            for segment in list(self._all):
                self._discard(segment)


class ProcessSegmentPool(SegmentPool, ProcessPart):
    """The pool for segments that belong to no particular link, such as those of `asyncdag.empty` and held values."""


def _refund(budget: SegmentBudget, segments: set[Segment]) -> None:
    """Return to the budget the segments of a pool that has been dropped."""
    while segments:
        budget.give(segments.pop().capacity)
