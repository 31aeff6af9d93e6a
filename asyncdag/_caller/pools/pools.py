"""Replicas of one actor class, used as one."""

from __future__ import annotations

import concurrent.futures
import itertools
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Container, Hashable, Sequence
from typing import NamedTuple

from ..._actor.limits import Limiter
from ..._graph.specs import ActorSpec
from ..._interfaces import ActorRef, Backend
from ..._parts import parts
from ..._routing.routers import Router
from ..._transport import service
from ..._weak import WeakTable
from ..deployments.endpoints import Callee, Endpoint, Endpoints
from .directory import Directories, Report, Roster
from .following import Following
from .members import Member

_LINGER_SECONDS = 1.0
"""How long a new copy is kept, so that a pool which comes with every call need not catch up each time."""


class Origin(NamedTuple):
    """What a pool's copies have in common."""

    id: str
    maker: str
    first: Hashable
    """The keys of the members that it was made with."""


class Pools(WeakTable[str, "Pool"]):
    """One session's, by id. A copy that reaches a process which has the pool is that same pool."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()

    def make(self, replicas: Sequence[Endpoint], made: Container[Endpoint]) -> Pool:
        for replica in replicas:
            check_alike(replicas[0].spec, replica.spec)
        origin = Origin(secrets.token_hex(8), service.PROCESS, tuple(replica.key for replica in replicas))
        pool = self[origin.id] = Pool(origin, replicas, made, 0)
        return pool

    def revive(self, origin: Origin, roster: Roster, directory: ActorRef | None) -> Pool:
        with self._lock:
            if (pool := self.get(origin.id)) is None:
                pool = Pool(origin, [parts[Endpoints].of(ref) for ref in roster.refs], (), roster.version)
                if directory is not None:
                    pool.catching_up = concurrent.futures.Future()
                    pool.following = Following(pool, origin.id, directory)
                    service.call_later(_LINGER_SECONDS, id, pool)
                self[origin.id] = pool
            return pool


def check_alike(one: ActorSpec, other: ActorSpec) -> None:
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
    pooled = True

    following: Following | None = None
    stopped = False
    cancel_starts: Callable[[], object] | None = None
    """Its autoscaler's, if it has one."""

    def __init__(self, origin: Origin, replicas: Sequence[Endpoint], made: Container[Endpoint], version: int) -> None:
        super().__init__(origin.id, replicas[0].spec, secrets.token_hex(8))
        self.origin = origin
        self.version = version
        self.lock = threading.RLock()
        self.reshaping = Limiter(1)
        """Is held for a roll, and for each step of an autoscaler."""
        self.members: Sequence[Member] = ()
        """Those that are joining or draining too. It is replaced at each change."""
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
        unchanged = isinstance(other, Pool) and not (self.version or other.version)
        return other is self or (unchanged and other.likeness == self.likeness)

    @property
    def likeness(self) -> Hashable:
        return self.origin.first

    def claim(self, previous: Member | None = None, avoid: Collection[Member] = (), key: int | None = None) -> Member:
        """Choose a replica, which is not removed before `unclaim`. The caller still has its claim on `previous`."""
        while True:
            member = self.router.choose(previous, avoid, key)
            member.claims += 1
            if not member.draining or member is previous:  # in this order, so one of two threads sees the other
                return member
            member.unclaim()

    def claim_same(self, other: Member) -> Member | None:
        """Claim its member for the actor that is another pool's."""
        with self.lock:
            for member in self.router.members:
                if member.endpoint.key == other.endpoint.key:
                    member.claims += 1
                    return member
        return None

    # Changes

    def enlist(self, replica: Endpoint, *, made: bool) -> Member:
        """Make a member, which gets no work before the next `announce`."""
        taken = {member.position for member in self.members}
        position = next(number for number in itertools.count() if number not in taken)
        member = Member(replica, next(self._slots), position, made=made)
        member.router = weakref.proxy(self.router)  # a cycle would keep the actors alive until the next collection
        self.members = [*self.members, member]
        return member

    def delist(self, member: Member) -> None:
        with self.lock:
            self.members = [other for other in self.members if other is not member]

    def announce(self, leaving: Collection[Member] = (), version: int | None = None) -> None:
        """Route to the members that have joined, but for those that are leaving. The caller holds the lock."""
        self.router.set_members([m for m in self.members if not (m.joining or m.draining or m in leaving)])
        self.version = self.version + 1 if version is None else version
        for member in leaving:
            member.draining = True
            service.start(self._drain(member))
        if self.following is not None:
            self.following.report_again()

    async def _drain(self, member: Member) -> None:
        try:
            if member.claims:
                await service.wait(member.unclaimed)
            await member.endpoint.ref.finish_submitted()
        finally:
            self.delist(member)
            member.endpoint.left_a_pool()
            service.resolve(member.gone, None)
            if self.following is not None:
                self.following.report_again()

    async def confirm(self, removed: Member | None = None) -> None:
        """Wait until every process has the members as they are, and has finished with one that was removed."""
        if removed is not None:
            await service.wait(removed.gone)
        if self.following is not None:
            await self.following.confirm(self.roster(), removed.endpoint.ref.id if removed else None)

    # Copies

    def roster(self) -> Roster:
        with self.lock:
            return Roster(self.version, [member.endpoint.ref for member in self.router.members])

    def share(self) -> tuple[Origin, Roster, ActorRef | None]:
        """Return what makes a copy. It may block, to start the directory."""
        if self.following is None and not parts[Backend].is_one_process:
            directory = parts[Directories].own()
            with self.lock:
                self.following = self.following or Following(self, self.origin.id, directory)
        return self.origin, self.roster(), self.following.directory if self.following else None

    def report(self, number: int) -> Report:
        with self.lock:
            return Report(number, self.roster(), frozenset(m.endpoint.ref.id for m in self.members if m.draining))

    def adopt(self, roster: Roster) -> None:
        with self.lock:
            if roster.version > self.version:
                staying = {member.endpoint.ref.id: member for member in self.router.members}
                for ref in roster.refs:
                    if staying.pop(ref.id, None) is None:
                        self.enlist(parts[Endpoints].of(ref), made=False).endpoint.locating()
                self.announce(staying.values(), roster.version)

    def caught_up(self) -> None:
        if (waiting := self.catching_up) is not None:
            self.catching_up = None
            service.resolve(waiting, None)
