"""`Deployment`: a plan installed for one of the caller's loops, on one incarnation of each actor that it uses."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

from ..._plan.plan import Plan
from ..._runtime.edges import Edges, Envelope
from ..._runtime.streams import Inbox
from ..._transport import service
from ..._transport.hub import Hub
from ..._transport.link import Link, Receiver
from ..._wire.addresses import PartitionPorts, Replicas, new_port
from ..._wire.credit import MESSAGE_COST
from ..._wire.failures import SHUT_DOWN, Failure
from ..._wire.messages import (
    SKIP,
    Ack,
    Cancel,
    Drained,
    Drop,
    End,
    Failed,
    Item,
    Message,
    PartitionFailed,
    PeerLost,
    Put,
    Ready,
    Returned,
    Stopping,
    Swept,
)
from ..._wire.payloads import BufferPayload, Payload
from .attempt import Attempt, AttemptTable
from .caller_loop import CallerLoop
from .endpoint import Endpoint
from .installer import Installer, Placement, Program, Route
from .losses import RETIRED, Losses


class InputSource(Protocol):
    """Supplies an attempt's inputs at the moment of sending. The drivers implement it."""

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        """Return the attempt's envelope, and a payload for each of the plan's feeds (the edges from the caller)."""


class Deployment(Receiver):
    """Sends one loop's attempts at a plan, and receives the messages that come back from the plan's partitions.

    A deployment is never repaired. After a fault it is retired: it finishes the attempts that it can and then closes,
    and the next attempt makes another deployment. Its methods run on its loop, except where they say otherwise.
    """

    def __init__(self, program: Program, hub: Hub) -> None:
        plan = program.plan
        self.port = new_port()
        self.hub = hub
        self.loop = hub.loop
        self._writer = hub.writer
        self.caller = hub.resident(CallerLoop)
        self.retired = self.closed = False
        """A retired deployment takes no new attempts. A closed one has also ended those that it had."""
        self.ended = asyncio.Event()
        """Set once the deployment has closed."""
        self.damaged = False
        """Whether messages may have been lost, so that some attempts may never drain."""
        self.attempts = AttemptTable(self, cancels=not plan.runs_to_completion)
        self._program = program
        self._edges = Edges(PartitionPorts(self.port, plan.pools), [plan.outputs])
        self._edges.links[self.port] = hub.itself
        self.installer = Installer(program, hub, self._edges, self.caller.retrying, self)
        self.routes = self.installer.routes
        self._ordered, self._next_ordered_id = plan.sequential, 0
        """A sequential graph's attempts get consecutive ids, because a turn edge leads to the next id."""
        self._losses = Losses(program)
        self._can_move = bool(plan.entrances)
        self.rebalancer: Any = None
        """The `Rebalancer` of a plan that uses pools. The first runner to need it makes it."""
        hub.ports[self.port] = self
        hub.itself.on_lost[self] = lambda _: self.close(SHUT_DOWN)

    @property
    def plan(self) -> Plan:
        return self._program.plan

    # Installing

    def add_route(self, replicas: Replicas, endpoints: Mapping[int, Endpoint]) -> Route:
        """Begin to install a route. `endpoints` has the actor of each partition that is not the caller's own."""
        # Launch the attempts that are due first, or one on a route that is ready at once would overtake them.
        self.caller.queue.launch_due()
        for endpoint in endpoints.values():
            endpoint.dependants[self.port] = self
        try:
            return self.installer.add_route(replicas, endpoints)
        except BaseException:
            self.retire()
            raise

    def placed(self, placement: Placement, outcome: Link | Failure) -> None:
        if isinstance(outcome, Failure):
            self._losses.fail(self, placement, outcome)
        elif outcome.address and not self.closed:
            outcome.on_lost[self, placement] = lambda _: self._lose(placement, placement)

    def route_ready(self) -> None:
        self.caller.queue.wake()

    # Attempts

    def submit(self, attempt: Attempt, source: InputSource | None) -> None:
        """Send an attempt if its route is open and has no queue, and otherwise queue it."""
        route = attempt.route
        if route.queued or not route.is_open():
            self.caller.queue.add(attempt, functools.partial(self.send, attempt, source))
            if self.retired:  # It has just been retired, perhaps by a failure to install this very route.
                self.wind_down()
        else:
            route.known_open = route.ready  # Not simply `True`: another thread may just have reset `ready`.
            self.send(attempt, source)

    def send(self, attempt: Attempt, source: InputSource | None) -> None:
        """Send an attempt whose route is open. With no `source`, send nothing and conclude the attempt."""
        if source is None:
            attempt.conclude()
            return
        if self._ordered:
            attempt.id = self._next_ordered_id
        envelope, payloads = source.inputs(attempt)
        # A large payload is a view of the user's memory, and may have changed by the time of a move.
        if self._can_move and BufferPayload not in map(type, payloads):
            attempt.sent = envelope, payloads
        alone, sent = not self.attempts.by_id, 0
        try:
            self._next_ordered_id += self._ordered
            self.attempts.add(attempt)
            for outlet in attempt.route.feeds:
                outlet.put(envelope, payloads[sent])
                sent += 1
                if outlet.full:
                    self._reset_routes()
            self._writer.settle(alone)
        except BaseException:
            # Some of the attempt's edges may have had their message and others not, so it may never drain. The other
            # attempts are unharmed, and can finish.
            self.damaged = True
            self.retire()
            raise

    def other_route(self, route: Route, position: int, wire_id: int, endpoint: Endpoint) -> Route | None:
        """Return the route that differs from `route` in one replica, and begin to install it if it is new.

        Return `None` if that route cannot be used. Even a retired deployment installs such a route, because the
        attempts that it has in flight may have a long wait ahead.
        """
        replicas = (*route.replicas[:position], wire_id, *route.replicas[position + 1 :])
        if self.closed or self._program.closed:
            return None
        if (other := self.routes.get(replicas)) is None:
            partitions, endpoints = self.plan.partitions, {}
            for partition, placement in zip(partitions, route.placements, strict=True):
                if partition.target is not None:
                    endpoints[placement.partition] = endpoint if partition.pool == position else placement.endpoint
            if not all(endpoints.values()):
                return None
            other = self.add_route(replicas, cast(Mapping[int, Endpoint], endpoints))
        return other if self._losses.failure_of_queued(other) is RETIRED else None

    def has_credit(self, link: Link) -> bool:
        """Return whether every edge from the caller that uses this link has credit."""
        return not [outlet for outlet in self._edges.outlets.values() if outlet.link is link and outlet.full]

    def _reset_routes(self) -> None:
        for route in self.routes.values():
            route.known_open = False

    def abandon(self, attempt: Attempt, failure: Failure | None = None) -> None:
        """Conclude an attempt early, and cancel it or take it out of the queue."""
        self.attempts.abandon(attempt, failure)
        self.caller.queue.discard(attempt)
        if self.retired:
            self.wind_down()

    def _fail(self, attempt: Attempt, failure: Failure, blamed: Link | None) -> None:
        self.attempts.fail(attempt, failure, blamed)
        if self.retired:
            self.wind_down()

    def executions_on(self, endpoint: Endpoint) -> dict[int, bool]:
        """Return the executions in flight on an actor, and whether each has retries. Any thread may call this."""
        attempts = list(self.attempts.by_id.values())
        routes = {attempt.route for attempt in attempts}
        through = {route for route in routes if any(placement.endpoint is endpoint for placement in route.placements)}
        return {attempt.execution: self._program.caches_outputs for attempt in attempts if attempt.route in through}

    def cancelled(self, attempt: Attempt) -> None:
        """Send `Cancel` to an attempt's placements, and charge the attempt to `Route.abandoned` until it drains."""
        attempt.route.known_open = False
        attempt.route.abandoned.charge(MESSAGE_COST)
        self._tell(attempt.route.placements, lambda port: Cancel(port, attempt.id))

    def drained(self, attempt: Attempt) -> None:
        """Tell a cancelled attempt's placements that they can forget it."""
        self._tell(attempt.route.placements, lambda port: Drained(port, attempt.id))
        if attempt.route.abandoned.ack(MESSAGE_COST):
            self.caller.queue.wake()

    def _tell(self, placements: Iterable[Placement], message: Callable[[int], Message]) -> None:
        """Send each placement that has a link the message that `message` makes for its port."""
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
            self.wind_down()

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
                self.attempts.fail(attempt, failure, self.link_to(failure.partition))
            self.attempts.record(attempt, inlet.position, SKIP if end.ending is SKIP else None)
            if self.retired:
                self.wind_down()

    def _on_ack(self, link: Link, ack: Ack) -> None:
        if self._edges.outlets[link, ack.edge].ack(ack.cost):
            self.caller.queue.wake()

    def link_to(self, port: int) -> Link | None:
        """Return the link to the placement that has this port."""
        placement = self.installer.placements.get(port)
        return placement.link if placement else None

    def _listening(self, attempt_id: int) -> Attempt | None:
        """Return an attempt if anyone still wants to hear of it: it is not concluded, or it has a late listener."""
        attempt = self.attempts.by_id.get(attempt_id)
        return attempt if attempt and (attempt.late_listener or not attempt.concluded) else None

    def _on_failed(self, link: Link, message: Failed) -> None:
        if attempt := self._listening(message.attempt_id):
            failure = Failure.unpack(message.failure)
            self._fail(attempt, failure, self.link_to(failure.partition))

    def _on_returned(self, link: Link, message: Returned) -> None:
        if attempt := self._listening(message.attempt_id):
            if attempt.concluded and attempt.late_listener is not None:
                attempt.late_listener.returned_late(message.payload)
            else:
                attempt.returned = (message.payload,)
            self.abandon(attempt)

    def _on_stopping(self, link: Link, message: Stopping) -> None:
        plan, placement = self._program.plan, self.installer.placements[message.partition_port]
        if (endpoint := placement.endpoint) and link.address:
            endpoint.went_down(link.address.incarnation)
        attempt = self._listening(message.attempt_id)
        if attempt and placement in attempt.route.placements:  # Otherwise the attempt has moved to another replica.
            if not attempt.concluded:
                # The attempt counts as not having run only if the node had not started, its partition is on a pool, and
                # whatever else has run may be repeated.
                attempt.may_have_run = message.may_have_run or not (
                    placement.partition in plan.pools and self._program.can_repeat(placement.partition)
                )
            self._fail(attempt, Failure.died(plan.partitions[placement.partition].actor, message.reason), link)

    def _on_ready(self, link: Link, message: Ready) -> None:
        self.installer.confirm(message.partition_port, message.peer_port)

    def _on_swept(self, link: Link, message: Swept) -> None:
        if self._losses.sweeps.hear(message) and (attempt := self.attempts.by_id.get(message.attempt_id)):
            self.abandon(attempt)

    def _on_partition_failed(self, link: Link, message: PartitionFailed) -> None:
        placement = self.installer.placements[message.partition_port]
        self._losses.fail(self, placement, Failure.unpack(message.failure))

    def _on_peer_lost(self, link: Link, message: PeerLost) -> None:
        self._lose(self.installer.placements[message.peer_port], self.installer.placements[message.partition_port])

    handlers = {
        Put: _on_put,
        Item: _on_item,
        End: _on_end,
        Ack: _on_ack,
        Failed: _on_failed,
        Returned: _on_returned,
        Stopping: _on_stopping,
        Ready: _on_ready,
        Swept: _on_swept,
        PartitionFailed: _on_partition_failed,
        PeerLost: _on_peer_lost,
    }

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        """Deal with an exception from one of the `handlers`, such as one that a signal handler raised there.

        If the message concerned one attempt or its credit, retire and fail only that attempt. Otherwise close.
        """
        failure = Failure.raised(error, "asyncdag, while it received a message")
        if not isinstance(message, Put | Item | End | Ack | Failed | Returned | Stopping):
            self.close(failure)
            return
        self.give_up(message.attempt_id, failure)

    def give_up(self, attempt_id: int | None, failure: Failure) -> None:
        """Fail an attempt that may never drain, and retire. The other attempts are unharmed, and can finish."""
        self.damaged = True
        self.retire()
        if attempt_id is not None and (attempt := self.attempts.by_id.get(attempt_id)):
            self.abandon(attempt, failure)

    def _lose(self, placement: Placement, reporter: Placement) -> None:
        if not self.closed:
            self._losses.lose(self, placement, reporter)

    # Ending

    def incarnation_ended(self, incarnation: str | None) -> None:
        """Retire if this deployment uses an incarnation that has ended. Any thread may call this.

        `None` means that the actor is dead for good.
        """
        addresses = [placement.address for placement in list(self.installer.placements.values())]
        if incarnation is None or any(address and address.incarnation == incarnation for address in addresses):
            self.retire()

    def pool_changed(self) -> None:
        """Retire, so as to free the partitions on a replica that has left its pool. Any thread may call this."""
        if self._program.plan.pools:
            self.retire()

    def retire(self) -> None:
        """Take no more attempts, and close once those in flight are over. Any thread may call this."""
        self.retired = True
        self.installer.stop()
        service.post(self.loop, self.wind_down)

    def wind_down(self) -> None:
        """Once retired: evict the queued attempts, so that their drivers can resend them, and close if nothing is left.

        A sequential graph's deployment waits for its attempts to drain, so that the next deployment's attempts cannot
        overtake them. Any other waits only until they are concluded.
        """
        self._evict(self._losses.failure_of_queued)
        ordered = self._ordered and not self.damaged
        if not self._losses.is_examining and (not self.attempts.by_id if ordered else self.attempts.all_concluded()):
            self.close(SHUT_DOWN)

    def _evict(self, failure_of_queued: Callable[[Route], Failure | None]) -> None:
        self.caller.queue.evict(lambda route: failure_of_queued(route) if self.owns(route) else None)

    def owns(self, route: Route) -> bool:
        """Return whether a route in the loop's `LaunchQueue` belongs to this deployment."""
        return self.routes.get(route.replicas) is route

    def close(self, failure: Failure) -> None:
        """Fail the attempts that are in flight or queued, and tell the actors to free the partitions."""
        if self.closed:
            return
        self.retired = True
        self.installer.stop()
        self.attempts.end_all(failure)
        self._evict(lambda _: failure)
        self.closed = self.installer.closed = True
        self.ended.set()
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
