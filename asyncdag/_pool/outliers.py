"""Outlier detection for the `Router`: telling which replicas fail far more often, or are far slower, than the rest."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from .._runtime.pace import Pace

_SHORT, _LONG = 12, 64
"""The two windows of recent outcomes: a short one finds a replica that has broken, and a long one finds a replica that
fails now and then."""
_SURPRISE = 10.0
"""A replica is failing only if, at its peers' error rate, its errors would have a probability below
`exp(-_SURPRISE)`."""
_MARGIN = 0.25
"""A failing replica's error rate must also exceed its peers' by more than this."""
_RECOVERY = 3
"""How many successes in a row end a replica's time as failing."""

_LEAST_SAMPLES = 4
"""How many timings a replica needs before its speed is judged."""
_SLOW, _STILL_SLOW, _SLOWEST = 3.0, 2.0, 16.0
"""Ratios to the usual time. A replica becomes slow above `_SLOW`, and stays slow while it is above `_STILL_SLOW`. Its
weight is at most `_SLOWEST`."""


class Outcomes:
    """One replica's latest outcomes, as the bits of an integer. The lowest bit is the newest, and 1 is a failure."""

    __slots__ = ("_bits", "_count")

    def __init__(self) -> None:
        self._bits = self._count = 0

    def add(self, failed: bool) -> None:
        self._count += 1
        if failed or self._bits:
            self._bits = (self._bits << 1 | failed) & (1 << _LONG) - 1

    def latest(self, window: int) -> tuple[int, int]:
        """Return how many of the last `window` outcomes were failures, and how many outcomes that window has."""
        return (self._bits & (1 << window) - 1).bit_count(), min(self._count, window)

    @property
    def error_rate(self) -> float:
        failed, count = self.latest(_LONG)
        return failed / count if count else 0.0

    @property
    def has_recovered(self) -> bool:
        return self.latest(_RECOVERY) == (0, _RECOVERY)


def usual_error_rate(peers: Sequence[Outcomes]) -> float:
    """Return the error rate to judge a replica against: the best peer's, so broken peers cannot excuse each other."""
    return min((max(_at_most(*peer.latest(window)) for window in (_SHORT, _LONG)) for peer in peers), default=1.0)


def _at_most(failed: int, count: int) -> float:
    """Estimate an error rate on the high side, the more so the fewer outcomes there are."""
    return (failed + math.sqrt(failed) + 1) / (count + 3)


def is_failing(outcomes: Outcomes, usual: float) -> bool:
    """Return whether a replica's error rate, in either window, is too far above `usual` to be chance."""
    for window in (_SHORT, _LONG):
        failed, count = outcomes.latest(window)
        if count and (rate := failed / count) > usual + _MARGIN:
            # The exponent of the Chernoff bound: `count` times the relative entropy of the two rates.
            surprise = failed * math.log(rate / usual)
            if failed < count:
                surprise += (count - failed) * math.log((1 - rate) / (1 - usual))
            if surprise > _SURPRISE:
                return True
    return False


def weights(paces: Sequence[Pace], before: Sequence[float]) -> list[float]:
    """Return each replica's weight: 1, or for a slow replica, the ratio of its time to the median replica's.

    `before` has the previous weights, for hysteresis.
    """
    known = [pace.mean for pace in paces if pace.samples >= _LEAST_SAMPLES]
    usual = statistics.median_low(known) if known else 0.0
    ratios = [math.exp(pace.mean - usual) if pace.samples >= _LEAST_SAMPLES else 1.0 for pace in paces]
    return [
        min(ratio, _SLOWEST) if ratio > (_STILL_SLOW if weight > 1 else _SLOW) else 1
        for ratio, weight in zip(ratios, before, strict=True)
    ]
