"""The interface through which the engine uses a pool, and `Pins`, the replicas that one execution keeps to.

`_pool` implements the protocols. A *lease* is a hold on a replica: the pool does not finish removing a replica until
all of its leases have been released.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

from .._wire.failures import Failure
from .deployments.endpoint import Callee, Endpoint
from .stalls import Stalls


class Replica(Protocol):
    """One actor, as a member of one pool."""

    endpoint: Endpoint
    wire_id: int
    """The replica's number in messages."""
    leases: int
    """How many leases there are on the replica. Whoever holds one may take another by incrementing this count."""

    def try_to_lease(self) -> bool:
        """Take a lease unless the replica has begun to leave its pool, and return whether one was taken."""

    def release_lease(self) -> None: ...

    def note_failure(self, key: int | None) -> None:
        """Record that a node raised on this replica. `key` is the digest of the key that chose the replica, if any."""

    def note_end(self, key: int | None, finished: bool, slowness: float | None) -> None:
        """Record that an attempt has `finished` on this replica, or else was cancelled.

        `slowness` comes from `Pace.compare`, and is `None` if the attempt was not timed.
        """


class NoReplica(Exception):
    """A pool cannot choose a replica at present. Its `failure` says whether waiting would help."""

    def __init__(self, pool: ReplicaSet) -> None:
        self.pool = pool


class ReplicaSet(Protocol):
    """A pool: a `Callee` whose `pooled` is true."""

    stalls: Stalls
    """The attempts that are waiting until the pool can choose."""

    @property
    def members(self) -> Sequence[Replica]:
        """All the replicas, including those that are joining or leaving."""

    @property
    def failure(self) -> Failure | None: ...

    def healthy(self) -> Sequence[Replica]:
        """Return the serving replicas that are up, and neither failing nor slow."""

    def review_stalls(self) -> None:
        """End the `stalls` if the pool can choose, or never will. Otherwise have a replica started."""

    def acquire_lease(self, avoid: Collection[Replica], key: int | None) -> Replica:
        """Choose a replica and lease it: the replica of `key` if there is a key, else preferably not one in `avoid`.

        Raise `NoReplica` if there is none to choose.
        """

    def acquire_twin_lease(self, other: Replica) -> Replica | None:
        """Lease this pool's member for the same actor as `other`, a member of another pool. There may be none."""

    def is_like(self, other: Callee) -> bool: ...


class Pins:
    """The replicas that all the runners of one execution share: one for each pool, and one for each key on a pool.

    Only an execution that runs as several subgraphs needs pins. Each pin holds a lease on its replica.
    """

    __slots__ = ("_pinned", "in_flight", "used", "with_actors")

    def __init__(self, with_actors: bool) -> None:
        self.with_actors = with_actors
        """Whether the execution is also tied to the actors that are in no pool, as an attempt at a fixed graph is."""
        self._pinned: dict[tuple[ReplicaSet, int | None], Replica] = {}
        self.in_flight: Counter[Replica] = Counter()
        """How many of the execution's attempts are in flight on each pinned replica."""
        self.used: dict[Endpoint, str] = {}
        """For each actor on which an ended attempt may have left state: the incarnation that has the state."""

    def has_lost(self, endpoint: Endpoint) -> bool:
        """Return whether some of the execution's state was in an incarnation of this actor that has ended."""
        incarnation = self.used.get(endpoint)
        return incarnation is not None and (endpoint.address is None or endpoint.address.incarnation != incarnation)

    def of(self, pool: ReplicaSet, key: int | None = None) -> Replica | None:
        """Return the replica that is pinned for a pool's nodes that have this key, or none."""
        return self._pinned.get((pool, key))

    def restore(self, pool: ReplicaSet, key: int | None, replica: Replica) -> None:
        """Pin a replica on which the execution has left state, unless it is down or leaving, or another is pinned."""
        address = replica.endpoint.address
        if address is not None and (pool, key) not in self._pinned and replica.try_to_lease():
            self._pinned[pool, key] = replica
            self.used.setdefault(replica.endpoint, address.incarnation)

    def holds(self, replica: Replica) -> bool:
        return replica in self._pinned.values()

    def acquire_lease(self, pool: ReplicaSet, avoid: Collection[Replica], key: int | None) -> Replica:
        """Take one more lease on the replica that is pinned for a pool and a key, first choosing one if need be."""
        if (replica := self._pinned.get((pool, key))) is None:
            replica = self._pinned[pool, key] = pool.acquire_lease(avoid, key)
        replica.leases += 1
        return replica

    def move(self, pool: ReplicaSet, old: Replica, new: Replica) -> None:
        """Pin a pool's nodes that have no key to another replica, along with the one attempt that is in flight."""
        self._pinned[pool, None] = new
        new.leases += 1
        self.in_flight[old] -= 1
        self.in_flight[new] += 1
        old.release_lease()

    def leave(self, pool: ReplicaSet, key: int | None, replica: Replica) -> None:
        """Unpin a replica, unless another runner has done so already."""
        if self._pinned.get((pool, key)) is replica:
            del self._pinned[pool, key]
            replica.release_lease()

    def release(self) -> None:
        while self._pinned:
            self._pinned.popitem()[1].release_lease()
