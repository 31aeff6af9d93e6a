"""Telling the replicas that fail, or take, far more than their peers."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

_SHORT, _LONG = 12, 64
"""How many outcomes are looked at: few for a replica that breaks, and many for one that fails now and then."""
_SURPRISE = 10.0
"""Its peers' rate of errors must give a replica's a chance of under e to the minus this."""
_MARGIN = 0.25
_RECOVERY = 3

_SHORTEST_SECONDS = 0.001
"""Times under this say more about the scheduler than about a replica."""
_LEAST_SAMPLES = 4
_SLOW, _STILL_SLOW, _SLOWEST = 3.0, 2.0, 16.0


class Outcomes:
    """One replica's latest."""

    __slots__ = ("_bits", "_count")

    def __init__(self) -> None:
        self._bits = self._count = 0

    def add(self, failed: bool) -> None:
        self._count += 1
        if failed or self._bits:
            self._bits = (self._bits << 1 | failed) & (1 << _LONG) - 1

    def latest(self, window: int) -> tuple[int, int]:
        """Return how many failed, and of how many."""
        return (self._bits & (1 << window) - 1).bit_count(), min(self._count, window)

    @property
    def error_rate(self) -> float:
        failed, count = self.latest(_LONG)
        return failed / count if count else 0.0

    @property
    def has_recovered(self) -> bool:
        return self.latest(_RECOVERY) == (0, _RECOVERY)


def usual_error_rate(peers: Sequence[Outcomes]) -> float:
    """Return the best peer's, as several broken ones must not vouch for each other."""
    return min((max(_at_most(*peer.latest(window)) for window in (_SHORT, _LONG)) for peer in peers), default=1.0)


def _at_most(failed: int, count: int) -> float:
    """Estimate a rate on the high side, the more so the less is known."""
    return (failed + math.sqrt(failed) + 1) / (count + 3)


def is_failing(outcomes: Outcomes, usual: float) -> bool:
    for window in (_SHORT, _LONG):
        failed, count = outcomes.latest(window)
        if count and (rate := failed / count) > usual + _MARGIN:
            surprise = failed * math.log(rate / usual)
            if failed < count:
                surprise += (count - failed) * math.log((1 - rate) / (1 - usual))
            if surprise > _SURPRISE:
                return True
    return False


class Pace:
    """A moving mean of logarithms, which a few long calls do not sway."""

    __slots__ = ("mean", "samples")

    def __init__(self) -> None:
        self.mean, self.samples = 0.0, 0

    def add(self, sample: float, share: float) -> None:
        self.samples += 1
        self.mean += (sample - self.mean) * (share if self.samples * share > 1 else 1 / self.samples)

    def compare(self, seconds: float) -> float:
        """For the pace of one kind of work: add a time, and return the logarithm of its ratio to the usual one."""
        sample = math.log(seconds / _SHORTEST_SECONDS) if seconds > _SHORTEST_SECONDS else 0.0
        self.add(sample, 0.02)
        return sample - self.mean


def weights(paces: Sequence[Pace], before: Sequence[float]) -> list[float]:
    """Return how many attempts on a usual replica one on each is worth. That is 1, unless it is far slower."""
    known = [pace.mean for pace in paces if pace.samples >= _LEAST_SAMPLES]
    usual = statistics.median_low(known) if known else 0.0
    ratios = [math.exp(pace.mean - usual) if pace.samples >= _LEAST_SAMPLES else 1.0 for pace in paces]
    return [
        min(ratio, _SLOWEST) if ratio > (_STILL_SLOW if weight > 1 else _SLOW) else 1
        for ratio, weight in zip(ratios, before, strict=True)
    ]
