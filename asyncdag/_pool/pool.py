"""`Pool`, the replicas of one actor class that are used as one, and `Pools`, the session's table of pools."""

from __future__ import annotations

import concurrent.futures
import itertools
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Container, Hashable, Sequence
from typing import NamedTuple

from .._engine.deployments.endpoint import Callee, Endpoint, Endpoints
from .._interfaces import ActorRef, Backend
from .._parts import parts
from .._plan.specs import ActorSpec
from .._runtime.limiter import Limiter
from .._transport import service
from .._weak import WeakTable
from .directory import Directories, FollowerReport, Membership
from .follower import Follower
from .member import Member
from .router import Router

_LINGER_SECONDS = 1.0
"""How long a new copy is kept alive, so that a pool which is passed with every call need not catch up each time."""


class PoolOrigin(NamedTuple):
    """What a pool and all of its copies have in common."""

    id: str
    maker: str
    """The process that made the pool, which alone may change it."""
    first: Hashable
    """The keys of the replicas with which the pool was made."""


class Pools(WeakTable[str, "Pool"]):
    """The session's pools, by id. Unpickling a pool in a process that already has it gives the same object."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()

    def make(self, replicas: Sequence[Endpoint], made: Container[Endpoint]) -> Pool:
        """Make a new pool. `made` has the replicas that leaving the pool's `async with` block is to stop."""
        for replica in replicas:
            check_alike(replicas[0].spec, replica.spec)
        origin = PoolOrigin(secrets.token_hex(8), service.PROCESS, tuple(replica.key for replica in replicas))
        pool = self[origin.id] = Pool(origin, replicas, made, 0)
        return pool

    def revive(self, origin: PoolOrigin, membership: Membership, directory: ActorRef | None) -> Pool:
        """Return the pool for one that is being unpickled. If this process lacks it, make a copy that follows it."""
        with self._lock:
            if (pool := self.get(origin.id)) is None:
                pool = Pool(origin, [parts[Endpoints].of(ref) for ref in membership.refs], (), membership.version)
                if directory is not None:
                    pool.catching_up = concurrent.futures.Future()
                    pool.follower = Follower(pool, origin.id, directory)
                    # The timer does nothing but keep the pool alive.
                    service.call_later(_LINGER_SECONDS, id, pool)
                self[origin.id] = pool
            return pool


def check_alike(one: ActorSpec, other: ActorSpec) -> None:
    """Raise `ValueError` unless actors with these two specs can be replicas of one pool."""
    if one.ranks != other.ranks:
        kinds = [f"a mesh of {spec.ranks}" if spec.ranks else "no mesh" for spec in (one, other)]
        raise ValueError(f"The replicas of a pool must have as many ranks, but one is {kinds[0]} and one {kinds[1]}.")
    names = sorted(name for name in {*one.methods, *other.methods} if one.methods.get(name) != other.methods.get(name))
    if names or one.limits.keys() != other.limits.keys():
        raise ValueError(
            "The replicas of a pool must have the same methods and concurrency groups, "
            f"but one {one.name} and one {other.name} differ in {', '.join(names) or 'their groups'}."
        )


class Pool(Callee):
    """One process's view of a pool: the maker's own, or a copy. Any thread may use it.

    `members` has every member, and `router.members` only those that are serving. `lock` guards changes to both.
    """

    pooled = True

    follower: Follower | None = None
    """Keeps the pool in step with its directory. It is `None` until the pool has been shared with another process."""
    stopped = False
    """Whether the user has stopped or killed the pool, after which it takes no new replica."""
    cancel_starts: Callable[[], object] | None = None
    """While the pool has an autoscaler: cancels the starts of the replicas that the autoscaler is adding."""

    def __init__(
        self, origin: PoolOrigin, replicas: Sequence[Endpoint], made: Container[Endpoint], version: int
    ) -> None:
        super().__init__(origin.id, replicas[0].spec, secrets.token_hex(8))
        self.origin = origin
        self.version = version
        """The version of the membership, which is 0 until the first change."""
        self.lock = threading.RLock()
        self.reshaping = Limiter(1)
        """Held throughout a rolling `replace`, and for each step of an autoscaler, so that the two do not overlap."""
        self.members: Sequence[Member] = ()
        """Includes the members that are joining or draining. Each change makes a new list, so reading needs no lock."""
        self._slots = itertools.count()
        self.router: Router[Member] = Router((), time.monotonic)
        self.router.set_members([self.enlist(replica, made=replica in made) for replica in replicas])

    @property
    def replicas(self) -> Sequence[Endpoint]:
        return [member.endpoint for member in self.members]

    @property
    def serving(self) -> Sequence[Endpoint]:
        return [member.endpoint for member in self.router.members]

    def numbered(self) -> list[tuple[int | None, Endpoint]]:
        return [(member.position, member.endpoint) for member in self.members]

    def is_like(self, other: Callee) -> bool:
        """Two pools that were made of the same actors are alike, until either of them changes."""
        unchanged = isinstance(other, Pool) and not (self.version or other.version)
        return other is self or (unchanged and other.likeness == self.likeness)

    @property
    def likeness(self) -> Hashable:
        return self.origin.first

    def acquire_lease(self, avoid: Collection[Member] = (), key: int | None = None) -> Member:
        """Choose a replica and lease it. Its removal does not finish until `Member.release_lease` has been called."""
        while True:
            member = self.router.choose(avoid, key)
            member.leases += 1
            # Lease first and check second. A removal does the reverse, so one of the two threads sees the other.
            if not member.draining:
                return member
            member.release_lease()

    def acquire_twin_lease(self, other: Member) -> Member | None:
        """Lease this pool's serving member for the same actor as `other`, a member of another pool, if there is one."""
        with self.lock:
            for member in self.router.members:
                if member.endpoint.key == other.endpoint.key:
                    member.leases += 1
                    return member
        return None

    # Changes

    def enlist(self, replica: Endpoint, *, made: bool) -> Member:
        """Add a member to `members`. It gets no work until the next `announce`."""
        taken = {member.position for member in self.members}
        position = next(number for number in itertools.count() if number not in taken)
        member = Member(replica, next(self._slots), position, made=made)
        # The reference is weak, since a reference cycle would keep the actors alive until the next collection.
        member.router = weakref.proxy(self.router)
        self.members = [*self.members, member]
        return member

    def delist(self, member: Member) -> None:
        with self.lock:
            self.members = [other for other in self.members if other is not member]

    def announce(self, leaving: Collection[Member] = (), version: int | None = None) -> None:
        """Put a change into effect: route to the members that have joined, and begin to drain those that are `leaving`.

        A copy passes the maker's `version`, and the maker counts up by one. The caller must hold `lock`.
        """
        self.router.set_members([m for m in self.members if not (m.joining or m.draining or m in leaving)])
        self.version = self.version + 1 if version is None else version
        for member in leaving:
            member.draining = True
            service.start(self._drain(member))
        if self.follower is not None:
            self.follower.report_again()

    async def _drain(self, member: Member) -> None:
        """Drop a member once it has no leases, and this process's `.remote()` calls to it have finished."""
        try:
            if member.leases:
                await service.wait(member.leases_released)
            await member.endpoint.ref.finish_submitted()
        finally:
            self.delist(member)
            member.endpoint.left_a_pool()
            service.resolve(member.gone, None)
            if self.follower is not None:
                self.follower.report_again()

    async def confirm(self, removed: Member | None = None) -> None:
        """Wait until every process has the current membership, and has finished its work on the `removed` member."""
        if removed is not None:
            await service.wait(removed.gone)
        if self.follower is not None:
            await self.follower.confirm(self.membership(), removed.endpoint.ref.id if removed else None)

    # Copies

    def membership(self) -> Membership:
        with self.lock:
            return Membership(self.version, [member.endpoint.ref for member in self.router.members])

    def share(self) -> tuple[PoolOrigin, Membership, ActorRef | None]:
        """Return the arguments of `Pools.revive`, for pickling. This may block while it starts the directory."""
        if self.follower is None and not parts[Backend].is_one_process:
            directory = parts[Directories].own()
            with self.lock:
                self.follower = self.follower or Follower(self, self.origin.id, directory)
        return self.origin, self.membership(), self.follower.directory if self.follower else None

    def report(self, number: int) -> FollowerReport:
        """Return what this process tells the directory in its next poll."""
        with self.lock:
            return FollowerReport(
                number, self.membership(), frozenset(m.endpoint.ref.id for m in self.members if m.draining)
            )

    def adopt(self, membership: Membership) -> None:
        """Take over a membership from the directory, if it is newer than this process's."""
        with self.lock:
            if membership.version > self.version:
                staying = {member.endpoint.ref.id: member for member in self.router.members}
                for ref in membership.refs:
                    if staying.pop(ref.id, None) is None:
                        self.enlist(parts[Endpoints].of(ref), made=False).endpoint.locating()
                self.announce(staying.values(), membership.version)

    def caught_up(self) -> None:
        """Let a new copy start choosing replicas."""
        if (waiting := self.catching_up) is not None:
            self.catching_up = None
            service.resolve(waiting, None)
