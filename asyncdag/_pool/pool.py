"""`Pool`: the replicas of one actor class that are used as one, as one process sees them."""

from __future__ import annotations

import concurrent.futures
import itertools
import secrets
import threading
import time
import weakref
from collections.abc import Collection, Container, Hashable, Sequence
from typing import NamedTuple, Protocol, cast

import anyio

from .._engine.admission import Admission
from .._engine.deployments.endpoint import Callee, Endpoint
from .._engine.replicas import NoReplica, ReplicaSet
from .._engine.stalls import Stalls
from .._interfaces import ActorRef
from .._plan.specs import ActorSpec
from .._runtime.limiter import Limiter
from .._transport import service
from .._wire.failures import Cause, Failure
from .demand import Demand
from .directory import Copies, Membership
from .gate import StickyGate
from .member import Member
from .router import Router
from .sticky import StickyLog

_ROOM_SECONDS, _ROOM_ANSWERS = 0.5, 5
"""How often `started` asks whether the cluster has room for a replica, and how many refusals in a row it believes.

One is not enough: while Ray is starting an actor's process, the resources that it has set aside for that actor look
taken.
"""


class PoolOrigin(NamedTuple):
    """What a pool and all of its copies have in common."""

    id: str
    maker: str
    """The process that made the pool, which alone may change it."""
    first: Hashable
    """The keys of the replicas with which the pool was made."""
    spec: ActorSpec


class AutoscalerLike(Protocol):
    """What a pool needs of its `Autoscaler`. Any thread may call these methods."""

    def wake(self) -> None:
        """Measure the load at once, because calls are waiting for a replica."""

    def cancel_starts(self) -> None:
        """Cancel the replicas that are still starting."""


class SubscriberLike(Protocol):
    """What a pool needs of its `Subscriber`, which documents the members."""

    directory: ActorRef
    copies: Copies

    def report_again(self) -> None: ...

    def report_demand(self) -> None: ...

    async def confirm(self, membership: Membership, removed: str | None) -> None: ...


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

    subscriber: SubscriberLike | None = None
    """Keeps the pool in step with its directory. It is `None` until the pool has been shared with another process."""
    stopped = False
    """Whether the user has stopped the pool, after which it takes no new replica."""
    autoscaler: AutoscalerLike | None = None
    """In the maker: the pool's autoscaler, while it has one."""
    relaying: concurrent.futures.Future[None] | None = None
    """Done when the ordered `.remote()` calls that this process has sent by way of the directory have finished."""
    sticky: StickyLog | None = None
    """In the maker: the record of the sticky broadcasts, once there has been one."""

    def __init__(self, origin: PoolOrigin, replicas: Sequence[Endpoint], made: Container[Endpoint]) -> None:
        super().__init__(origin.id, origin.spec, secrets.token_hex(8))
        self.origin = origin
        self.version = 0
        """The version of the membership, which is 0 until the first change."""
        self.is_sticky = self.is_autoscaled = False
        self.start_failure: Failure | None = None
        """`Membership` documents this attribute, `is_sticky` and `is_autoscaled`."""
        self.lock = threading.RLock()
        self.reshaping = Limiter(1)
        """Held throughout a rolling `replace`, and for each step of an autoscaler, so that the two do not overlap."""
        self.members: Sequence[Member] = ()
        """Includes the members that are joining or draining. Each change makes a new list, so reading needs no lock."""
        self.stalls = Stalls()
        self._demand = Demand()
        self._wire_ids = itertools.count()
        self.router: Router[Member] = Router((), time.monotonic)
        self.router.set_members([self.enlist(replica, made=replica in made) for replica in replicas])

    @property
    def replicas(self) -> Sequence[Endpoint]:
        return [member.endpoint for member in self.members]

    @property
    def serving(self) -> Sequence[Endpoint]:
        return [member.endpoint for member in self.router.members]

    def numbered(self) -> list[tuple[int | None, Endpoint]]:
        return [(member.number, member.endpoint) for member in self.members]

    def is_like(self, other: Callee) -> bool:
        """Two pools that were made of the same actors are alike, until either of them changes."""
        unchanged = isinstance(other, Pool) and not (self.version or other.version)
        return other is self or (unchanged and other.likeness == self.likeness)

    @property
    def likeness(self) -> Hashable:
        return self.origin.first

    @property
    def is_own(self) -> bool:
        """Whether this process is the pool's maker. A maker that has dropped its sticky broadcasts no longer counts."""
        return self.origin.maker == service.PROCESS and (self.sticky is not None or not self.is_sticky)

    def _has_live_replica(self) -> bool:
        return any(member.endpoint.death is None for member in self.router.members)

    @property
    def is_vacant(self) -> bool:
        return self.is_autoscaled and not self._has_live_replica()

    @property
    def failure(self) -> Failure | None:
        if self.catching_up is not None or self._has_live_replica():
            return None
        if self.is_autoscaled:
            return self.start_failure
        empty = f"This pool of {self.spec.name} has no replica, and no autoscaler to start one. Add a replica."
        return next((member.endpoint.death for member in self.router.members), Failure(Cause.DIED, empty))

    async def started(self) -> Sequence[Endpoint]:
        """Wait until each serving replica is up or dead, and return those that were not waited for.

        The pool does not wait for a replica for which the cluster has no room, provided that another one is up.
        """
        denials = dict.fromkeys(self.router.members, 0)
        while starting := [one for one, count in denials.items() if one.state == "starting" and count < _ROOM_ANSWERS]:
            for member in starting:
                member.endpoint.locating()
            with anyio.move_on_after(_ROOM_SECONDS):
                await starting[0].endpoint.started()
                continue
            if any(replica.address for replica in self.serving):
                for member in starting:
                    lack = await service.wait(service.spawn(member.endpoint.ref.why_unplaced()))
                    denials[member] = denials[member] + 1 if lack else 0
        return [member.endpoint for member in denials if member.state == "starting"]

    # Choosing

    def acquire_lease(self, avoid: Collection[Member] = (), key: int | None = None) -> Member:
        """Choose a replica and lease it. Its removal does not finish until `Member.release_lease` has been called."""
        self._demand.choices += 1
        while self.catching_up is None and (member := self.router.choose(avoid, key)) is not None:
            if member.endpoint.death is not None and self.is_autoscaled:
                break
            if member.try_to_lease():
                return member
        # A retry that has nowhere else to go stays on a draining replica, which may be waiting for this very execution.
        for member in avoid:
            if member.draining and member.leases and member.endpoint.death is None and member in self.members:
                member.leases += 1
                return member
        raise NoReplica(cast(ReplicaSet, self))

    def healthy(self) -> list[Member]:
        return [member for member in self.router.members if member.weight == 1 and member.state == "ready"]

    def review_stalls(self) -> None:
        if self.catching_up is not None:
            return
        if not self.is_vacant or self.start_failure is not None:
            self.stalls.end_all()
        elif (autoscaler := self.autoscaler) is not None:
            autoscaler.wake()
        elif self.subscriber is not None:
            self.subscriber.report_demand()

    def acquire_twin_lease(self, other: Member) -> Member | None:
        """Lease this pool's serving member for the same actor as `other`, a member of another pool, if there is one."""
        with self.lock:
            for member in self.router.members:
                if member.endpoint.key == other.endpoint.key:
                    member.leases += 1
                    return member
        return None

    # Load

    def note_graph(self, admission: Admission) -> None:
        self._demand.add_graph(admission)

    def demand(self) -> float:
        """Return how many calls this process has for the pool that the replicas cannot see. See `Demand`."""
        # A sticky broadcast takes no lease until the replicas have started.
        is_broadcasting = self.sticky is not None and not self.sticky.broadcasting.free
        is_in_use = is_broadcasting or any(member.leases for member in self.members)
        return self._demand.sample(time.monotonic(), len(self.stalls.attempts()), is_in_use)

    # Changes

    def set_autoscaler(self, autoscaler: AutoscalerLike | None, start_failure: Failure | None = None) -> None:
        """Set or clear the autoscaler, and tell every process whether calls should wait when the pool has no
        replica."""
        with self.lock:
            self.autoscaler, self.start_failure = autoscaler, start_failure
            self.is_autoscaled = autoscaler is not None and not self.stopped
            self.announce()

    def stop(self) -> None:
        """Refuse new replicas from now on."""
        self.stopped = True
        if self.autoscaler is not None:
            self.set_autoscaler(self.autoscaler)

    def make_sticky(self) -> StickyLog:
        """Return the record of the sticky broadcasts. The first time, also give every replica a keeper and a gate."""
        with self.lock:
            if self.sticky is None:
                self.sticky, self.is_sticky = StickyLog(self.origin.id), True
                weakref.finalize(self, self.sticky.close).atexit = False
                for member in self.members:
                    self.sticky.keep(member.endpoint, on_trial=False)
                    member.add_gate(StickyGate(self.origin.id, None))
                self.announce()
            return self.sticky

    def enlist(self, replica: Endpoint, *, made: bool) -> Member:
        """Add a member to `members`. It gets no work until the next `announce`."""
        taken = {member.number for member in self.members}
        number = next(free for free in itertools.count() if free not in taken)
        member = Member(replica, next(self._wire_ids), number, made=made)
        # The reference is weak, since a reference cycle would keep the actors alive until the next collection.
        member.router = weakref.proxy(self.router)
        self.members = [*self.members, member]
        if self.sticky is not None:
            self.sticky.keep(replica, on_trial=True)
            member.add_gate(StickyGate(self.origin.id, None))
        return member

    def delist(self, member: Member) -> None:
        with self.lock:
            self.members = [other for other in self.members if other is not member]
            member.gate = None
            if self.sticky is not None:
                service.start(self._release_keeper(self.sticky, member))

    async def _release_keeper(self, sticky: StickyLog, member: Member) -> None:
        """End a former member's keeper, once no process has work on it that may have to wait through a restart."""
        actor = member.endpoint.ref.id
        if member.draining and self.subscriber is not None:
            await self.subscriber.confirm(self.membership(), actor)
        with self.lock:
            if member.endpoint.key not in [replica.key for replica in self.replicas]:
                sticky.release(actor)

    def announce(self, leaving: Collection[Member] = (), version: int | None = None) -> None:
        """Put a change into effect: route to the members that have joined, and begin to drain those that are `leaving`.

        A copy passes the maker's `version`, and the maker counts up by one. The caller must hold `lock`.
        """
        self.router.set_members([m for m in self.members if not (m.joining or m.draining or m in leaving)])
        self.version = self.version + 1 if version is None else version
        for member in leaving:
            member.draining = True
            service.start(self._drain(member))
        self.review_stalls()
        if self.subscriber is not None:
            self.subscriber.report_again()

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
            if self.subscriber is not None:
                self.subscriber.report_again()

    async def confirm(self, removed: Member | None = None) -> None:
        """Wait until every process has the current membership, and has finished its work on the `removed` member."""
        if removed is not None:
            await service.wait(removed.gone)
        if self.subscriber is not None:
            await self.subscriber.confirm(self.membership(), removed.endpoint.ref.id if removed else None)

    def membership(self) -> Membership:
        with self.lock:
            refs = [member.endpoint.ref for member in self.router.members]
            return Membership(self.version, refs, self.is_sticky, self.is_autoscaled, self.start_failure)
