"""`Subscriber`, which keeps one process's view of a pool in step with the directory."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import secrets
import weakref

import anyio

from .._engine.deployments.endpoint import Endpoint, Endpoints
from .._interfaces import ActorRef, Gone
from .._parts import parts
from .._transport import service
from .directory import Copies, Membership, SubscriberReport, confirm, exchange, leave
from .gate import StickyGate
from .member import Member
from .pool import Pool

_PATIENCE_SECONDS = 10.0
"""How long a new copy waits for the directory, before it uses the membership that it was pickled with."""


def take_over(pool: Pool, membership: Membership, directory: ActorRef | None) -> list[tuple[Member, str]]:
    """Put the maker's membership into effect in a copy.

    Return the members that this process had located before they got their gates, each with the incarnation that it
    found. Such an incarnation may have just started, and lack the sticky broadcasts.
    """
    with pool.lock:
        staying = {member.endpoint.ref.id: member for member in pool.router.members}
        for ref in membership.refs:
            if staying.pop(ref.id, None) is None:
                pool.enlist(parts[Endpoints].of(ref), made=False)
        pool.is_sticky, pool.start_failure = membership.is_sticky, membership.start_failure
        # The maker unpickles a copy of its own pool only if the original has been collected. An autoscaler would have
        # kept the original alive, so there is no autoscaler any more.
        pool.is_autoscaled = membership.is_autoscaled and not pool.is_own
        ungated = [member for member in pool.members if membership.is_sticky and member.gate is None]
        located = [(member, member.add_gate(StickyGate(pool.origin.id, directory))) for member in ungated]
        pool.announce(staying.values(), membership.version)
    return [(member, address.incarnation) for member, address in located if address is not None]


class Subscriber:
    """Long-polls the directory for one pool, until the pool has been collected or the directory is gone.

    A subscriber runs on the service loop, so it keeps polling while users' loops are blocked. It normally refers to the
    pool only weakly. But it keeps the maker's pool alive while copies exist that need the pool's sticky broadcasts.
    """

    def __init__(self, pool: Pool, directory: ActorRef, pickled: Membership | None = None) -> None:
        """Become the pool's subscriber. A new copy passes the membership that it was `pickled` with."""
        self.directory = directory
        self.copies = Copies()
        """In the maker: what the directory has last said of the other processes that have the pool."""
        self._pool = weakref.ref(pool)
        self._pinned: Pool | None = None
        self._id = pool.origin.id
        self._name = secrets.token_hex(8)
        self._poll: anyio.CancelScope | None = None
        self._reported_demand = 0.0
        self._unknowns: set[object] = set()
        """What a copy has yet to find out before it may choose a replica. Until this is empty, it is `catching_up`.

        The class `Membership` stands for the directory's first answer, a `StickyGate` for a gate that is being checked,
        and the subscriber itself for a `_take_over` that is in progress.
        """
        if pickled is not None:
            self._hold(pool, Membership)
            self._take_over(pool, pickled)
            service.call_later(_PATIENCE_SECONDS, _stop_waiting, weakref.ref(self))
        pool.subscriber = self
        weakref.finalize(pool, self.report_again).atexit = False
        service.start(self._follow())

    def report_again(self) -> None:
        """Cancel the open poll, so that a new one brings a fresh report. Any thread or finaliser may call this."""
        service.post(service.loop(), self._end_poll)

    def report_demand(self) -> None:
        """Tell the maker at once that calls are waiting for a replica, unless the latest poll has said so."""
        if self._reported_demand < 1:
            self.report_again()

    def _end_poll(self) -> None:
        if self._poll is not None:
            self._poll.cancel()

    async def confirm(self, membership: Membership, removed: str | None) -> None:
        """Wait until every process has this membership, and has no more work on the `removed` actor."""
        with contextlib.suppress(Gone):
            await self.directory.ask(confirm, self._id, membership, removed, patient=True)

    async def _follow(self) -> None:
        service.tickers().add(self._check_demand)
        try:
            await self._exchange()
            await self.directory.ask(leave, self._id, self._name)
        except Gone:
            self._lose_maker()
        finally:
            service.tickers().discard(self._check_demand)
            self._pinned = None
            self.note_known(Membership)

    async def _exchange(self) -> None:
        """Poll until the pool has been collected. Raise `Gone` if the directory is dead for good.

        The first poll is answered at once, and so is the first after the directory has died. The others are long polls.
        """
        waits = False
        for number in itertools.count():
            if (report := self._report(number)) is None:
                return
            with anyio.CancelScope() as self._poll:
                try:
                    # Only a short poll is `patient` and waits through restarts, because a patient control call keeps
                    # asking Ray for the actor's state.
                    news = await self.directory.ask(exchange, self._id, self._name, report, waits, patient=not waits)
                except Gone:
                    if not waits:
                        raise
                    waits = False
                else:
                    self._adopt(*news)
                    waits = True
                    del news

    # These are separate methods so that no local variable keeps the pool alive across an `await`.

    def _report(self, number: int) -> SubscriberReport | None:
        if (pool := self._pool()) is None:
            return None
        self._pinned = pool if pool.sticky is not None and self.copies.exist else None
        self._reported_demand = demand = _demand_of(pool)
        with pool.lock:
            draining = frozenset(member.endpoint.ref.id for member in pool.members if member.draining)
            return SubscriberReport(number, pool.membership(), draining, demand, self.copies if pool.is_own else None)

    def _check_demand(self) -> None:
        if (pool := self._pool()) and _demand_of(pool) != self._reported_demand:
            self._end_poll()

    def _adopt(self, membership: Membership, copies: Copies) -> None:
        if (pool := self._pool()) is None:
            return
        self.copies = copies
        with pool.lock:
            if membership.version > pool.version:
                self._take_over(pool, membership)
                for replica in pool.serving:
                    replica.locating()
        self.note_known(Membership)
        if copies.demand and pool.autoscaler is not None:
            pool.review_stalls()

    def _lose_maker(self) -> None:
        """Handle the end of the maker and its directory: the members stay as they are, and no new replica will come."""
        if (pool := self._pool()) and not pool.is_own:
            pool.is_autoscaled = False
            pool.review_stalls()

    # Catching up

    def _take_over(self, pool: Pool, membership: Membership) -> None:
        self._hold(pool, self)
        for member, incarnation in take_over(pool, membership, self.directory):
            assert member.gate is not None
            self._hold(pool, member.gate)
            service.start(self._check_gate(member.gate, member.endpoint, incarnation))
        self.note_known(self)

    async def _check_gate(self, gate: StickyGate, replica: Endpoint, incarnation: str) -> None:
        try:
            while replica.address and replica.address.incarnation == incarnation and self._pool():
                if await gate.passes(replica, incarnation):
                    break
        finally:
            self.note_known(gate)

    def _hold(self, pool: Pool, unknown: object) -> None:
        with pool.lock:
            self._unknowns.add(unknown)
            pool.catching_up = pool.catching_up or concurrent.futures.Future()

    def note_known(self, unknown: object) -> None:
        """Let the copy choose replicas, if this was the last thing that it had to find out."""
        if (pool := self._pool()) is None:
            self._unknowns.clear()
            return
        with pool.lock:
            self._unknowns.discard(unknown)
            if (waiting := pool.catching_up) is not None and not self._unknowns:
                pool.catching_up = None
                pool.review_stalls()
                service.resolve(waiting, None)


def _demand_of(pool: Pool) -> float:
    """Return the demand to report. The maker reports none, since its autoscaler reads the maker's demand directly."""
    return pool.demand() if pool.is_autoscaled and not pool.is_own else 0.0


def _stop_waiting(reference: weakref.ref[Subscriber]) -> None:
    if subscriber := reference():
        subscriber.note_known(Membership)
