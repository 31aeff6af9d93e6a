"""The two ends of an edge, and how a slow reader holds back a sender of large values."""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Iterable
from typing import Any

from .._codec.failures import unsendable
from .._codec.payloads import Handed, Parcel
from .._codec.values import encode
from .._graph.placeholders import select
from .._graph.plans import CALLER, Edge
from .._interfaces import Payload
from .._protocol.messages import PAID, PUT
from .._transport.links import Link

_ALLOWANCE = 128 * 1024**2
"""How many bytes an edge may have sent that its reader has not started on."""
_INSTALMENT = _ALLOWANCE // 8

_NOTHING = object()
_arrivals = itertools.count()


def site_port(base: int, site: int) -> int:
    """The port of a site's share. The caller's is `base` itself."""
    return base + 1 + site


def pack(edges: Iterable[Edge], value: Any, what: str, handed_within: int | None = None) -> list[Payload]:
    """Give each edge's payload for a value. Readers at the site `handed_within` get their part itself."""
    payloads: list[Payload] = []
    last, payload = _NOTHING, None
    for edge in edges:
        parts = edge.parts
        if not parts:
            payloads.append(None)
            continue
        part = select(value, parts[0]) if len(parts) == 1 else tuple([select(value, path) for path in parts])
        if edge.target_site == handed_within:
            payloads.append(Handed(part))
            continue
        if part is not last:
            try:
                last, payload = part, encode(part)
            except Exception as error:
                raise unsendable(what, error) from error
        payloads.append(payload)
    return payloads


class Outlet:
    __slots__ = ("_newest", "_waiting", "edge", "id", "link", "owed", "port")

    def __init__(self, edge: Edge, link: Link, base: int) -> None:
        self.edge = edge
        self.id = edge.id
        self.link = link
        self.port = site_port(base, edge.target_site)
        self.owed = 0
        self._newest = -1
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    def put(self, run: int, details: Payload, payload: Payload) -> bool:
        """Send a payload, and tell whether it is one that the reader has to pay for."""
        self.link.post((PUT, self.port, run, self.id, details, payload))
        if type(payload) is not Parcel:
            return False
        self.owed += payload.size
        if self.edge.source != CALLER:  # the caller sends all of an attempt's inputs at once, so none is overtaken
            self._newest = max(self._newest, run)
        if self._waiting:
            self.wake_next()
        return True

    def is_full(self) -> bool:
        return self.owed >= _ALLOWANCE

    def holds_back(self, run: int) -> bool:
        # An overtaken run goes on regardless: the reader may be unable to pay for the others until it has this one.
        return self.is_full() and run > self._newest

    async def wait(self, run: int) -> None:
        """Wait until `holds_back` may have changed."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (run, next(_arrivals), turn))
        self.wake_next()
        await turn

    def wake_next(self) -> None:
        """Wake one waiter, the oldest, since what it sends may be enough to hold back the rest."""
        waiting = self._waiting
        while waiting and (waiting[0][2].done() or not self.holds_back(waiting[0][0])):
            turn = heapq.heappop(waiting)[2]
            if not turn.done():
                turn.set_result(None)
                turn.get_loop().call_soon(self.wake_next)
                return

    def paid(self, size: int) -> None:
        self.owed -= size
        self.wake_next()


def full_outlet(outlets: Iterable[Outlet]) -> Outlet | None:
    for outlet in outlets:
        if outlet.is_full():
            return outlet
    return None


class Inlet:
    __slots__ = ("_unpaid", "edge", "link", "port", "position")

    def __init__(self, edge: Edge, position: int, base: int) -> None:
        self.edge = edge
        self.position = position
        self.port = site_port(base, edge.source_site)
        self.link: Link | None = None
        """The link that its large values come by."""
        self._unpaid = 0

    def pay(self, parcel: Parcel) -> None:
        if parcel.paid:
            return
        parcel.paid = True
        self._unpaid += parcel.size
        if self._unpaid >= _INSTALMENT:
            assert self.link is not None
            size, self._unpaid = self._unpaid, 0
            self.link.send((PAID, self.port, self.edge.id, size))
