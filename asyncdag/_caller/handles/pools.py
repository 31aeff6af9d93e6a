"""Replicas of one actor class, used as one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..._actor.limits import UNLIMITED
from ..deployments.endpoints import Callee, Endpoint


class Pool(Callee):
    pooled = True

    def __init__(self, replicas: list[Endpoint]) -> None:
        serial = f"pool of {' '.join(replica.serial for replica in replicas)}"
        super().__init__(tuple(replica.key for replica in replicas), replicas[0].spec, serial)
        self._replicas = replicas
        self._turns = itertools.count()
        for replica in replicas:
            same_loops = replica.spec.limits.keys() == self.spec.limits.keys()
            if replica.spec.methods != self.spec.methods or not same_loops:
                raise ValueError(
                    "The replicas of a pool must have the same methods and concurrency groups, "
                    f"but one {self.spec.name} and one {replica.spec.name} differ."
                )

    @property
    def replicas(self) -> Sequence[Endpoint]:
        return self._replicas

    def pick(self, previous: int | None) -> int:
        """Choose the least busy live replica. A later attempt stays where its finished nodes' outputs are."""
        replicas = self._replicas
        if previous is not None and replicas[previous].address is not None and not replicas[previous].suspect:
            return previous
        loads = [
            replica.busy if replica.address and not replica.suspect else _handicap(replica) for replica in replicas
        ]
        first = next(self._turns) % len(loads)  # so that ties go round
        return (first + (loads[first:] + loads[:first]).index(min(loads))) % len(loads)


def _handicap(replica: Endpoint) -> int:
    """Return a load that puts a replica behind all that are serving, and a dead one last."""
    if replica.death is not None:
        return 2 * UNLIMITED + replica.busy
    if replica.address is None:
        replica.locating()
    return UNLIMITED + replica.busy
