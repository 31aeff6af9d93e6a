"""The two ends of an edge, each with its half of the edge's credit. A caller has them too."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from .._codec.payloads import SIZED, Payload, size_of
from .._graph.plans import CALLER, Carries, Edge
from .._protocol.addresses import Replicas, SitePorts
from .._protocol.credit import EDGE_WINDOW, MESSAGE_COST, ReceiveWindow, SendWindow
from .._protocol.messages import PUT, SKIP, Ack, PackedContext
from .._transport.links import Link

_MAX_ROUTES = 1024

Heading: TypeAlias = tuple[int, Replicas, PackedContext | None, Payload]
"""What every `Put` of an attempt says: its id, its replicas, its context and its variables."""
Hold: TypeAlias = Callable[[int, Payload], None]
"""Keeps an attempt's value."""


class Outlet(SendWindow):
    """Sends along one edge, to one replica."""

    __slots__ = ("_id", "_newest", "_waiting", "edge", "link", "port")

    def __init__(self, edge: Edge, link: Link, port: int) -> None:
        super().__init__(EDGE_WINDOW)
        self.edge = edge
        self.link = link
        self.port = port
        self._id = edge.id
        self._newest = -1
        """The latest attempt that has sent something with a size."""
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    def put(self, heading: Heading, payload: Payload) -> None:
        attempt_id, replicas, context, variables = heading
        cost = MESSAGE_COST
        if variables is not None:
            variables = None if self.edge.target == CALLER else variables
            cost += size_of(variables)
        if type(payload) in SIZED:
            cost += size_of(payload)
            if attempt_id > self._newest:
                self._newest = attempt_id
                if self._waiting:
                    self._wake_next()
        # Last, and with no call after it, so that if this method raises, nothing has been sent.
        fields = self.port, self._id, cost, attempt_id, replicas, context, variables, payload
        self.link.send_fields(PUT, fields, cost == MESSAGE_COST)
        self.room -= cost

    def holds_back(self, attempt_id: int) -> bool:
        """Return whether an attempt's call has to wait before it starts."""
        # One that has been overtaken may overdraw, as a join may need it before it can take up the others.
        return self.room <= (0 if attempt_id > self._newest else -self.limit)

    async def wait(self, attempt_id: int) -> None:
        """Wait until `holds_back` may have changed."""
        turn = asyncio.get_running_loop().create_future()
        if len(self._waiting).bit_count() == 1:  # now and then, drop the waits that were cancelled
            self._waiting = sorted(entry for entry in self._waiting if not entry[2].done())
        heapq.heappush(self._waiting, (attempt_id, id(turn), turn))
        self._wake_next()
        await turn

    def ack(self, cost: int) -> bool:
        made_room = super().ack(cost)
        self._wake_next()
        return made_room

    def _wake_next(self) -> None:
        """Wake one waiter, the oldest, since what it sends may be enough to hold back the rest."""
        waiting = self._waiting
        while waiting and (waiting[0][2].done() or not self.holds_back(waiting[0][0])):
            turn = heapq.heappop(waiting)[2]
            if not turn.done():
                turn.set_result(None)
                turn.get_loop().call_soon(self._wake_next)
                return


class _OrderOutlet(Outlet):
    """Says that a node is over, however it ended: to this execution, or along a turn to the next."""

    __slots__ = ()

    def put(self, heading: Heading, payload: Payload) -> None:
        if self.edge.carries is Carries.TURN:
            heading = heading[0] + 1, heading[1], None, None
        super().put(heading, None)


class _HoldOutlet(Outlet):
    """Leaves a value with its own loop. That needs no credit, as nothing is on its way."""

    __slots__ = ("_hold",)

    def __init__(self, edge: Edge, link: Link, port: int, hold: Hold) -> None:
        super().__init__(edge, link, port)
        self._hold = hold

    def put(self, heading: Heading, payload: Payload) -> None:
        if payload is not SKIP:
            self._hold(heading[0], payload)


class Inlet(ReceiveWindow):
    """Receives along one edge, from one replica."""

    __slots__ = ("brings_data", "edge", "link", "port", "position", "streams", "target")

    def __init__(self, edge: Edge, position: int, link: Link, port: int) -> None:
        super().__init__(EDGE_WINDOW, lambda cost: link.send_now(Ack(port, edge.id, None, cost)))
        self.edge = edge
        self.streams = edge.carries is Carries.STREAM
        self.brings_data = bool(edge.parts) and not edge.has_gaps
        self.target = edge.target
        self.position = position
        """Its place among its node's inputs."""
        self.link = link
        self.port = port


class Edges:
    """The ends of edges that one site, or one caller, has. Each is made when an attempt first needs it."""

    def __init__(self, ports: SitePorts, inputs: Iterable[Sequence[Edge]], hold: Hold | None = None) -> None:
        self.ports = ports
        self._hold = hold
        self.links: dict[int, Link] = {}
        """By the port of the site that each leads to."""
        self.inlets: dict[tuple[Link, int], Inlet] = {}
        self.outlets: dict[tuple[Link, int], Outlet] = {}
        self._inputs = {edge.id: (edge, position) for edges in inputs for position, edge in enumerate(edges)}

    def open_inlet(self, link: Link, edge_id: int, replicas: Replicas) -> Inlet:
        edge, position = self._inputs[edge_id]
        inlet = self.inlets[link, edge_id] = Inlet(edge, position, link, self.ports.of(edge.source_site, replicas))
        return inlet

    def outlet(self, edge: Edge, replicas: Replicas) -> Outlet:
        port = self.ports.of(edge.target_site, replicas)
        link = self.links[port]
        if (link, edge.id) not in self.outlets:
            self.outlets[link, edge.id] = self._new_outlet(edge, link, port)
        return self.outlets[link, edge.id]

    def _new_outlet(self, edge: Edge, link: Link, port: int) -> Outlet:
        if edge.carries is Carries.HOLD:
            assert self._hold is not None
            return _HoldOutlet(edge, link, port, self._hold)
        return (_OrderOutlet if edge.carries in (Carries.ORDER, Carries.TURN) else Outlet)(edge, link, port)


class RoutedOutlets(dict[Replicas, list[Outlet]]):
    """A node's outlets, for each choice of replicas that has lately been used."""

    def __init__(self, table: Edges, edges: Sequence[Edge]) -> None:
        self._table = table
        self._edges = edges

    def __missing__(self, replicas: Replicas) -> list[Outlet]:
        if len(self) >= _MAX_ROUTES:
            self.clear()
        outlets = self[replicas] = [self._table.outlet(edge, replicas) for edge in self._edges]
        return outlets
