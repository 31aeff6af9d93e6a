"""The producer's and the reader's end of a stream, joined by credits."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from .._codec.failures import unpack_failure, unreadable
from .._codec.payloads import size_of
from .._codec.values import decode
from .._graph.plans import Carries
from .._interfaces import Payload
from .._protocol.messages import CREDIT, END, ITEM, LEAVE, SKIP
from .._transport import service
from .._transport.hubs import BATCH_SECONDS
from .._transport.links import Link
from .context import CURRENT, aside
from .edges import Inlet, Outlet, pack

if TYPE_CHECKING:
    from .calls import Call

WINDOW_ITEMS = 1024
WINDOW_BYTES = 16 * 1024**2
_TURN_SECONDS = 0.001
"""How long a producer that never awaits may keep its loop from turning."""


class Inbox:
    """The items that have reached a reader."""

    def __init__(self, link: Link, inlet: Inlet, run: int, source: str) -> None:
        self.items: deque[Payload] = deque()
        self.ended = self.left = self.cut = False
        self.ending: Payload = None
        self.source = source
        self._link = link
        self._address = inlet.port, run, inlet.edge.id
        self._waiter: asyncio.Future[None] | None = None
        self._taken = self._taken_bytes = 0

    def add(self, payload: Payload) -> None:
        if not self.left:
            self.items.append(payload)
            if self._waiter is not None:
                self.wake()

    def end(self, ending: Payload) -> None:
        self.ended, self.ending = True, ending
        self.wake()

    def wake(self) -> None:
        if self._waiter is not None:
            service.wake(self._waiter)
            self._waiter = None

    async def wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await aside(self._waiter, f"an item from {self.source}")

    def take(self) -> Any:
        payload = self.items.popleft()
        self._taken += 1
        self._taken_bytes += size_of(payload)
        if self._taken >= WINDOW_ITEMS // 4 or self._taken_bytes >= WINDOW_BYTES // 4:
            self.credit()
        try:
            return decode(payload)
        except Exception as error:
            raise unreadable(f"An item of {self.source}", error) from error

    def credit(self) -> None:
        credit = CREDIT, *self._address, self._taken, self._taken_bytes
        self._taken = self._taken_bytes = 0
        self._link.send(credit)

    def leave(self, cut: bool = False) -> None:
        """`cut` says that this is not the reader's own wish."""
        if cut and not self.left and (self.items or not self.ended):
            self.cut = True
        if not self.left and not self.ended:
            self._link.send((LEAVE, *self._address))
        self.left = True
        self.items.clear()
        self.wake()


class Reader:
    """What a node gets in place of a streaming node's result."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._waiting = False

    def __aiter__(self) -> Self:
        if self._inbox.left and not self._inbox.cut:
            raise read_twice(self._inbox.source)
        return self

    async def __anext__(self) -> Any:
        inbox = self._inbox
        if self._waiting:
            raise RuntimeError(f"The stream of {inbox.source} is being read by another task.")
        while not inbox.items:
            if inbox.ended or inbox.left:
                raise self._ending()
            self._waiting = True
            try:
                await inbox.wait()
            finally:
                self._waiting = False
        return inbox.take()

    def _ending(self) -> BaseException:
        inbox = self._inbox
        inbox.leave()
        if inbox.cut:
            return RuntimeError(f"The stream of {inbox.source} was cut short, as the call that took it is over.")
        if inbox.ending is None:
            return StopAsyncIteration()
        if inbox.ending is not SKIP:
            return unpack_failure(inbox.ending)
        # The execution is over, and its caller has been told why. The order to cancel this call is on its way.
        if (call := CURRENT.get()) is not None:
            call.cancelled = True
        return asyncio.CancelledError()

    async def aclose(self) -> None:
        """Read no more. Once all of its readers have left, the producer is closed."""
        self._inbox.leave()

    def __del__(self) -> None:
        if not self._inbox.left:
            service.post(self._inbox._link.hub.loop, self._inbox.leave)


def read_twice(source: str) -> RuntimeError:
    return RuntimeError(f"The stream of {source} has been read already. Keep its items in a list to use them again.")


class _Window:
    __slots__ = ("bytes", "items", "outlet", "paced")

    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self.items = self.bytes = 0
        self.paced = not outlet.edge.late


class Producer:
    """Runs a streaming node's generator, as fast as its slowest reader allows."""

    def __init__(self, call: Call, generator: AsyncGenerator[Any, None]) -> None:
        self._call = call
        self.generator = generator
        self._outlets = [outlet for outlet in call.stage.outlets if outlet.edge.carries is Carries.STREAM]
        self.windows = {outlet.id: _Window(outlet) for outlet in self._outlets}
        """One for each reader that has not left."""
        self._waiter: asyncio.Future[None] | None = None
        self.closing = self._interrupted = False

    @property
    def _deserted(self) -> bool:
        return bool(self._outlets) and not self.windows

    async def run(self) -> None:
        for outlet in self._outlets:
            outlet.put(self._call.run, self._call.wire_details, None)
        try:
            await self._pump()
        except asyncio.CancelledError:
            if not self._interrupted or self._call.cancelled:
                raise
            assert self._call.task is not None
            self._call.task.uncancel()
        finally:
            self.closing = True
            await self.generator.aclose()

    async def _pump(self) -> None:
        call = self._call
        stage, hub, run = call.stage, call.host.hub, call.run
        what = f"An item of {stage.step.name}"
        edges = [outlet.edge for outlet in self._outlets]
        turned = 0.0
        hub.settle()
        while not self._deserted:
            before = perf_counter()
            try:
                item = await anext(self.generator)
            except StopAsyncIteration:
                return
            full = False
            for edge, payload in zip(edges, pack(edges, item, what, stage.handed_within), strict=True):
                if window := self.windows.get(edge.id):
                    window.items += 1
                    window.bytes += size_of(payload)
                    window.outlet.link.post((ITEM, window.outlet.port, run, edge.id, payload))
                    full = full or window.items >= WINDOW_ITEMS or window.bytes >= WINDOW_BYTES
            now = perf_counter()
            hub.settle(not turned or now - before > BATCH_SECONDS)
            while full and self._is_full():
                self._waiter = call.host.loop.create_future()
                await call.aside(self._waiter, "its slowest reader")
            if now - turned > _TURN_SECONDS:
                await asyncio.sleep(0)
                turned = perf_counter()

    def _is_full(self) -> bool:
        return any(w.paced and (w.items >= WINDOW_ITEMS or w.bytes >= WINDOW_BYTES) for w in self.windows.values())

    def credit(self, edge: int, items: int, size: int) -> None:
        if window := self.windows.get(edge):
            window.items -= items
            window.bytes -= size
            window.paced = True
            self._wake()

    def leave(self, edge: int) -> None:
        self.windows.pop(edge, None)
        self._wake()
        task = self._call.task
        # The generator may be waiting for something that never comes.
        if self._deserted and not (self.closing or self._call.cancelled) and task not in (None, asyncio.current_task()):
            assert task is not None
            self.closing = self._interrupted = True
            task.cancel()

    def _wake(self) -> None:
        if self._waiter is not None:
            service.wake(self._waiter)

    def end(self, ending: Payload) -> None:
        for outlet in self._outlets:
            outlet.link.post((END, outlet.port, self._call.run, outlet.id, ending))
