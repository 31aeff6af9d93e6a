"""Replicas of one actor class, used as one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from ..deployments.endpoints import Endpoint, close_runners

if TYPE_CHECKING:
    from ..executions.executors import Runner


class Pool:
    pooled = True

    def __init__(self, replicas: list[Endpoint]) -> None:
        self.replicas = replicas
        self.spec = replicas[0].spec
        self.key: Hashable = tuple(replica.key for replica in replicas)
        self.runners: dict[Any, Runner] = {}
        self._turns = itertools.count()
        weakref.finalize(self, close_runners, self.runners).atexit = False
        for replica in replicas:
            same_loops = replica.spec.limits.keys() == self.spec.limits.keys()
            if replica.spec.methods != self.spec.methods or not same_loops:
                raise ValueError(
                    "The replicas of a pool must have the same methods and concurrency groups, "
                    f"but one {self.spec.name} and one {replica.spec.name} differ."
                )

    def pick(self, previous: Endpoint | None) -> Endpoint:
        """Choose the least busy live replica. A later attempt stays where its finished nodes' outputs are."""
        if previous is not None and previous.address is not None and not previous.suspect:
            return previous
        first = next(self._turns) % len(self.replicas)  # so that ties go round
        return min(self.replicas[first:] + self.replicas[:first], key=_unfitness)


def _unfitness(replica: Endpoint) -> tuple[bool, bool, int]:
    if replica.address is None and replica.death is None:
        replica.locating()
    return replica.death is not None, replica.address is None or replica.suspect, replica.busy
