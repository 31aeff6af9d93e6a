"""A wiring: a plan installed, for one of the caller's loops, on one life of each of its actors.

A wiring is never mended. After a fault it finishes the attempts that it can, and the next execution makes a new one.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ..._actor.edges import Inlet, Outlet, site_port
from ..._actor.loops import Host
from ..._actor.streams import Inbox
from ..._codec.payloads import Parcel, own
from ..._graph.plans import CALLER, Carries
from ..._interfaces import Address, Payload
from ..._protocol import messages
from ..._protocol.messages import CALLER_HOST_PORT, HOST_PORT, SKIP
from ..._transport import service
from ..._transport.hubs import Hub, new_port
from ..._transport.links import Link, Message, SocketLink
from . import problems
from .attempts import PENDING, Attempt
from .diagnosis import Findings, examine
from .endpoints import Endpoint, Unavailable
from .problems import Problem

if TYPE_CHECKING:
    from ..executions.executors import Runner


class Caller:
    """What all the wirings of one loop share."""

    def __init__(self, hub: Hub) -> None:
        self.waiting: dict[asyncio.Future[None], Wiring] = {}
        """In one queue, so that calls to different methods start in the order that they were made."""
        self.retrying: set[int] = set()
        """The executions whose outputs the actors are keeping."""
        hub.ports[CALLER_HOST_PORT] = Host(hub, "the caller")

    @staticmethod
    def of(hub: Hub) -> Caller:
        if Caller not in hub.residents:
            hub.residents[Caller] = Caller(hub)
        caller: Caller = hub.residents[Caller]
        return caller

    def wake(self) -> None:
        for waiter, wiring in self.waiting.items():
            if wiring.ready or wiring.retired:
                service.wake(waiter)


class Wiring:
    def __init__(self, runner: Runner, key: Hashable, hub: Hub, endpoints: Sequence[Endpoint]) -> None:
        self._runner = runner
        self._key = key
        self.plan = plan = runner.plan
        self.hub = hub
        self.loop = hub.loop
        self.caller = Caller.of(hub)
        self.ready = self.retired = self._closed = False
        self.obstacle: Unavailable | None = None
        """Why it never became ready."""
        self.attempts: dict[int, Attempt] = {}
        self.links: dict[int, Link] = {CALLER: hub.itself}
        self.lives: set[str] = set()
        self.keepers: dict[tuple[str, str | None] | None, None] = {}
        """Its links' keys in the hub. `None` is the loop's link to itself."""
        self.feeds: list[Outlet] = []
        self.heavy = False
        """Whether it has ever sent a large input."""
        self.turns = self.queued = 0
        self.output_count = len(plan.outputs)
        self._base = new_port()
        self._inlets = {edge.id: Inlet(edge, position, self._base) for position, edge in enumerate(plan.outputs)}
        # Weakly, since a wiring is kept for later calls and must not keep their actors alive.
        self._endpoints = [None if s.target is None else weakref.ref(endpoints[s.target]) for s in plan.sites]
        self._installed = False
        self._unconfirmed = len(plan.sites)
        self._faulty: set[int] = set()
        self._examining = 0

    def _endpoint(self, site: int) -> Endpoint | None:
        reference = self._endpoints[site]
        return reference() if reference else None

    # Becoming ready

    def connect(self) -> None:
        self.hub.ports[self._base] = self
        self.hub.itself.on_lost[self] = lambda _: self.close(problems.SHUT_DOWN)
        for site, place in enumerate(self.plan.sites):
            if self._closed:
                return
            if endpoint := self._endpoint(site):
                endpoint.wirings[self] = None
                endpoint.reach(self.hub, place.group, functools.partial(self._reached, site))
            else:
                self._reached(site, self.hub.itself)
        if not self.plan.sites:
            self._install()

    def _reached(self, site: int, link: Link | BaseException) -> None:
        if self._closed:
            return
        if isinstance(link, BaseException):
            name = self.plan.sites[site].actor
            self.obstacle = (
                link if isinstance(link, Unavailable) else Unavailable(problems.unreachable(name, repr(link)))
            )
            self.close(self.obstacle.problem)
            return
        self.links[site] = link
        address = _address(link)
        self.keepers[address and (address.life, self.plan.sites[site].group)] = None
        if address:
            self.lives.add(address.life)
            link.on_lost[self, site] = lambda _: self._fault(site)
        if len(self.links) > len(self.plan.sites):
            self._install()

    def _install(self) -> None:
        runner, plan = self._runner, self.plan
        self._installed = True
        self.feeds = [Outlet(edge, self.links[edge.target_site], self._base) for edge in plan.feeds]
        live = list(self.caller.retrying) if runner.policy.retries else None
        for site, (portion, peer_sites) in enumerate(runner.portions):
            peers = {peer: self._place(peer) for peer in peer_sites} if len(plan.sites) > 1 else None
            link = self.links[site]
            port = CALLER_HOST_PORT if link is self.hub.itself else HOST_PORT
            link.post((messages.INSTALL, port, self._base, site, runner.id, service.PROCESS, peers, live, portion))
        self.hub.flush()
        # A direct call can follow its plan down the one link.
        if runner.direct or not plan.sites:
            self._become_ready()

    def _place(self, site: int) -> tuple[Any, str | None] | None:
        address = _address(self.links[site])
        return address and (tuple(address), self.plan.sites[site].group)

    def _become_ready(self) -> None:
        self.ready = not self.retired
        if self.caller.waiting:
            self.loop.call_soon(self.caller.wake)

    async def wait(self) -> None:
        """Wait until it is ready or retired."""
        if self.queued or not (self.ready or self.retired):
            waiter = self.loop.create_future()
            self.caller.waiting[waiter] = self
            self.queued += 1
            if self.ready or self.retired:  # behind those that were woken a moment ago
                self.loop.call_soon(service.wake, waiter)
            try:
                await waiter
            finally:
                self.queued -= 1
                del self.caller.waiting[waiter]

    # Attempts

    def launch(self, run: int, execution: int, details: Payload, payloads: list[Payload]) -> Attempt:
        attempt = self.attempts[run] = Attempt(self, run, execution)
        for outlet, payload in zip(self.feeds, payloads):  # noqa: B905
            if outlet.put(run, details, payload):
                self.heavy = True
        if not self.output_count:
            self._complete(attempt)
        self.hub.settle(len(self.attempts) <= 1)
        return attempt

    def abandon(self, attempt: Attempt, problem: Problem | None = None) -> None:
        """Conclude an attempt early, and unless the graph is sequential, cancel what is left of it."""
        attempt.conclude(problem)
        if attempt.drained:
            return
        if not attempt.missing:
            self._complete(attempt)
        elif not attempt.cancelled and not self.plan.sequential:
            attempt.cancelled = True
            self._broadcast(messages.CANCEL, attempt.run)
        if self.retired:
            self._close_if_idle()

    def _complete(self, attempt: Attempt) -> None:
        del self.attempts[attempt.run]
        attempt.conclude()
        if attempt.cancelled:
            self._broadcast(messages.DRAINED, attempt.run)
        if attempt.on_drained is not None:
            attempt.on_drained()
        if self.retired:
            self._close_if_idle()

    def _broadcast(self, kind: int, argument: object) -> None:
        for site in range(len(self.plan.sites)):
            self.links[site].post((kind, site_port(self._base, site), argument))
        if self.loop.is_closed():
            self.hub.flush()
        else:
            self.hub.settle(len(self.attempts) <= 1)

    def _on_put(self, link: Link, message: Message) -> None:
        _, _, run, edge, _, payload = message
        attempt, inlet = self.attempts[run], self._inlets[edge]
        if payload is SKIP:
            attempt.skipped = True
        elif type(payload) is Parcel:
            inlet.link = link
            inlet.pay(payload)
        elif inlet.edge.carries is Carries.STREAM:
            attempt.open_stream(Inbox(link, inlet, run, inlet.edge.source_name))
            return
        attempt.values[inlet.position] = payload
        attempt.missing -= 1
        # A skip can overtake the news of its cause, which comes by another link.
        if not attempt.missing and (attempt.concluded or not attempt.skipped):
            self._complete(attempt)

    def _on_item(self, link: Link, message: Message) -> None:
        inbox = self.attempts[message[2]].inbox
        assert inbox is not None
        inbox.add(message[4])

    def _on_end(self, link: Link, message: Message) -> None:
        _, _, run, edge, ending = message
        attempt = self.attempts[run]
        if ending is not None and ending is not SKIP:
            self.abandon(attempt, Problem(None, failure=ending))
            if self._closed:
                return
        attempt.values[self._inlets[edge].position] = None
        attempt.skipped |= ending is SKIP
        attempt.missing -= 1
        if not attempt.missing and (attempt.concluded or not attempt.skipped):
            self._complete(attempt)

    def _on_fail(self, link: Link, message: Message) -> None:
        _, _, run, outcome, site, payload = message
        attempt, problem = self.attempts.get(run), None
        if outcome == messages.RAISED:
            problem = Problem(None, failure=own(payload))
        elif outcome == messages.FAULTED:
            problem = problems.died(*payload)
        elif outcome == messages.STOPPED:
            problem = problems.died(self.plan.sites[site].actor, payload)
            if (endpoint := self._endpoint(site)) and (address := _address(link)):
                endpoint.went_down(address.life)
        if attempt is not None and not attempt.concluded:
            attempt.returned = None if problem else (payload,)
            self.abandon(attempt, problem)

    def _on_paid(self, link: Link, message: Message) -> None:
        next(outlet for outlet in self.feeds if outlet.id == message[2]).paid(message[3])

    def _on_ready(self, link: Link, message: Message) -> None:
        self._unconfirmed -= 1
        if message[2] is not None:
            self.obstacle = Unavailable(Problem(None, failure=own(message[2])))
            self.close(self.obstacle.problem)
        elif not self._unconfirmed and not self.ready:
            self._become_ready()

    def _on_broken(self, link: Link, message: Message) -> None:
        self._fault(message[2])

    handlers = {
        messages.PUT: _on_put,
        messages.ITEM: _on_item,
        messages.END: _on_end,
        messages.FAIL: _on_fail,
        messages.PAID: _on_paid,
        messages.READY: _on_ready,
        messages.BROKEN: _on_broken,
    }

    # Ending

    @property
    def is_faulty(self) -> bool:
        return bool(self._faulty)

    def _fault(self, site: int) -> None:
        if site in self._faulty or self._closed:
            return
        self._faulty.add(site)
        endpoint, address = self._endpoint(site), _address(self.links[site])
        if endpoint is None or address is None or self.hub.closed:
            death = endpoint and endpoint.death
            self.close(death or problems.lost(self.plan.sites[site].actor))
            return
        endpoint.suspect = True
        self._examining += 1
        exits = self.plan.exits(site) if self.attempts else []
        witnesses = {
            site_port(self._base, other): self._endpoint(other)
            for other in {edge.target_site for edge in exits} - {CALLER}
        }
        self.retire()
        examined = functools.partial(service.post, self.loop, self._examined, site)
        service.spawn(examine(endpoint, address, witnesses)).add_done_callback(examined)

    def _examined(self, site: int, future: concurrent.futures.Future[Findings]) -> None:
        self._examining -= 1
        receipts: set[tuple[int, int]]
        if future.cancelled() or future.exception():  # by a shutdown
            problem, receipts = problems.died(self.plan.sites[site].actor, "asyncdag was shut down"), set()
        else:
            problem, receipts = future.result()
        self.obstacle = self.obstacle or Unavailable(problem, passing=True)
        exits = self.plan.exits(site)
        for attempt in list(self.attempts.values()):
            needed = attempt.skipped or any(
                attempt.values[self._inlets[edge.id].position] is PENDING
                if edge.target_site == CALLER
                else edge.carries is Carries.STREAM or (attempt.run, edge.id) not in receipts
                for edge in exits
            )
            if needed:
                self.abandon(attempt, problem)
        self._close_if_idle()

    def retire(self) -> None:
        """Take no more attempts. Any thread may call this."""
        self.ready, self.retired = False, True
        if self._runner.wirings.get(self._key) is self:
            self._runner.wirings.pop(self._key, None)
        service.post(self.loop, self._close_if_idle)

    def _close_if_idle(self) -> None:
        for outlet in self.feeds:
            outlet.paid(outlet.owed)  # those that it held back go to the next wiring
        if self._examining:
            return
        if self._faulty or not self.plan.sequential:
            idle = all(attempt.concluded for attempt in self.attempts.values())
        else:
            idle = not self.attempts
        if idle:
            self.close(problems.SHUT_DOWN)

    def close(self, problem: Problem) -> None:
        """Fail what is in flight, and have the actors free their shares."""
        if self._closed:
            return
        self._closed = self.retired = True
        self.ready = False
        self._runner.forget(self._key, self)
        self.hub.ports.pop(self._base, None)
        self.hub.itself.on_lost.pop(self, None)
        for site, link in self.links.items():
            link.on_lost.pop((self, site), None)
        for site in range(len(self.plan.sites)):
            if endpoint := self._endpoint(site):
                endpoint.wirings.pop(self, None)
        attempts, self.attempts = self.attempts, {}
        if self._installed:
            self._broadcast(messages.DROP, self._runner.closed or self._runner.direct)
        for attempt in attempts.values():
            if attempt.on_drained is not None:
                attempt.on_drained()
        if not self.loop.is_closed():
            for attempt in attempts.values():
                attempt.conclude(problem)
            for outlet in self.feeds:
                outlet.paid(outlet.owed)
            self.caller.wake()


def _address(link: Link) -> Address | None:
    return link.address if isinstance(link, SocketLink) else None
