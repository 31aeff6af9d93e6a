"""A share: the steps that one loop runs for one caller's wiring of a graph."""

from __future__ import annotations

import functools
from collections import deque
from typing import TYPE_CHECKING, Any

from .._codec.failures import pack_failure
from .._codec.payloads import Parcel
from .._codec.values import decode
from .._graph.plans import CALLER, Carries, Portion
from .._interfaces import Address, Payload
from .._protocol import messages
from .._protocol.messages import BROKEN, FAIL, READY, SKIP, STOPPED
from .._transport.links import Link, Message
from .calls import Call
from .edges import Inlet, Outlet, site_port
from .runners import Join, Stage
from .streams import Inbox

if TYPE_CHECKING:
    from .loops import Host

_RECEIPTS = 4096


class Share:
    def __init__(self, host: Host, link: Link, install: Message) -> None:
        _, _, self.base, self.site, self.graph, self.owner, peers, _, portion = install
        self.host = host
        self.link = link
        self.port = site_port(self.base, self.site)
        self.record = host.records.use(self.graph, self.site)
        self.dropped = self.keeps = False
        self.stages: list[Stage] = []
        self.receipts: deque[tuple[int, int]] | None = deque(maxlen=_RECEIPTS) if peers is not None else None
        """The latest runs and edges that brought something. If a peer dies, they tell who no longer needed it."""
        self._inlets: dict[int, tuple[Stage, Inlet]] = {}
        self._outlets: dict[int, tuple[Stage, Outlet]] = {}
        self._inboxes: dict[tuple[int, int], Inbox] = {}
        self._cancelled: set[int] = set()
        self._links: dict[int, Link] = {CALLER: link, self.site: host.hub.itself}
        self._peers: dict[int, Any] = peers or {}
        self._portion: Payload = portion

    def install(self) -> None:
        self.host.hub.ports[self.port] = self.host.shares[self.port] = self
        self.link.on_lost[self] = lambda _: self.drop(closed=False)
        self._links.update({site: self.link for site, peer in self._peers.items() if peer is None})
        if not (distant := {site: peer for site, peer in self._peers.items() if peer is not None}):
            self._build()
        for site, (address, group) in distant.items():
            self.host.hub.reach(Address(*address), group, functools.partial(self._reached, site))

    def _reached(self, site: int, link: Link | BaseException) -> None:
        if self.dropped:
            return
        if isinstance(link, BaseException):
            self.link.send((BROKEN, self.base, site))
            return
        self._links[site] = link
        link.on_lost[self, site] = lambda _: self.link.send((BROKEN, self.base, site))
        if self._peers.keys() <= self._links.keys():
            self._build()

    def _build(self) -> None:
        try:
            portion: Portion = self.record.portion or decode(self._portion)
            self.record.portion, self._portion = portion, None
            self.keeps = portion.keeps
            self.stages = [Stage(self, step, self._links) for step in portion.steps]
        except Exception as error:
            self.link.send((READY, self.base, pack_failure(error, f"actor {self.host.name}, while compiling")))
            self.drop(closed=True)
            return
        for stage in self.stages:
            self._inlets.update({inlet.edge.id: (stage, inlet) for inlet in stage.inlets})
            self._outlets.update({outlet.id: (stage, outlet) for outlet in stage.outlets})
            for inlet in stage.inlets:
                if inlet.edge.carries is Carries.TURN:  # nothing comes before the first execution
                    self._on_put(self.link, (messages.PUT, self.port, 0, inlet.edge.id, None, None))
        self.link.send((READY, self.base, None))

    def fail(self, run: int, outcome: int, payload: Payload) -> None:
        self.link.post((FAIL, self.base, run, outcome, self.site, payload))

    def drop(self, closed: bool) -> None:
        self.dropped = True
        del self.host.shares[self.port]
        self.host.hub.ports.pop(self.port, None)
        self.host.records.release(self.graph, self.site, closed)
        self.link.on_lost.pop(self, None)
        for site, link in self._links.items():
            link.on_lost.pop((self, site), None)
        stages, self.stages = self.stages, []
        for table in (self._inlets, self._outlets, self._inboxes):
            table.clear()
        for stage in stages:
            stage.close()

    def _on_put(self, link: Link, message: Message) -> None:
        _, _, run, edge, details, payload = message
        stage, inlet = self._inlets[edge]
        skipped = payload is SKIP
        if self.receipts is not None and not skipped:  # the news of a skip's cause may have been lost with its sender
            self.receipts.append((run, edge))
        if stage.lone and type(payload) is not Parcel and not self.host.stopping:
            Call(stage, run, details, [payload], skipped or run in self._cancelled)
            return
        if type(payload) is Parcel:
            inlet.link, stage.fed_specially = link, True
        elif inlet.edge.carries is Carries.STREAM and not skipped:
            payload = self._inboxes[run, edge] = Inbox(link, inlet, run, inlet.edge.source_name)
            stage.fed_specially = True
        if stage.arity == 1:
            inputs = [payload]
        else:
            join = stage.joins.get(run) or stage.joins.setdefault(run, Join(stage.arity))
            join.inputs[inlet.position] = payload
            join.skipped |= skipped
            if details is not None:
                join.details = details
            join.missing -= 1
            if stage.fed_specially:
                stage.watch_joins(moved=not join.missing)
            if join.missing:
                return
            del stage.joins[run]
            inputs, details, skipped = join.inputs, join.details, join.skipped
        skipped = skipped or run in self._cancelled
        if self.host.stopping and not skipped and (link is not link.hub.itself or self.host.leaving):
            self.fail(run, STOPPED, "it was stopped")
            skipped = True
        Call(stage, run, details, inputs, skipped)

    def _on_paid(self, link: Link, message: Message) -> None:
        self._outlets[message[2]][1].paid(message[3])

    def _on_item(self, link: Link, message: Message) -> None:
        self._inboxes[message[2], message[3]].add(message[4])

    def _on_end(self, link: Link, message: Message) -> None:
        self._inboxes.pop((message[2], message[3])).end(message[4])

    def _on_reader(self, link: Link, message: Message) -> None:
        kind, _, run, edge, *credit = message
        call = self._outlets[edge][0].calls.get(run)
        if call is not None and call.producer is not None:
            if kind == messages.CREDIT:
                call.producer.credit(edge, *credit)
            else:
                call.producer.leave(edge)

    def _on_cancel(self, link: Link, message: Message) -> None:
        run = message[2]
        self._cancelled.add(run)
        for stage in self.stages:
            if call := stage.calls.get(run):
                call.cancel()

    def _on_drained(self, link: Link, message: Message) -> None:
        self._cancelled.discard(message[2])

    def _on_drop(self, link: Link, message: Message) -> None:
        self.drop(message[2])

    handlers = {
        messages.PUT: _on_put,
        messages.PAID: _on_paid,
        messages.ITEM: _on_item,
        messages.END: _on_end,
        messages.CREDIT: _on_reader,
        messages.LEAVE: _on_reader,
        messages.CANCEL: _on_cancel,
        messages.DRAINED: _on_drained,
        messages.DROP: _on_drop,
    }
