"""`Outlet` and `Inlet`, the sending and receiving ends of an edge, and `Edges`, the table of them.

Each end keeps its side of the edge's credit window (see `_wire/credit.py`). Callers have these ends as well as actors.
"""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from .._plan.plan import CALLER, Carries, Edge
from .._transport.link import Link
from .._wire.addresses import PartitionPorts, Replicas
from .._wire.contexts import Packed
from .._wire.credit import EDGE_WINDOW, MESSAGE_COST, ReceiveWindow, SendWindow, message_cost
from .._wire.messages import PUT, SKIP, Ack
from .._wire.payloads import SIZED, Payload

_MAX_ROUTES = 1024

Envelope: TypeAlias = tuple[int, Replicas, Packed | None, Payload]
"""The fields that every `Put` of an attempt carries: its id, replicas, context and propagated variables.

Like a `Put`, it is a plain tuple for speed, and the code that uses it unpacks it into those names.
"""
Hold: TypeAlias = Callable[[int, Payload], None]
"""Stores a result as a held value, under the id of the attempt that made it."""


class Outlet(SendWindow):
    """The sending end of one edge, to one replica. Each message is charged to its window until it is acknowledged."""

    __slots__ = ("_id", "_newest", "_to_caller", "_waiting", "edge", "link", "port")

    def __init__(self, edge: Edge, link: Link, port: int) -> None:
        super().__init__(EDGE_WINDOW)
        self.edge = edge
        self.link = link
        self.port = port
        self._id = edge.id
        self._to_caller = edge.target == CALLER
        self._newest = -1
        """The highest id of an attempt that has sent a payload with a size. Earlier attempts have been overtaken."""
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        """A heap of the calls that are waiting for credit, with the oldest attempt first."""
        if edge.unbounded:
            self.lift()

    def put(self, envelope: Envelope, payload: Payload) -> None:
        """Send an attempt's message. If this raises, nothing has been sent or charged."""
        attempt_id, replicas, context, variables = envelope
        cost = MESSAGE_COST
        if self._to_caller:  # The caller has no use for these fields.
            context = variables = None
        if variables is not None or type(payload) in SIZED:
            cost = message_cost(payload, variables)
            if attempt_id > self._newest and type(payload) in SIZED:
                self._newest = attempt_id
                if self._waiting:
                    self._wake_next()
        fields = self.port, self._id, cost, attempt_id, replicas, context, variables, payload
        self.charge(cost)
        try:
            self.link.send_fields(PUT, fields, cost == MESSAGE_COST)
        except BaseException:
            self.ack(cost)
            raise

    def holds_back(self, attempt_id: int) -> bool:
        """Return whether an attempt's call has to wait for credit before it starts."""
        # An attempt that has been overtaken may overdraw by one more window. A reader with several inputs may need this
        # message before it can take the later ones that fill the window.
        return self.full if attempt_id > self._newest else self.overdrawn

    async def wait(self, attempt_id: int) -> None:
        """Wait for credit. Check `holds_back` again afterwards, as another call may have used the credit."""
        future = asyncio.get_running_loop().create_future()
        if len(self._waiting).bit_count() == 1:
            # Prune the cancelled waits whenever the heap's size is a power of two.
            self._waiting = sorted(entry for entry in self._waiting if not entry[2].done())
        heapq.heappush(self._waiting, (attempt_id, id(future), future))
        self._wake_next()
        await future

    def ack(self, cost: int) -> bool:
        """Take back credit, and wake a waiting call. Return whether the window was full and no longer is."""
        reopened = SendWindow.ack(self, cost)
        self._wake_next()
        return reopened

    def _wake_next(self) -> None:
        """Wake only the oldest waiter, and look again in the next iteration: what it sends may fill the window."""
        waiting = self._waiting
        while waiting and (waiting[0][2].done() or not self.holds_back(waiting[0][0])):
            future = heapq.heappop(waiting)[2]
            if not future.done():
                future.set_result(None)
                future.get_loop().call_soon(self._wake_next)
                return


class _OrderOutlet(Outlet):
    """The outlet of a sequential graph's ordering edge or turn edge, which only says that a node has ended.

    It sends the same message whatever the node's outcome. A turn edge's message is addressed to the next execution.
    """

    __slots__ = ()

    def put(self, envelope: Envelope, payload: Payload) -> None:
        if self.edge.carries is Carries.TURN:
            attempt_id, replicas, _, _ = envelope
            envelope = attempt_id + 1, replicas, None, None
        Outlet.put(self, envelope, None)


class _HoldOutlet(Outlet):
    """Stores a result on its own loop, as a held value. Nothing is sent, so it needs no credit."""

    __slots__ = ("_hold",)

    def __init__(self, edge: Edge, link: Link, port: int, hold: Hold) -> None:
        super().__init__(edge, link, port)
        self._hold = hold

    def put(self, envelope: Envelope, payload: Payload) -> None:
        if payload is not SKIP:
            attempt_id, _, _, _ = envelope
            self._hold(attempt_id, payload)


class Inlet(ReceiveWindow):
    """The receiving end of one edge, from one replica. It returns credit to the sender as its messages are taken."""

    __slots__ = ("brings_data", "edge", "link", "port", "position", "streams", "target")

    def __init__(self, edge: Edge, position: int, link: Link, port: int) -> None:
        super().__init__(EDGE_WINDOW, lambda cost: link.send_now(Ack(port, edge.id, None, cost)))
        self.edge = edge
        self.streams = edge.carries is Carries.STREAM
        self.brings_data = bool(edge.parts) and not edge.has_gaps
        """Whether the edge's payload is a value that can be decoded by itself, without the node's other inputs."""
        self.target = edge.target
        self.position = position
        """The edge's position among its target node's inputs."""
        self.link = link
        self.port = port


class Edges:
    """The inlets and outlets of one partition, or of one caller. Each is made when an attempt first needs it."""

    def __init__(self, ports: PartitionPorts, inputs: Iterable[Sequence[Edge]], hold: Hold | None = None) -> None:
        """`inputs` has the incoming edges of each node. `hold` is needed only if a node's value is to be held."""
        self.ports = ports
        self._hold = hold
        self.links: dict[int, Link] = {}
        """The links to other partitions, by the port of each partition."""
        self.inlets: dict[tuple[Link, int], Inlet] = {}
        """By link and edge id, as `outlets` is."""
        self.outlets: dict[tuple[Link, int], Outlet] = {}
        self._inputs = {edge.id: (edge, position) for edges in inputs for position, edge in enumerate(edges)}

    def open_inlet(self, link: Link, edge_id: int, replicas: Replicas) -> Inlet:
        edge, position = self._inputs[edge_id]
        inlet = self.inlets[link, edge_id] = Inlet(edge, position, link, self.ports.of(edge.source_partition, replicas))
        return inlet

    def outlet(self, edge: Edge, replicas: Replicas) -> Outlet:
        port = self.ports.of(edge.target_partition, replicas)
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
    """A cache of one node's outlets for each choice of replicas. It is emptied when it is full."""

    def __init__(self, table: Edges, edges: Sequence[Edge]) -> None:
        self._table = table
        self._edges = edges

    def __missing__(self, replicas: Replicas) -> list[Outlet]:
        if len(self) >= _MAX_ROUTES:
            self.clear()
        outlets = self[replicas] = [self._table.outlet(edge, replicas) for edge in self._edges]
        return outlets
