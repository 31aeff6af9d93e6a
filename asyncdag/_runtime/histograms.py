"""Histograms of durations. Their buckets are fixed, so replicas' counts can be added up and still give percentiles."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

BOUNDS = tuple(
    float(f"{mantissa}e{power}") for power in range(-6, 4) for mantissa in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
)
"""The upper bound, in seconds, of each bucket but the last, which has none. `bisect_left` gives a duration's bucket."""


class BucketFinder:
    """Finds a duration's bucket. It tries the previous bucket first, as most durations are like the one before."""

    __slots__ = ("_bounds", "_high", "_index", "_low")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._index, self._low, self._high = 0, 0.0, 0.0

    def find(self, seconds: float) -> int:
        if not self._low < seconds <= self._high:
            bounds = self._bounds
            index = bisect_left(bounds, seconds)
            low, high = bounds[index - 1] if index else 0.0, bounds[index] if index < len(bounds) else math.inf
            self._index, self._low, self._high = index, low, high
        return self._index


class NodeCounters:
    """The counters of one node: its calls, its errors, and the total seconds that its calls were queued and running."""

    __slots__ = ("_finder", "buckets", "calls", "errors", "queued", "running")

    def __init__(
        self,
        calls: int = 0,
        errors: int = 0,
        queued: float = 0.0,
        running: float = 0.0,
        buckets: Mapping[int, int] | None = None,
    ) -> None:
        self.calls, self.errors, self.queued, self.running = calls, errors, queued, running
        self.buckets: dict[int, int] = defaultdict(int, buckets or {})
        """A histogram of the running times: the number of calls in each bucket of `BOUNDS`, by the bucket's index."""
        self._finder = BucketFinder(BOUNDS)

    def count(self, queued: float, running: float) -> None:
        """Count one call, which was queued and ran for these numbers of seconds."""
        self.calls += 1
        self.queued += queued
        self.running += running
        self.buckets[self._finder.find(running)] += 1

    def add(self, other: NodeCounters, sign: int = 1) -> NodeCounters:
        """Add `other`, or subtract it if `sign` is -1, and return `self`. Another thread may be updating `other`."""
        self.calls += sign * other.calls
        self.errors += sign * other.errors
        self.queued += sign * other.queued
        self.running += sign * other.running
        for index, count in other.buckets.copy().items():
            self.buckets[index] += sign * count
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return NodeCounters, (self.calls, self.errors, self.queued, self.running, self.buckets)


def percentile(buckets: Mapping[int, int], share: float) -> float:
    """Estimate the duration that `share` (from 0 to 1) of the calls did not exceed. Return 0 for an empty histogram."""
    rank = share * sum(buckets.values())
    for index in sorted(buckets):
        if 0 < (count := buckets[index]) >= rank:
            low, high = BOUNDS[index - 1] if index else 0.0, BOUNDS[min(index, len(BOUNDS) - 1)]
            return low + (high - low) * rank / count
        rank -= count
    return 0.0
