"""Choosing among one pool's replicas, by what one process has seen of them."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

from .keys import affinity
from .outliers import Outcomes, Pace, is_failing, usual_error_rate, weights

# What puts a replica behind all that have less against them.
_AVOIDED, _FAILING, DOWN, DEAD = 1 << 25, 1 << 30, 1 << 40, 1 << 50

_COMPARED = 8
"""How many replicas a choice looks at, unless none of those will do."""
_FAILING_TRICKLE, _SLOW_TRICKLE = 40, 200
"""One attempt in so many goes to such a replica, to find out whether it still is. A slow one must stay out of p99."""
_TRICKLE_SECONDS = 0.05
_MAX_FAILED_KEYS = 256


class Candidate(abc.ABC):
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.outcomes, self.pace = Outcomes(), Pace()
        self.failing = False
        self.weight: float = 1
        self.next_turn, self.next_time = 0, 0.0
        """When it is next to be tried, if it is failing or slow."""

    @abc.abstractmethod
    def load(self) -> int:
        """Return its attempts in flight, plus `DOWN` if it is not serving now, or `DEAD` if it never will."""


C = TypeVar("C", bound=Candidate)


class Router(Generic[C]):
    """Several threads may use it. What they get wrong by racing is one choice, or one sample."""

    def __init__(self, members: Sequence[C], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._turn = self._until_review = -1
        self._outliers: Sequence[C] = ()
        self._failed_keys: dict[int, int | None] = {}
        """For each key whose last attempt failed: the seed of that replica, or `None` if it has failed on several."""
        self.set_members(members)

    def set_members(self, members: Sequence[C]) -> None:
        ring = [*members, *members]
        self._windows = [ring[first : first + min(len(members), _COMPARED)] for first in range(len(members))]
        self.members = members
        self._review_failures()

    def choose(self, previous: C | None = None, avoid: Collection[C] = (), key: int | None = None) -> C:
        """A later attempt stays with the `previous` replica, where its finished nodes' outputs are, if that will do."""
        if key is not None:
            return self._home_of(key)
        if previous is not None and not previous.failing and previous not in avoid and previous.load() < DOWN:
            return previous
        self._turn = turn = self._turn + 1
        if self._outliers and previous is None:
            for outlier in self._outliers:
                if self._is_due(outlier):
                    return outlier
        windows = self._windows
        best, cost = _cheapest(windows[turn % len(windows)], avoid)  # so that ties go round
        return best if cost < _AVOIDED or len(windows) <= _COMPARED else _cheapest(self.members, avoid)[0]

    def _home_of(self, key: int) -> C:
        self._turn += 1
        ranked = sorted(self.members, key=lambda member: affinity(key, member.seed), reverse=True)
        alive = [member for member in ranked if member.load() < DEAD] or ranked
        return next((member for member in alive if not member.failing or self._is_due(member)), alive[0])

    def _is_due(self, outlier: C) -> bool:
        if self._turn < outlier.next_turn or outlier.load() or self._clock() < outlier.next_time:
            return False
        self._put_off(outlier)
        return True

    def _put_off(self, outlier: C) -> None:
        outlier.next_turn = self._turn + (_FAILING_TRICKLE if outlier.failing else _SLOW_TRICKLE)
        outlier.next_time = self._clock() + _TRICKLE_SECONDS

    def succeeded(self, member: C, key: int | None = None) -> None:
        if key is not None:
            self._failed_keys.pop(key, None)
        member.outcomes.add(False)
        if member.failing:
            member.next_turn, member.next_time = 0, 0.0
            if member.outcomes.has_recovered:
                self._let_back(member)

    def failed(self, member: C, key: int | None = None) -> None:
        if key is None or not self._is_to_blame(key, member):
            member.outcomes.add(True)
            self._review_failures(member)

    def _is_to_blame(self, key: int, member: C) -> bool:
        """Return whether a key's failures follow it from replica to replica. It would shut them out one by one."""
        keys = self._failed_keys
        before = keys.pop(key, member.seed)
        accused = [other for other in self.members if other.seed == before and other is not member and other.failing]
        keys[key] = verdict = None if before is None or accused else member.seed
        if len(keys) > _MAX_FAILED_KEYS:
            keys.pop(next(iter(keys.copy())), None)
        for other in accused:
            self._let_back(other)
        return verdict is None

    def _let_back(self, member: C) -> None:
        member.failing, member.outcomes = False, Outcomes()
        self._list_outliers()

    def took(self, member: C, slowness: float) -> None:
        """`slowness` is from `Pace.compare`."""
        if member.weight > 1:
            if slowness < member.pace.mean - 1:  # it may have recovered
                member.next_turn, member.next_time = 0, 0.0
            self._until_review = 0
        member.pace.add(slowness, 0.5 if member.weight > 1 else 0.1)
        self._until_review -= 1
        if self._until_review < 0:
            self._review_paces()

    def _review_failures(self, suspect: C | None = None) -> None:
        """Judge a replica that has just failed, and those that are shut out, against the rest."""
        healthy = [member for member in self.members if not member.failing and member.load() < DEAD]
        peers = [member.outcomes for member in healthy if member is not suspect]
        if suspect in healthy and suspect is not None and is_failing(suspect.outcomes, usual_error_rate(peers)):
            suspect.failing = True
            self._put_off(suspect)
        elif shut_out := [member for member in self.members if member.failing]:
            usual = usual_error_rate([member.outcomes for member in healthy])
            for member in shut_out:
                member.failing = is_failing(member.outcomes, usual)
        self._list_outliers()

    def _review_paces(self) -> None:
        members = self.members
        self._until_review = 4 * len(members)
        for member, weight in zip(
            members, weights([m.pace for m in members], [m.weight for m in members]), strict=True
        ):
            if weight > 1 and member.weight == 1:
                self._put_off(member)
            member.weight = weight
        self._list_outliers()

    def _list_outliers(self) -> None:
        self._outliers = [member for member in self.members if member.failing or member.weight > 1]


def _cheapest(members: Sequence[C], avoid: Collection[C]) -> tuple[C, float]:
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
