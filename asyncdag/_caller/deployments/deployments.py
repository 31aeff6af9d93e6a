"""A deployment: a plan installed, for one of the caller's loops, on one life of each actor that it uses.

A deployment is never mended. After a fault it finishes the attempts that it can, and the next execution makes another.
"""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from ..._actor.edges import Edges, Heading
from ..._actor.streams import Inbox
from ..._codec.failures import SHUT_DOWN, Cause, Failure
from ..._codec.payloads import Payload
from ..._graph.plans import CALLER
from ..._protocol.addresses import Replicas, SitePorts, new_port
from ..._protocol.credit import MESSAGE_COST
from ..._protocol.messages import (
    SKIP,
    Ack,
    Cancel,
    Drained,
    Drop,
    End,
    Failed,
    Item,
    Message,
    PeerLost,
    Put,
    Ready,
    Returned,
    SiteFailed,
    Stopping,
)
from ..._transport import service
from ..._transport.hubs import Hub
from ..._transport.links import Link, Receiver
from .attempts import Attempt, AttemptTable
from .diagnosis import Receipts, examine, still_needs
from .endpoints import Endpoint
from .installing import Installer, Placement, Program, Route
from .loops import CallerLoop

RETIRED = Failure(Cause.LINK_LOST, "The plan is being installed anew.")
"""Concludes an attempt that was waiting on a deployment which ended through no fault of that attempt's actors."""


class InputSource(Protocol):
    def inputs(self, attempt: Attempt) -> tuple[Heading, Sequence[Payload]]:
        """Return what all of an attempt's messages say, and a payload for each of the plan's feeds."""


class Deployment(Receiver):
    def __init__(self, program: Program, hub: Hub) -> None:
        plan = program.plan
        self.port = new_port()
        self.hub = hub
        self.loop = hub.loop
        self._writer = hub.writer
        self.caller = hub.resident(CallerLoop)
        self.retired = self.closed = False
        self.damaged = False
        """Whether some of its attempts may never drain."""
        self.attempts = AttemptTable(self, cancels=not plan.runs_on)
        self._program = program
        self._edges = Edges(SitePorts(self.port, plan.pools), [plan.outputs])
        self._edges.links[self.port] = hub.itself
        self.installer = Installer(program, hub, self._edges, self.caller.retrying, self)
        self.routes = self.installer.routes
        self._ordered, self._turns = plan.sequential, 0
        self._losses: dict[frozenset[Placement], bool] = {}
        """The placements on each link that was lost, and whether that is still being examined."""
        self._failures: list[tuple[frozenset[Placement], Failure]] = []
        """What the routes through some placements have met."""
        hub.ports[self.port] = self
        hub.itself.on_lost[self] = lambda _: self.close(SHUT_DOWN)

    # Installing

    def add_route(self, replicas: Replicas, endpoints: Sequence[Endpoint]) -> Route:
        self.caller.queue.launch_due()  # or a route that is ready at once would overtake those
        for endpoint in endpoints:
            endpoint.dependants[self.port] = self
        try:
            return self.installer.add_route(replicas, endpoints)
        except BaseException:
            self.retire()
            raise

    def placed(self, placement: Placement, outcome: Link | Failure) -> None:
        if isinstance(outcome, Failure):
            self._fail_routes(frozenset([placement]), outcome)
        elif outcome.address and not self.closed:
            outcome.on_lost[self, placement] = lambda _: self._lose(placement, placement)

    def route_ready(self) -> None:
        self.caller.queue.wake()

    # Attempts

    def submit(self, attempt: Attempt, source: InputSource | None) -> None:
        """Send an attempt, as soon as its route is open. With no source, only conclude it then."""
        route = attempt.route
        if route.queued or not route.is_open():
            self.caller.queue.add(attempt, functools.partial(self.send, attempt, source))
            if self.retired:  # a moment ago, and perhaps by this very route
                self._wind_down()
        else:
            route.clear = route.ready  # which another thread may just have reset
            self.send(attempt, source)

    def send(self, attempt: Attempt, source: InputSource | None) -> None:
        """Send an attempt whose route is open."""
        if source is None:
            attempt.conclude()
            return
        if self._ordered:
            attempt.id, self._turns = self._turns, self._turns + 1  # its inputs have been captured, so none is skipped
        heading, payloads = source.inputs(attempt)
        alone, sent = not self.attempts.by_id, 0
        try:
            self.attempts.add(attempt)
            for outlet in attempt.route.feeds:
                outlet.put(heading, payloads[sent])
                sent += 1
                if outlet.room <= 0:
                    self._reset_routes()
            self._writer.settle(alone)
        except BaseException:
            # Some of its edges may have had their message, and others not. No other attempt is harmed by that.
            self.damaged = True
            self.retire()
            raise

    def _reset_routes(self) -> None:
        for route in self.routes.values():
            route.clear = False

    def abandon(self, attempt: Attempt, failure: Failure | None = None, blamed: Link | None = None) -> None:
        self.attempts.abandon(attempt, failure, blamed)
        self.caller.queue.discard(attempt)
        if self.retired:
            self._wind_down()

    def cancelled(self, attempt: Attempt) -> None:
        attempt.route.clear = False
        attempt.route.abandoned.charge(MESSAGE_COST)
        self._tell(attempt.route.placements, lambda port: Cancel(port, attempt.id))

    def drained(self, attempt: Attempt) -> None:
        self._tell(attempt.route.placements, lambda port: Drained(port, attempt.id))
        if attempt.route.abandoned.ack(MESSAGE_COST):
            self.caller.queue.wake()

    def _tell(self, placements: Iterable[Placement], message: Callable[[int], Message]) -> None:
        for placement in placements:
            if placement.link is not None:
                placement.link.send(message(placement.port))
        self._writer.settle(len(self.attempts.by_id) <= 1 or self.loop.is_closed())

    # Messages

    def _on_put(self, link: Link, put: Put) -> None:
        _, edge_id, cost, attempt_id, replicas, _, _, payload = put
        try:
            inlet = self._edges.inlets[link, edge_id]
        except KeyError:
            inlet = self._edges.open_inlet(link, edge_id, replicas)
        inlet.take(cost)
        if (attempt := self.attempts.by_id.get(attempt_id)) is None:
            return
        if inlet.streams and payload is not SKIP:
            attempt.open_stream(Inbox(inlet, attempt_id))
            return
        self.attempts.record(attempt, inlet.position, payload)
        if self.retired:
            self._wind_down()

    def _on_item(self, link: Link, item: Item) -> None:
        _, _, cost, attempt_id, payload = item
        attempt = self.attempts.by_id.get(attempt_id)
        if attempt is not None and attempt.inbox is not None:
            attempt.inbox.add(cost, payload)

    def _on_end(self, link: Link, end: End) -> None:
        inlet = self._edges.inlets[link, end.edge]
        if attempt := self.attempts.by_id.get(end.attempt_id):
            if end.ending is not None and end.ending is not SKIP:
                failure = Failure.unpack(end.ending)
                self.attempts.abandon(attempt, failure, self.link_to(failure.site))
            self.attempts.record(attempt, inlet.position, SKIP if end.ending is SKIP else None)
            if self.retired:
                self._wind_down()

    def _on_ack(self, link: Link, ack: Ack) -> None:
        if self._edges.outlets[link, ack.edge].ack(ack.cost):
            self.caller.queue.wake()

    def link_to(self, port: int) -> Link | None:
        placement = self.installer.placements.get(port)
        return placement.link if placement else None

    def _unconcluded(self, attempt_id: int) -> Attempt | None:
        attempt = self.attempts.by_id.get(attempt_id)
        return None if attempt is None or attempt.concluded else attempt

    def _on_failed(self, link: Link, message: Failed) -> None:
        if attempt := self._unconcluded(message.attempt_id):
            failure = Failure.unpack(message.failure)
            self.abandon(attempt, failure, self.link_to(failure.site))

    def _on_returned(self, link: Link, message: Returned) -> None:
        if attempt := self._unconcluded(message.attempt_id):
            attempt.returned = (message.payload,)
            self.abandon(attempt)

    def _on_stopping(self, link: Link, message: Stopping) -> None:
        plan, placement = self._program.plan, self.installer.placements[message.site_port]
        if (endpoint := placement.endpoint) and link.address:
            endpoint.went_down(link.address.life)
        if attempt := self._unconcluded(message.attempt_id):
            attempt.taken = message.taken or not (placement.site in plan.pools and self._can_repeat(placement))
            self.abandon(attempt, Failure.died(plan.sites[placement.site].actor, message.reason), link)

    def _can_repeat(self, placement: Placement) -> bool:
        """Return whether an attempt that a site has not begun has run no other node, or only such as may run again."""
        return self._program.keeps or self._program.plan.starts_only_at(placement.site)

    def _on_ready(self, link: Link, message: Ready) -> None:
        self.installer.confirm(message.site_port, message.peer_port)

    def _on_site_failed(self, link: Link, message: SiteFailed) -> None:
        self._fail_routes(frozenset([self.installer.placements[message.site_port]]), Failure.unpack(message.failure))

    def _on_peer_lost(self, link: Link, message: PeerLost) -> None:
        self._lose(self.installer.placements[message.peer_port], self.installer.placements[message.site_port])

    handlers = {
        Put: _on_put,
        Item: _on_item,
        End: _on_end,
        Ack: _on_ack,
        Failed: _on_failed,
        Returned: _on_returned,
        Stopping: _on_stopping,
        Ready: _on_ready,
        SiteFailed: _on_site_failed,
        PeerLost: _on_peer_lost,
    }

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        failure = Failure.raised(error, "asyncdag, while it received a message")
        if not isinstance(message, Put | Item | End | Ack | Failed | Returned | Stopping):
            self.close(failure)
            return
        self.damaged = True
        self.retire()
        if message.attempt_id is not None and (attempt := self.attempts.by_id.get(message.attempt_id)):
            self.abandon(attempt, failure)

    # Faults

    def _lose(self, placement: Placement, reporter: Placement) -> None:
        """A link to a placement has gone: the caller's own, or else that of the `reporter`."""
        ends = frozenset([placement, reporter])
        if self.closed or ends in self._losses or frozenset([placement]) in self._losses:
            return
        plan, endpoint, address = self._program.plan, placement.endpoint, placement.address
        if address is None:
            self.close(Failure.link_lost(plan.sites[placement.site].actor))
            return
        if endpoint is None:  # nothing can choose it any more, as when it has left its pool
            self._fail_routes(ends, Failure.link_lost(plan.sites[placement.site].actor))
            return
        self._losses[ends] = self.damaged = endpoint.suspect = True
        self.retire()
        routes = {attempt.route for attempt in self.attempts.by_id.values()}
        readers = {edge.target_site for edge in plan.exits(placement.site)} - {CALLER} if routes else set()
        witnesses = [route.placements[site] for route in routes if ends.issubset(route.placements) for site in readers]
        examined = functools.partial(service.post, self.loop, self._examined, placement, ends)
        work = examine(endpoint, address, {witness.port: witness.endpoint for witness in witnesses})
        service.start(work).add_done_callback(examined)

    def _examined(
        self,
        placement: Placement,
        ends: frozenset[Placement],
        future: concurrent.futures.Future[tuple[Failure, Receipts]],
    ) -> None:
        plan = self._program.plan
        actor, exits = plan.sites[placement.site].actor, plan.exits(placement.site)
        receipts: Receipts = set()
        if future.cancelled():
            failure = Failure.died(actor, "asyncdag was shut down")
        elif future.exception():
            failure = Failure.link_lost(actor)
        else:
            failure, receipts = future.result()
        self._losses[ends] = False
        if (news := placement.link and placement.link.collapsing) and self._can_repeat(placement):
            for attempt in self.attempts.by_id.values():
                if not attempt.concluded and ends.issubset(attempt.route.placements):
                    attempt.taken = news.has_begun(placement.port, attempt.id)
        self._fail_routes(ends, failure, lambda attempt: still_needs(attempt, exits, plan.outputs, receipts))

    def _fail_routes(
        self, through: frozenset[Placement], failure: Failure, chosen: Callable[[Attempt], bool] = lambda _: True
    ) -> None:
        """Fail the attempts that use all of these placements."""
        self.damaged = True
        self._failures.append((through, failure))
        self.retire()
        for attempt in list(self.attempts.by_id.values()):
            if through.issubset(attempt.route.placements) and chosen(attempt):
                self.attempts.abandon(attempt, failure, next(iter(through)).link if len(through) == 1 else None)
        self._wind_down()

    # Ending

    def life_ended(self, life: str | None) -> None:
        """One life of an actor is over, or with `None` all of them. Any thread may call this."""
        addresses = [placement.address for placement in list(self.installer.placements.values())]
        if life is None or any(address and address.life == life for address in addresses):
            self.retire()

    def pool_changed(self) -> None:
        """Free the sites of a replica that has left. Any thread may call this."""
        if self._program.plan.pools:
            self.retire()

    def retire(self) -> None:
        """Take no more attempts. Any thread may call this."""
        self.retired = True
        self.installer.stop()
        service.post(self.loop, self._wind_down)

    def _wind_down(self) -> None:
        """Send those that wait elsewhere, and close once nothing more is expected."""
        examining = [ends for ends, unknown in self._losses.items() if unknown]

        def verdict(route: Route) -> Failure | None:
            met = [failure for through, failure in self._failures if through.issubset(route.placements)]
            return met[0] if met else None if any(ends.issubset(route.placements) for ends in examining) else RETIRED

        self._evict(verdict)
        ordered = self._ordered and not self.damaged
        if not examining and (not self.attempts.by_id if ordered else self.attempts.all_concluded()):
            self.close(SHUT_DOWN)

    def _evict(self, verdict: Callable[[Route], Failure | None]) -> None:
        self.caller.queue.evict(lambda route: verdict(route) if self.owns(route) else None)

    def owns(self, route: Route) -> bool:
        """Return whether a route that has attempts waiting is this deployment's."""
        return self.routes.get(route.replicas) is route

    def close(self, failure: Failure) -> None:
        """Fail what is in flight, and have the actors free their sites."""
        if self.closed:
            return
        self.retired = True
        self.installer.stop()
        self.attempts.end_all(failure)
        self._evict(lambda _: failure)
        self.closed = True
        self.hub.ports.pop(self.port, None)
        self.hub.itself.on_lost.pop(self, None)
        placements = list(self.installer.placements.values())
        for placement in placements:
            if placement.link is not None:
                placement.link.on_lost.pop((self, placement), None)
            if endpoint := placement.endpoint:
                endpoint.dependants.pop(self.port, None)
        for_good = self._program.graph.closed
        self._tell(placements, lambda port: Drop(port, for_good))
