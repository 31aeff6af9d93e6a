"""A hub holds one loop's links and ports."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import itertools
import secrets
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar

from .._codec.failures import Failure
from .._interfaces import Gone
from .._parts import parts
from .._protocol.addresses import Address
from .._weak import WeakTable
from . import service, settings
from .connections import Connection
from .dialling import Unreachable, dial
from .links import Link, LoopbackLink, Receiver
from .polling import Poller
from .pools import ProcessPool
from .silence import BEAT_TICKS, SilenceWatch
from .sockets import SocketLink

K = TypeVar("K")
T = TypeVar("T")

Reached: TypeAlias = Callable[[Link | Failure], None]
"""Is given the link, or the reason why there is none."""
Dialled: TypeAlias = tuple[Address, Connection] | Failure

_ATTRIBUTE = "_asyncdag_hub"


class Hub:
    """Only its loop keeps it alive, so that a loop which is dropped takes its links with it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str, poll_seconds: float) -> None:
        self.loop = loop
        self.name = name
        self.closed = False
        self.ports: dict[int, Receiver] = {}
        self.itself = LoopbackLink(self.ports, name)
        """Its `on_lost` callbacks are called when the hub closes, before the other links do."""
        self.dialled: dict[tuple[str, str | None], SocketLink] = {}
        """By life and group."""
        self.accepted: dict[str, SocketLink] = {}
        """By connection, oldest first."""
        self.poller = Poller(loop, poll_seconds)
        self.writer = self.poller.writer
        self._residents: dict[object, Any] = {}
        self._connecting: dict[tuple[str, str | None], list[Reached]] = {}
        self._watches: dict[SocketLink, SilenceWatch] = {}
        self._checking = False

    def links(self) -> list[SocketLink]:
        return list(self._watches)

    def resident(self, kind: Callable[[Hub], T]) -> T:
        """Return what a higher layer keeps for this loop, making it on first use."""
        if kind not in self._residents:
            self._residents[kind] = kind(self)
        resident: T = self._residents[kind]
        return resident

    def reach(self, address: Address, group: str | None, reached: Reached) -> None:
        """Get the link to a loop at a known address."""

        async def connect() -> Dialled:
            try:
                return address, await dial(address, group, self.name)
            except (Gone, Unreachable) as error:
                return Failure.unreachable(repr(address), str(error))

        if link := self.dialled.get((address.life, group)):
            reached(link)
        else:
            self.connect(address.life, group, connect, reached)

    def connect(
        self, key: str, group: str | None, connect: Callable[[], Coroutine[None, None, Dialled]], reached: Reached
    ) -> None:
        """Run `connect` on the service loop, once for all who ask under the same key, and adopt its connection."""
        if (key, group) not in self._connecting:
            service.spawn(connect()).add_done_callback(
                functools.partial(service.post, self.loop, self._connected, key, group)
            )
        self._connecting.setdefault((key, group), []).append(reached)

    def _connected(self, key: str, group: str | None, future: concurrent.futures.Future[Dialled]) -> None:
        if self.closed or future.cancelled():
            return
        outcome: Link | Failure
        try:
            dialled = future.result()
            outcome = dialled if isinstance(dialled, Failure) else self._adopt(*dialled, group)
        except Exception as error:
            outcome = Failure.raised(error, "asyncdag, while it made a link")
        for reached in self._connecting.pop((key, group), ()):
            reached(outcome)

    def _adopt(self, address: Address, connection: Connection, group: str | None) -> Link:
        key = address.life, group
        if key not in self.dialled:
            self._add(self.dialled, key, connection, address).start_reading()
        return self.dialled[key]

    def accept(self, connection: Connection) -> None:
        """On the service thread, so that the link has heartbeats even while this hub's loop is blocked."""
        if not self.closed:
            link = self._add(self.accepted, connection.id, connection, None)
            service.post(self.loop, link.close if self.closed else link.start_reading)

    def _add(self, table: dict[K, SocketLink], key: K, connection: Connection, address: Address | None) -> SocketLink:
        link = table[key] = SocketLink(self.loop, self.ports, self.poller, connection.claim(), address)
        self._watches[link] = SilenceWatch(link)
        link.on_close = lambda: (table.pop(key, None), self._watches.pop(link, None))
        return link

    def supersede(self, link: Link) -> None:
        """Close the links that came earlier from the same loop, which has given up on them."""
        same: list[Link] = [other for other in list(self.accepted.values()) if other.peer == link.peer]
        if link in same:
            for older in same[: same.index(link)]:
                older.close()

    def beat(self) -> None:
        """On the service thread: send heartbeats, and have the loop look for the peers' when it next turns."""
        links = self.links()
        for link in links:
            link.beat()
        if links and not self._checking:
            self._checking = True
            service.post(self.loop, self._check)

    def _check(self) -> None:
        self._checking = False
        self.poller.restart()
        for link, watch in list(self._watches.items()):
            link.detacher.shrink()
            watch.check()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if vars(self.loop).get(_ATTRIBUTE) is self:
            del vars(self.loop)[_ATTRIBUTE]
        for link in [self.itself, *self.links()]:
            link.flush()
            link.close()
        self.ports.clear()
        self._residents.clear()


class Hubs:
    """The hubs of one session."""

    def __init__(self, polls: bool, common_ports: Mapping[int, Receiver]) -> None:
        self._polls = polls
        self._common_ports = common_ports
        self._by_loop: WeakTable[int, Hub] = WeakTable()
        self._ticks = itertools.count()
        service.tickers().add(self._tick)

    def current(self) -> Hub:
        loop = asyncio.get_running_loop()
        hub = self._by_loop.get(id(loop))
        if hub is None or hub.closed:
            self._sweep()
            name = f"{service.PROCESS}/{secrets.token_hex(8)}"
            hub = Hub(loop, name, settings.poll_seconds() if self._polls else 0.0)
            hub.ports.update(self._common_ports)
            self._by_loop[id(loop)] = vars(loop)[_ATTRIBUTE] = hub
        return hub

    def all(self) -> list[Hub]:
        return [hub for hub in self._by_loop.snapshot() if not hub.closed]

    def _sweep(self) -> None:
        for hub in self.all():
            if hub.loop.is_closed():
                hub.close()

    def _tick(self) -> None:
        self._sweep()
        if next(self._ticks) % BEAT_TICKS == 0:
            for hub in self.all():
                hub.beat()
            if pool := parts.get(ProcessPool):
                pool.shrink()

    def close(self) -> None:
        """From any thread: have each loop close its hub."""
        service.tickers().discard(self._tick)
        for hub in self.all():
            if not service.post(hub.loop, hub.close):
                hub.close()

    def disown(self) -> None:
        """In a forked child: let go of every link."""
        for hub in self.all():
            hub.closed = True
            for link in hub.links():
                link.disown()


def current_hub() -> Hub:
    return parts[Hubs].current()
