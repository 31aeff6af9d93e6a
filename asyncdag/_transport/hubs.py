"""A hub holds one loop's links and ports, and decides when they are written and how long the loop polls."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import ctypes
import itertools
import secrets
from collections.abc import Callable, Coroutine, Mapping
from time import perf_counter
from typing import Any, Protocol, TypeAlias

from .._interfaces import Address, current_backend
from .._protocol.frames import HEADER
from .._protocol.messages import MEMORY_PORT
from . import service, settings
from .connections import Connection
from .dialling import dial
from .links import Link, MemoryPort, SocketLink
from .silence import BEAT_TICKS, check_silence

BATCH_SECONDS = 100e-6
"""How long output may gather, on a busy loop, before it is worth a write of its own."""
_BACKSTOP_SECONDS = 0.005
_LATE_SECONDS = 12e-6
"""A yield that takes this long has let another process run, so the core is not spare."""
_GAIN_SECONDS = 5e-6
"""About what polling saves each time that there is traffic."""
_MAX_LOSS_SECONDS = 0.0015
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5

_sched_yield = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL from this process's other loops

Reached: TypeAlias = Callable[[Link | BaseException], None]
"""Is given the link, or the reason why there is none."""


class Port(Protocol):
    @property
    def handlers(self) -> Mapping[int, Callable[..., None]]: ...


common_ports: dict[int, Port] = {MEMORY_PORT: MemoryPort()}
"""The ports that every hub has."""

_hubs: dict[asyncio.AbstractEventLoop, Hub] = {}
_numbers = itertools.count()
_ticks = itertools.count()


def new_port() -> int:
    """Give a port number that is unique in the cluster, as are the million or so after it."""
    return 1 << 61 | secrets.randbits(61)


def current_hub() -> Hub:
    loop = asyncio.get_running_loop()
    if loop not in _hubs:
        _sweep()
        _hubs[loop] = Hub(loop)
        service.tickers.add(_tick)
    return _hubs[loop]


def all_hubs() -> list[Hub]:
    return list(_hubs.values())


def _sweep() -> None:
    for hub in all_hubs():
        if hub.loop.is_closed():
            hub.close()


def _tick() -> None:
    _sweep()
    if next(_ticks) % BEAT_TICKS == 0:
        for hub in all_hubs():
            hub.beat()


class Hub:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.name = f"{service.PROCESS}/{next(_numbers)}"
        self.closed = False
        self.ports = dict(common_ports)
        self.itself = Link(self, self.name)
        self.dialled: dict[tuple[str, str | None], SocketLink] = {}
        self.accepted: dict[str, SocketLink] = {}
        self.residents: dict[type, Any] = {}
        """What higher layers keep for each loop."""
        self.dirty: dict[SocketLink, None] = {}
        self.clogged: dict[SocketLink, None] = {}
        self.buffer = memoryview(bytearray(256 * 1024))
        self.first_body = self.buffer[HEADER.size :]
        self._context = contextvars.Context()
        self._connecting: dict[object, list[Reached]] = {}
        self._flushed_at = 0.0
        self._scheduled = self._stirred = self._watched = self._checking = False
        self._poll_seconds = settings.poll_seconds() if current_backend().polls else 0.0
        self.polling = self._poll_seconds > 0
        self._poll_until = self._paused_until = self._loss = 0.0
        self._pause = _SHORTEST_PAUSE

    def links(self) -> list[SocketLink]:
        return [*self.dialled.values(), *self.accepted.values()]

    # Writing

    def flush(self) -> None:
        dirty, self.dirty = self.dirty, {}
        for link in dirty:
            link.flush()
        self._flushed_at = perf_counter()

    def settle(self, alone: bool = False) -> None:
        """Write now if the sender is `alone` or enough has gathered, and otherwise at the end of this turn."""
        if alone or perf_counter() - self._flushed_at > BATCH_SECONDS:
            self.flush()
            if not self.polling:
                return
        elif not self._watched:
            self.watch()
        self.stir()

    def watch(self) -> None:
        """Have the service thread write for this loop, should a call block it while output is waiting."""
        if not self._watched:
            self._watched = True
            service.post(service.loop(), self._backstop, None)

    def _backstop(self, flushed_at: float | None) -> None:
        if flushed_at == self._flushed_at:
            self._watched = False  # before looking, so that output which comes later asks for a new watch
            for link in [*self.dirty, *self.clogged]:
                link.push()
            if not self.clogged or self._watched:
                return
            self._watched = True
        service.loop().call_later(_BACKSTOP_SECONDS, self._backstop, self._flushed_at)

    # Polling

    def stir(self) -> None:
        """Note traffic, after which more is likely soon."""
        self._stirred = True
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._turn, context=self._context)

    def _turn(self) -> None:
        if self.dirty:
            self.flush()
        now = perf_counter()
        if self._stirred and self.polling:
            # Do not yield yet: the tasks that the traffic woke are about to run.
            self._stirred = False
            self._loss = self._loss - _GAIN_SECONDS if self._loss > _GAIN_SECONDS else 0.0
            self._poll_until = now + self._poll_seconds
        elif now < self._poll_until:
            # Yield the core: with more loops than cores, a bare spin starves the peer that we are waiting for.
            _sched_yield()
            if (away := perf_counter() - now) > _LATE_SECONDS:
                self._loss += away
                if self._loss > _MAX_LOSS_SECONDS:
                    self._back_off()
        else:
            self._scheduled = False
            return
        self.loop.call_soon(self._turn, context=self._context)

    def _back_off(self) -> None:
        """Stop polling for a while, as it costs more than it saves: a busy process takes a time slice at each yield."""
        now = perf_counter()
        again = now - self._paused_until < 0.05
        self._pause = min(self._pause * 4, _LONGEST_PAUSE) if again else _SHORTEST_PAUSE
        self._paused_until = now + self._pause
        self._poll_until = self._loss = 0.0
        self.polling = False
        self.loop.call_later(self._pause, setattr, self, "polling", True, context=self._context)

    # Links

    def reach(self, address: Address, group: str | None, reached: Reached) -> None:
        """Get the link to a loop at a known address."""

        async def connect() -> tuple[Address, Connection]:
            return address, await dial(address, group, self.name)

        if link := self.dialled.get((address.life, group)):
            reached(link)
        else:
            self.connect(address.life, group, connect, reached)

    def connect(
        self,
        key: str,
        group: str | None,
        connect: Callable[[], Coroutine[Any, Any, tuple[Address, Connection]]],
        reached: Reached,
    ) -> None:
        """Run `connect` on the service loop, once for all who ask under the same key, and adopt its connection."""
        if (key, group) in self._connecting:
            self._connecting[key, group].append(reached)
            return
        self._connecting[key, group] = [reached]

        def done(future: concurrent.futures.Future[tuple[Address, Connection]]) -> None:
            if not future.cancelled():
                service.post(self.loop, self._connected, key, group, future)

        service.spawn(connect()).add_done_callback(done)

    def _connected(self, key: str, group: str | None, future: concurrent.futures.Future[Any]) -> None:
        if self.closed:
            return
        outcome: Link | BaseException | None = future.exception()
        if outcome is None:
            address, connection = future.result()
            if (address.life, group) not in self.dialled:
                self.dialled[address.life, group] = SocketLink(self, connection.claim(), address)
            outcome = self.dialled[address.life, group]
        for reached in self._connecting.pop((key, group)):
            reached(outcome)

    def accept(self, connection: Connection) -> None:
        if not self.closed:
            self.accepted[connection.id] = SocketLink(self, connection.claim(), None)

    def supersede(self, link: Link) -> None:
        """Close the links that came earlier from the same loop, which has given up on them."""
        same = [other for other in self.accepted.values() if other.peer == link.peer]
        if link in same:
            for older in same[: same.index(link)]:
                older.close()

    def remove(self, link: SocketLink) -> None:
        self.dialled = {key: other for key, other in self.dialled.items() if other is not link}
        self.accepted = {key: other for key, other in self.accepted.items() if other is not link}
        self.clogged.pop(link, None)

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
        for link in self.links():
            if link.memory:
                link.memory.shrink()
            check_silence(link)

    def detach(self) -> None:
        """From any thread: have the loop close this hub, and meanwhile make a new one if it needs one."""
        if _hubs.get(self.loop) is self:
            del _hubs[self.loop]
        if not service.post(self.loop, self.close):
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if _hubs.get(self.loop) is self:
            _hubs.pop(self.loop, None)
        for link in [self.itself, *self.links()]:
            link.flush()
            link.close()
        self.ports.clear()
        self.residents.clear()
