"""How many replicas a load needs."""

from __future__ import annotations

import math
from collections import deque

_MEAN_SECONDS = 1.0
_TOLERANCE = 1.1
_QUIET_SECONDS, _STEP_SECONDS = 5.0, 2.0
"""How long the load must fit in fewer replicas before the first goes, and before each of the next."""
_MAX_QUIET_SECONDS = 600.0
_STARTS = 3
"""The first of those is at least so many times what a replica takes to start."""


class Scaler:
    def __init__(self, minimum: int, maximum: int, target: float) -> None:
        self.start_seconds = 0.0
        """How long the latest replica took to start."""
        self._minimum, self._maximum, self._target = minimum, maximum, target
        self._samples: deque[tuple[float, float]] = deque()
        self._quiet_seconds = _QUIET_SECONDS
        self._needs: deque[tuple[float, float]] = deque()
        """The most replicas that the load has needed, from each time on."""
        self._began: float | None = None
        self._shrank_at = -math.inf

    def decide(self, now: float, in_flight: float, size: int) -> int:
        """Return the size that the pool should have. `size` counts the replicas that are starting, but not the dead."""
        samples = self._samples
        samples.append((now, in_flight))
        while samples[0][0] <= now - _MEAN_SECONDS:
            samples.popleft()
        needed = sum(load for _, load in samples) / len(samples) / self._target
        quiet = max(self._quiet_seconds, _STARTS * self.start_seconds)
        self._began = now if self._began is None else self._began
        peak = self._peak(now, needed, quiet)
        wanted = size
        if needed > size * _TOLERANCE and size < self._maximum:
            wanted = math.ceil(needed)
            if now - self._shrank_at < _MAX_QUIET_SECONDS:  # that was too soon, so be slower the next time
                self._quiet_seconds, self._shrank_at = min(2 * quiet, _MAX_QUIET_SECONDS), -math.inf
        elif peak <= size - 1 >= self._minimum and now >= max(self._began + quiet, self._shrank_at + _STEP_SECONDS):
            wanted, self._shrank_at = size - 1, now
        return min(max(wanted, self._minimum), self._maximum)

    def _peak(self, now: float, needed: float, seconds: float) -> float:
        needs = self._needs
        while needs and needs[-1][1] <= needed:
            needs.pop()
        needs.append((now, needed))
        while needs[0][0] < now - seconds:
            needs.popleft()
        return needs[0][1]
