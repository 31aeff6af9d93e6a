"""Running one site of one deployment: its messages, and its links to the sites that it sends to."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from contextvars import Context

from .._codec.failures import Failure
from .._codec.payloads import Payload
from .._graph.plans import Carries, SitePlan
from .._protocol.addresses import LoopAddress
from .._protocol.messages import (
    SKIP,
    Ack,
    Cancel,
    Connect,
    Drained,
    Drop,
    End,
    Item,
    Leave,
    Message,
    PeerLost,
    Put,
    Ready,
    Stopping,
)
from .._transport.links import Link, Receiver
from .batches import Batchers
from .calls import Call
from .nodes import BoundNode, SiteContext
from .producers import Producer
from .runners import NodeRunner
from .streams import Inbox

_RECEIPTS = 4096
_WATCH_SECONDS = 0.25


class SiteRunner(Receiver):
    def __init__(
        self, site: SiteContext, graph: int, plan: SitePlan, batchers: Batchers, on_drop: Callable[[bool], None]
    ) -> None:
        self.site = site
        self.graph = graph
        self.runners = {node.id: NodeRunner(BoundNode(site, node, batchers), self._is_held_up) for node in plan.nodes}
        self.receipts: deque[tuple[int, int]] = deque(maxlen=_RECEIPTS)
        """The latest attempts and edges that brought something from a peer. If that dies, these no longer need it."""
        self._inlets = site.edges.inlets
        self._sources = {edge.id: node.id for node in plan.nodes for edge in node.outlets}
        self._inboxes: dict[tuple[int, int], Inbox] = {}
        self._cancelled: set[int] = set()
        self._dropped = on_drop
        self._watching = False

    def start(self) -> None:
        site = self.site
        site.resources.hub.ports[site.port] = self
        site.resources.actor.sites[self._is_busy] = site.caller_port
        site.link.on_lost[self] = self._lose_caller
        for runner in self.runners.values():
            for edge in runner.node.plan.inlets:
                if edge.carries is Carries.TURN:  # nothing comes before the first execution
                    self._on_put(site.link, Put(site.port, edge.id, 0, 0, (), None, None, None))
        site.link.send_now(Ready(site.caller_port, site.port, site.port))

    def _lose_caller(self, link: Link) -> None:
        self.site.tell_mesh()
        self.drop(for_good=False)

    def drop(self, for_good: bool) -> None:
        site = self.site
        if site.dropped:
            return
        site.dropped, site.graph_closed = True, for_good
        site.resources.hub.ports.pop(site.port, None)
        site.resources.actor.sites.pop(self._is_busy, None)
        site.link.on_lost.pop(self, None)
        for port, link in site.edges.links.items():
            link.on_lost.pop((self, port), None)
        self._dropped(for_good)
        runners, self.runners = self.runners, {}
        self._inboxes.clear()
        for runner in runners.values():
            runner.close()

    def _is_held_up(self) -> bool:
        """Return whether none of this deployment's sites on the actor is busy."""
        sites = self.site.resources.actor.sites.copy()
        return not any(is_busy() for is_busy, deployment in sites.items() if deployment == self.site.caller_port)

    def _is_busy(self) -> bool:
        """Return whether a call here runs, or waits only for a slot or for room. Any thread may ask."""
        calls = [call for runner in self.runners.values() for call in list(runner.calls.values())]
        clogged = any(outlet.full for outlet in list(self.site.edges.outlets.values()))
        return any(clogged or not call.waits for call in calls)

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        self.site.abort(error)
        self.drop(for_good=False)

    # Peers

    def _on_connect(self, link: Link, message: Connect) -> None:
        reached = functools.partial(self._reached, message.peer_port)
        if message.address:
            self.site.resources.hub.reach(*LoopAddress(message.address).unpack(), reached)
        else:
            reached(link)

    def _reached(self, port: int, link: Link | Failure) -> None:
        site = self.site
        if site.dropped:
            return
        if isinstance(link, Failure):
            site.link.send_now(PeerLost(site.caller_port, site.port, port))
            return
        site.edges.links[port] = link
        if link is not site.link:
            link.on_lost[self, port] = functools.partial(self._lost, port)
        site.link.send_now(Ready(site.caller_port, site.port, port))

    def _lost(self, port: int, link: Link) -> None:
        """Tell the caller, and end the streams to the peer. Its `Leave` may have been lost after its result got out."""
        site = self.site
        site.link.send_now(PeerLost(site.caller_port, site.port, port))
        for outlet in [outlet for outlet in site.edges.outlets.values() if outlet.link is link]:
            for call in list(self.runners[self._sources[outlet.edge.id]].calls.values()):
                if call.producer is not None and outlet in call.producer.opened:
                    call.producer.leave(outlet.edge.id)

    # Edges

    def _on_put(self, link: Link, put: Put) -> None:
        _, edge_id, cost, attempt_id, replicas, context, variables, payload = put
        try:
            inlet = self._inlets[link, edge_id]
        except KeyError:
            inlet = self.site.edges.open_inlet(link, edge_id, replicas)
        site = self.site
        value: Payload | Inbox = payload
        if payload is SKIP:  # it gets no receipt, as the news of its cause may have been lost with its sender
            cancelled = True
        else:
            cancelled = attempt_id in self._cancelled
            if inlet.streams:
                value = self._inboxes[attempt_id, edge_id] = Inbox(inlet, attempt_id)
            elif link is not site.link:
                self.receipts.append((attempt_id, edge_id))
            if site.resources.stopping and not cancelled:
                cancelled = self._refuse(link, attempt_id)
        if not self._watching:
            self._watch(list(self.runners.values()))
        runner, heading = self.runners[inlet.target], (attempt_id, replicas, context, variables)
        if runner.arity == 1:
            Call(runner.node, runner.calls, heading, ((inlet, cost, value),), cancelled)
        else:
            runner.join(heading, (inlet, cost, value), cancelled)

    def _refuse(self, link: Link, attempt_id: int) -> bool:
        """On an actor that is stopping: turn an attempt away, unless the loop's own nodes have led to it."""
        site = self.site
        is_own = link is site.resources.hub.itself or site.rank is not None
        if refused := site.resources.leaving or not is_own:
            site.link.send(Stopping(site.caller_port, site.port, attempt_id, False, "it was stopped"))
        return refused

    def _watch(self, runners: list[NodeRunner]) -> None:
        self.site.resources.loop.call_later(_WATCH_SECONDS, self._find_stillborn, runners, context=Context())
        self._watching = True

    def _find_stillborn(self, runners: list[NodeRunner]) -> None:
        """End the calls whose tasks never ran. A done callback on each task would cost every call."""
        self._watching = False
        unstarted = [call for runner in runners for call in runner.calls.values() if not call.started]
        if unstarted:
            self._watch(runners)
        for call in unstarted:
            call.finish_if_stillborn()

    def _on_item(self, link: Link, item: Item) -> None:
        _, edge, cost, attempt_id, payload = item
        self._inboxes[attempt_id, edge].add(cost, payload)

    def _on_end(self, link: Link, end: End) -> None:
        self._inboxes.pop((end.attempt_id, end.edge)).end(end.ending)

    def _on_ack(self, link: Link, ack: Ack) -> None:
        if ack.attempt_id is None:
            self.site.edges.outlets[link, ack.edge].ack(ack.cost)
        elif producer := self._producer(ack.edge, ack.attempt_id):
            producer.ack(ack.edge, ack.cost)

    def _on_leave(self, link: Link, leave: Leave) -> None:
        if producer := self._producer(leave.edge, leave.attempt_id):
            producer.leave(leave.edge)

    def _producer(self, edge: int, attempt_id: int) -> Producer | None:
        call = self.runners[self._sources[edge]].calls.get(attempt_id)
        return call.producer if call else None

    # The caller's orders

    def _on_cancel(self, link: Link, message: Cancel) -> None:
        self._cancelled.add(message.attempt_id)
        for runner in self.runners.values():
            runner.cancel(message.attempt_id)

    def _on_drained(self, link: Link, message: Drained) -> None:
        self._cancelled.discard(message.attempt_id)

    def _on_drop(self, link: Link, message: Drop) -> None:
        self.drop(message.for_good)

    handlers = {
        Connect: _on_connect,
        Put: _on_put,
        Item: _on_item,
        End: _on_end,
        Ack: _on_ack,
        Leave: _on_leave,
        Cancel: _on_cancel,
        Drained: _on_drained,
        Drop: _on_drop,
    }
