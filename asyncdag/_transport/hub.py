"""`Hub`, which holds one loop's links and ports, and `Hubs`, which creates and finds the hub of each loop.

Higher layers start from `current_hub()`. They register receivers in its `ports`, and get links from `reach` or
`connect`.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import itertools
import os
import secrets
import socket
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar

from .._interfaces import Gone
from .._parts import parts
from .._weak import WeakTable
from .._wire.addresses import Address
from .._wire.failures import Failure
from . import service, settings, spawn_lock
from .guest_loop import GuestLoop
from .link import Link, LoopbackLink, Receiver
from .shm.pools import ProcessSegmentPool
from .sockets.connection import Connection
from .sockets.dialler import Unreachable, dial
from .sockets.poller import Poller
from .sockets.silence import BEAT_TICKS, SilenceWatch
from .sockets.socket_link import SocketLink

K = TypeVar("K")
T = TypeVar("T")

Reached: TypeAlias = Callable[[Link | Failure], None]
"""A callback that is given the requested link, or the failure that explains why there is none."""
Dialled: TypeAlias = tuple[Address, Connection] | Failure
"""The outcome of dialling: the address and the connection after its handshake, or a failure."""

_ATTRIBUTE = "_asyncdag_hub"
"""The attribute of an event loop that holds the loop's hub."""


class Hub:
    """The links and ports of one event loop.

    The loop keeps its hub alive, and the session refers to the hub only weakly. So a loop that is dropped without being
    closed takes its links with it. Methods run on the hub's loop unless they say otherwise.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str, poll_seconds: float) -> None:
        self.loop = loop
        self.name = name
        self.closed = False
        self.ports: dict[int, Receiver] = {}
        self.itself = LoopbackLink(self.ports, name)
        """The link from this loop to itself. It is the first to close, so its `on_lost` reports the hub's closing."""
        self.dialled: dict[tuple[str, str | None], SocketLink] = {}
        """The links that this loop opened, by the actor's incarnation and the concurrency group."""
        self.accepted: dict[str, SocketLink] = {}
        """The links that other loops opened, by connection id, oldest first."""
        self.poller = Poller(loop, poll_seconds)
        self.writer = self.poller.writer
        self._residents: dict[object, Any] = {}
        self._connecting: dict[tuple[str, str | None], list[Reached]] = {}
        """The callbacks that wait for each dial in progress."""
        self._watches: dict[SocketLink, SilenceWatch] = {}
        self._checking = False

    def links(self) -> list[SocketLink]:
        """Return the open socket links, both dialled and accepted."""
        return list(self._watches)

    def resident(self, kind: Callable[[Hub], T]) -> T:
        """Return this loop's one instance of a higher layer's class. On first use, create it as `kind(hub)`."""
        if kind not in self._residents:
            self._residents[kind] = kind(self)
        resident: T = self._residents[kind]
        return resident

    def reach(self, address: Address, group: str | None, reached: Reached) -> None:
        """Call `reached` with the link to an actor's loop at a known address, dialling first if there is no link."""

        async def connect() -> Dialled:
            try:
                return address, await dial(address, group, self.name)
            except (Gone, Unreachable) as error:
                return Failure.unreachable(repr(address), str(error))

        if link := self.dialled.get((address.incarnation, group)):
            reached(link)
        else:
            self.connect(address.incarnation, group, connect, reached)

    def connect(
        self, key: str, group: str | None, connect: Callable[[], Coroutine[None, None, Dialled]], reached: Reached
    ) -> None:
        """Run `connect` on the service loop, make a link of its connection, and call `reached` on this loop.

        Concurrent requests with the same `key` and `group` share one run of `connect`. If the hub closes in the
        meantime, `reached` is never called.
        """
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
        """Make a link of a dialled connection. If there already is a link to the same loop, return that link."""
        key = address.incarnation, group
        if key not in self.dialled:
            self._add(self.dialled, key, connection, address).start_reading()
        return self.dialled[key]

    def accept(self, connection: Connection) -> None:
        """Make a link of a connection that the listener has accepted.

        This method runs on the service loop, so that the link sends heartbeats even while the hub's loop is blocked.
        """
        if not self.closed:
            link = self._add(self.accepted, connection.id, connection, None)
            service.post(self.loop, link.close if self.closed else link.start_reading)

    def _add(self, table: dict[K, SocketLink], key: K, connection: Connection, address: Address | None) -> SocketLink:
        link = table[key] = SocketLink(self.loop, self.ports, self.poller, connection.hand_off(), address)
        self._watches[link] = SilenceWatch(link)
        link.on_close = lambda: (table.pop(key, None), self._watches.pop(link, None))
        return link

    def supersede(self, link: Link) -> None:
        """Close the older accepted links from the same peer as `link`. A peer that dials again has abandoned them."""
        same: list[Link] = [other for other in list(self.accepted.values()) if other.peer == link.peer]
        if link in same:
            for older in same[: same.index(link)]:
                older.close()

    def beat(self) -> None:
        """From the service loop, send a heartbeat on each link, and schedule `_check` on the hub's own loop."""
        links = self.links()
        for link in links:
            link.beat()
        if links and not self._checking:
            self._checking = True
            service.post(self.loop, self._check)

    def _check(self) -> None:
        """Do the periodic upkeep: release idle shared memory, and look for links whose peers have gone silent."""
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
            spawn_lock.uninstall(self.loop)
        for link in [self.itself, *self.links()]:
            link.flush()
            link.close()
        self.ports.clear()
        self._residents.clear()


class Hubs:
    """The hubs of one session, with one for each loop that has used the library."""

    def __init__(self, polls: bool, common_ports: Mapping[int, Receiver]) -> None:
        """`common_ports` holds the receivers that every new hub starts with."""
        self._polls = polls
        self._common_ports = common_ports
        self._by_loop: WeakTable[int, Hub] = WeakTable()
        self._ticks = itertools.count()
        service.tickers().add(self._tick)

    def current(self) -> Hub:
        """Return the running loop's hub, and create it on first use."""
        loop = asyncio.get_running_loop()
        hub = self._by_loop.get(id(loop))
        if hub is None or hub.closed:
            self._prune()
            name = f"{service.PROCESS}/{secrets.token_hex(8)}/{describe_process()}"
            polls = self._polls and not isinstance(loop, GuestLoop)  # The guest loop's hosts poll for it.
            hub = Hub(loop, name, settings.poll_seconds() if polls else 0.0)
            hub.ports.update(self._common_ports)
            self._by_loop[id(loop)] = vars(loop)[_ATTRIBUTE] = hub
            spawn_lock.install(loop)
        return hub

    def holding(self, link: Link) -> Hub:
        """Return the hub that an open link belongs to."""
        return next(hub for hub in self._by_loop.snapshot() if link is hub.itself or link in hub.links())

    def all(self) -> list[Hub]:
        return [hub for hub in self._by_loop.snapshot() if not hub.closed]

    def _prune(self) -> None:
        """Close the hubs whose loops have been closed."""
        for hub in self.all():
            if hub.loop.is_closed():
                hub.close()

    def _tick(self) -> None:
        """On the service loop, prune at every tick. Once per heartbeat, also beat and release idle shared memory."""
        self._prune()
        if next(self._ticks) % BEAT_TICKS == 0:
            for hub in self.all():
                hub.beat()
            if pool := parts.get(ProcessSegmentPool):
                pool.shrink()

    def close(self) -> None:
        """Have each loop close its hub, or close the hub here if its loop has closed. This method is thread-safe."""
        service.tickers().discard(self._tick)
        for hub in self.all():
            if not service.post(hub.loop, hub.close):
                hub.close()

    def disown(self) -> None:
        """In a forked child, close the child's copy of every socket without disturbing the parent's links."""
        for hub in self.all():
            hub.closed = True
            for link in hub.links():
                link.disown()


_HOST = socket.gethostname()


def describe_process() -> str:
    """Name this process for people. Each hub's name, and so each `Link.peer`, ends with a slash and this text."""
    return f"process {os.getpid()} on {_HOST}"


def stop_polling(loop: asyncio.AbstractEventLoop) -> None:
    """On a loop that has handed work to another thread: sleep until more traffic comes, so that thread has the GIL."""
    if (hub := getattr(loop, _ATTRIBUTE, None)) is not None:
        hub.poller.rest()


def current_hub() -> Hub:
    """Return the running loop's hub, and create it on first use."""
    return parts[Hubs].current()
