"""Counting times in buckets, which can be added up over replicas and still give percentiles."""

from __future__ import annotations

from collections.abc import Mapping

BOUNDS = tuple(float(f"{step}e{power}") for power in range(-6, 4) for step in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8))
"""The longest time, in seconds, of each bucket but the last. `bisect_left` gives a time's bucket."""


def percentile(buckets: Mapping[int, int], share: float) -> float:
    """Return about the time that this share of those counted took at most, or 0 if there are none."""
    rank = share * sum(buckets.values())
    for index in sorted(buckets):
        if 0 < (count := buckets[index]) >= rank:
            low, high = BOUNDS[index - 1] if index else 0.0, BOUNDS[min(index, len(BOUNDS) - 1)]
            return low + (high - low) * rank / count
        rank -= count
    return 0.0
