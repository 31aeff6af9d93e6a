"""`Scaler`, which decides how many replicas a load needs. No I/O: `_api/autoscaler.py` acts on the decisions."""

from __future__ import annotations

import math
from collections import deque

_MEAN_SECONDS = 1.0
"""The load is averaged over this long."""
_TOLERANCE = 1.1
"""The pool grows only when the load exceeds its target by this factor."""
_QUIET_SECONDS, _STEP_SECONDS = 5.0, 2.0
"""How long the load must fit in fewer replicas before one is removed, and the least time between two removals."""
_MAX_QUIET_SECONDS = 600.0
_STARTS = 3
"""The quiet time is at least this many times as long as a replica takes to start."""


class Scaler:
    """Grows a pool at once to the size that its load needs, and shrinks it slowly, by one replica at a time.

    `target` is the number of calls in flight that each replica should have.
    """

    def __init__(self, minimum: int, maximum: int, target: float) -> None:
        self.start_seconds = 0.0
        """How long the latest replica took to start. The autoscaler sets it."""
        self._minimum, self.maximum, self._target = minimum, maximum, target
        self._samples: deque[tuple[float, float]] = deque()
        """Pairs of a time and the calls in flight, for the last `_MEAN_SECONDS`."""
        self._quiet_seconds = _QUIET_SECONDS
        self._needs: deque[tuple[float, float]] = deque()
        """Pairs of a time and the replicas needed then, in decreasing order of need, for a sliding-window maximum."""
        self._began: float | None = None
        self._shrank_at = -math.inf

    def decide(self, now: float, in_flight: float, size: int) -> int:
        """Return the size that the pool should have. `size` counts starting replicas, but not dead ones."""
        samples = self._samples
        samples.append((now, in_flight))
        while samples[0][0] <= now - _MEAN_SECONDS:
            samples.popleft()
        needed = sum(load for _, load in samples) / len(samples) / self._target
        quiet = max(self._quiet_seconds, _STARTS * self.start_seconds)
        self._began = now if self._began is None else self._began
        peak = self._peak(now, needed, quiet)
        wanted = size
        if needed > size * _TOLERANCE and size < self.maximum:
            wanted = math.ceil(needed)
            if now - self._shrank_at < _MAX_QUIET_SECONDS:  # The pool shrank too soon, so wait twice as long next time.
                self._quiet_seconds, self._shrank_at = min(2 * quiet, _MAX_QUIET_SECONDS), -math.inf
        elif peak <= size - 1 >= self._minimum and now >= max(self._began + quiet, self._shrank_at + _STEP_SECONDS):
            wanted, self._shrank_at = size - 1, now
        return min(max(wanted, self._minimum), self.maximum)

    def _peak(self, now: float, needed: float, seconds: float) -> float:
        """Record a need, and return the most replicas that the load has needed in the last `seconds`."""
        needs = self._needs
        while needs and needs[-1][1] <= needed:
            needs.pop()
        needs.append((now, needed))
        while needs[0][0] < now - seconds:
            needs.popleft()
        return needs[0][1]
