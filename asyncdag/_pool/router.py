"""`Router`, which chooses among one pool's replicas from what this process has seen of them. No I/O."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

from .._plan.keys import rendezvous_score
from .._runtime.pace import Pace
from .outliers import Outcomes, is_failing, usual_error_rate, weights

# Penalties on a replica's cost. Each is large enough to outweigh any likely load, and all of the smaller penalties.
_AVOIDED, _FAILING, DOWN, DEAD = 1 << 25, 1 << 30, 1 << 40, 1 << 50

_COMPARED = 8
"""How many replicas a choice compares. It looks at all of them only if each of those has a penalty."""
_PROBE_FAILING_EVERY, _PROBE_SLOW_EVERY = 40, 200
"""One choice in this many goes to a failing or a slow replica, to find out whether it has recovered. Probes of a slow
one are rarer, so that they stay out of the 99th percentile of latency."""
_PROBE_SECONDS = 0.05
"""The least time between probes of one replica, until it shows a sign of recovery."""
_LARGEST_RISE = math.log(2)
"""One timing can at most double a replica's usual time. Otherwise one pause of the caller, as for garbage collection,
would make a replica that has few timings look slow."""
_MAX_FAILED_KEYS = 256


class Candidate(abc.ABC):
    """A replica, as the router sees it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        """The replica's identity in rendezvous hashing, which is the same in every process."""
        self.outcomes, self.pace = Outcomes(), Pace()
        self.failing = False
        self.weight: float = 1
        """The factor on the replica's cost. It is 1 unless the replica is slow."""
        self.probe_at_choice, self.probe_at_time = 0, 0.0
        """For an outlier: the count of choices and the time that must both be reached before its next probe."""

    @abc.abstractmethod
    def load(self) -> int:
        """Return the attempts in flight, plus `DOWN` if the replica is not serving, or `DEAD` if it never will be."""


C = TypeVar("C", bound=Candidate)


class Router(Generic[C]):
    """Chooses the least loaded replica, and keeps work away from *outliers*: replicas that are failing or slow.

    A replica's cost is its load plus one, times its weight, plus any penalties. A choice takes the cheapest of a window
    of replicas, which moves round the pool by one each time.

    Several threads may use a router without a lock. A race can only spoil one choice or one sample.
    """

    def __init__(self, members: Sequence[C], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._choices = self._until_review = -1
        """How many choices there have been, and how many more timings are to come before the weights are reviewed."""
        self._outliers: Sequence[C] = ()
        self._failed_keys: dict[int, None] = {}
        """The keys whose latest attempt failed, oldest first."""
        self.set_members(members)

    def set_members(self, members: Sequence[C]) -> None:
        ring = [*members, *members]
        self._windows = [ring[first : first + min(len(members), _COMPARED)] for first in range(len(members))]
        self.members = members
        self._review_failures()

    def choose(self, avoid: Collection[C] = (), key: int | None = None) -> C | None:
        """Return the replica for an attempt: the key's if there is a `key`, else an outlier to probe, else the
        cheapest.

        A retry passes the replicas that it would rather `avoid`, and is never used as a probe. The result is `None` if
        the pool is empty.
        """
        if key is not None:
            return self._home_of(key)
        self._choices = choices = self._choices + 1
        if self._outliers and not avoid:
            for outlier in self._outliers:
                if self._take_probe(outlier):
                    return outlier
        if not (windows := self._windows):
            return None
        best, cost = _cheapest(windows[choices % len(windows)], avoid)  # The window moves, so ties go round robin.
        if cost < _AVOIDED or len(windows) <= _COMPARED:
            return best
        return _cheapest([window[0] for window in windows], avoid)[0]

    def _home_of(self, key: int) -> C | None:
        """Choose by rendezvous hashing. Errors and delays play no part, since each process sees different ones."""
        return max(self.members, key=lambda one: (one.load() < DEAD, rendezvous_score(key, one.seed)), default=None)

    def _take_probe(self, outlier: C) -> bool:
        """If an outlier is up, idle and due for a probe, schedule its next probe and return `True`."""
        if self._choices < outlier.probe_at_choice or outlier.load() or self._clock() < outlier.probe_at_time:
            return False
        self._schedule_probe(outlier)
        return True

    def _schedule_probe(self, outlier: C) -> None:
        outlier.probe_at_choice = self._choices + (_PROBE_FAILING_EVERY if outlier.failing else _PROBE_SLOW_EVERY)
        outlier.probe_at_time = self._clock() + _PROBE_SECONDS

    def succeeded(self, member: C, key: int | None = None) -> None:
        """Record a success. A failing replica is then probed again at once, until it has recovered or fails again."""
        if key is not None:
            self._failed_keys.pop(key, None)
        member.outcomes.add(False)
        if member.failing:
            member.probe_at_choice, member.probe_at_time = 0, 0.0
            if member.outcomes.has_recovered:
                self._let_back(member)

    def failed(self, member: C, key: int | None = None) -> None:
        """Record an exception. A key that keeps failing counts only once, since its own requests may be the cause."""
        if key is not None:
            keys = self._failed_keys
            if key in keys:
                return
            keys[key] = None
            if len(keys) > _MAX_FAILED_KEYS:
                keys.pop(next(iter(keys.copy())), None)
        member.outcomes.add(True)
        self._review_failures(member)

    def _let_back(self, member: C) -> None:
        member.failing, member.outcomes = False, Outcomes()
        self._list_outliers()

    def note_slowness(self, member: C, slowness: float) -> None:
        """Record how slow an attempt was on a replica. `slowness` comes from `Pace.compare`."""
        if member.weight > 1:
            if slowness < member.pace.mean - 1:  # It may have recovered, so probe it again at once.
                member.probe_at_choice, member.probe_at_time = 0, 0.0
            self._until_review = 0
        pace = member.pace
        highest = pace.mean + _LARGEST_RISE
        pace.add(slowness, 0.5 if member.weight > 1 else 0.1)
        if pace.mean > highest:
            pace.mean = highest
        self._until_review -= 1
        if self._until_review < 0:
            self._review_paces()

    def _review_failures(self, suspect: C | None = None) -> None:
        """Compare error rates, to mark `suspect` as failing, or else to see whether the failing replicas still are.

        `suspect` is the replica on which an attempt has just failed, if any.
        """
        healthy = [member for member in self.members if not member.failing and member.load() < DEAD]
        peers = [member.outcomes for member in healthy if member is not suspect]
        if suspect in healthy and suspect is not None and is_failing(suspect.outcomes, usual_error_rate(peers)):
            suspect.failing = True
            self._schedule_probe(suspect)
        elif shut_out := [member for member in self.members if member.failing]:
            usual = usual_error_rate([member.outcomes for member in healthy])
            for member in shut_out:
                member.failing = is_failing(member.outcomes, usual)
        self._list_outliers()

    def _review_paces(self) -> None:
        """Recompute the replicas' weights from their timings."""
        members = self.members
        self._until_review = 4 * len(members)
        new_weights = weights([member.pace for member in members], [member.weight for member in members])
        for member, weight in zip(members, new_weights, strict=True):
            if weight > 1 and member.weight == 1:
                self._schedule_probe(member)
            member.weight = weight
        self._list_outliers()

    def _list_outliers(self) -> None:
        self._outliers = [member for member in self.members if member.failing or member.weight > 1]


def _cheapest(members: Sequence[C], avoid: Collection[C]) -> tuple[C, float]:
    """Return the first of the replicas with the lowest cost, and that cost."""
    best, least = members[0], float("inf")
    for member in members:
        cost = (member.load() + 1) * member.weight
        if member.failing:
            cost += _FAILING
        if member in avoid:
            cost += _AVOIDED
        if cost < least:
            if cost == 1:
                return member, 1
            best, least = member, cost
    return best, least
