"""`Pace`, a measure of how long some work usually takes, by which a pool notices slow replicas."""

from __future__ import annotations

import math

_SHORTEST_SECONDS = 0.001
"""Shorter durations are rounded up to this, as they say more about scheduling than about a replica's speed."""


class Pace:
    """An exponential moving average of logarithms of durations, so that a few long calls do not dominate it."""

    __slots__ = ("mean", "samples")

    def __init__(self) -> None:
        self.mean, self.samples = 0.0, 0

    def add(self, sample: float, share: float) -> None:
        """Add a sample with the weight `share`. Until there are `1 / share` samples, they all have the same weight."""
        self.samples += 1
        self.mean += (sample - self.mean) * (share if self.samples * share > 1 else 1 / self.samples)

    def compare(self, seconds: float) -> float:
        """Add a duration, and return its slowness: the logarithm of its ratio to the usual duration of this work."""
        sample = math.log(seconds / _SHORTEST_SECONDS) if seconds > _SHORTEST_SECONDS else 0.0
        self.add(sample, 0.02)
        return sample - self.mean
