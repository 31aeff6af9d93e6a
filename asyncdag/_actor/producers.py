"""The sender's end of a stream."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from time import perf_counter
from typing import Any

from .._codec.payloads import SIZED, Payload, size_of
from .._protocol.credit import ITEM_COST, STREAM_WINDOW, SendWindow
from .._protocol.messages import ITEM, End
from .._transport import service
from .._transport.writing import QUICK_SECONDS
from .context import Activity
from .edges import Outlet
from .packing import Pack

_TURN_SECONDS = 0.001
"""How long a producer that never awaits may keep its loop from turning."""


class Producer:
    """Runs a streaming node's generator, as fast as its slowest reader allows."""

    def __init__(self, call: Activity, attempt_id: int, generator: AsyncGenerator[Any, None]) -> None:
        self.generator = generator
        self.opened: list[Outlet] = []
        self.readers: dict[int, tuple[Outlet, SendWindow]] = {}
        """Those that have not left, by edge."""
        self.closing = False
        self._call = call
        self._attempt_id = attempt_id
        self._waiter: asyncio.Future[None] | None = None
        self._interrupted = False

    def add_reader(self, outlet: Outlet) -> None:
        self.opened.append(outlet)
        if outlet.link.open:
            self.readers[outlet.edge.id] = outlet, SendWindow(STREAM_WINDOW)

    @property
    def _deserted(self) -> bool:
        return bool(self.opened) and not self.readers

    async def run(self, pack: Pack) -> None:
        try:
            await self._pump(pack)
        except asyncio.CancelledError:
            if not self._interrupted or self._call.cancelled:
                raise
            assert self._call.task is not None
            self._call.task.uncancel()
        finally:
            self.closing = True
            await self.generator.aclose()

    async def _pump(self, pack: Pack) -> None:
        call, attempt_id, readers = self._call, self._attempt_id, self.readers
        writer = call.resources.hub.writer
        ids = [outlet.edge.id for outlet in self.opened]
        turned = 0.0
        writer.settle()
        while readers or not ids:
            before = perf_counter()
            try:
                item = await anext(self.generator)
            except StopAsyncIteration:
                return
            payloads, full = pack(item), False
            del item  # so that memory which only the item refers to can be passed on
            for index, payload in enumerate(payloads):
                if reader := readers.get(edge := ids[index]):
                    outlet, window = reader
                    size = size_of(payload) if type(payload) in SIZED else 0
                    cost = size if size > ITEM_COST else ITEM_COST
                    outlet.link.send_fields(ITEM, (outlet.port, edge, cost, attempt_id, payload))
                    window.room -= cost
                    outlet.room -= cost  # which holds back only the streams that have yet to start
                    full = full or window.room <= 0
            now = perf_counter()
            writer.settle(not turned or now - before > QUICK_SECONDS)
            while full and any(window.full for _, window in readers.values()):
                self._waiter = call.resources.loop.create_future()
                await call.aside(self._waiter, "its slowest reader")
            if now - turned > _TURN_SECONDS:
                await asyncio.sleep(0)
                turned = perf_counter()

    def ack(self, edge: int, cost: int) -> None:
        if (reader := self.readers.get(edge)) and reader[1].ack(cost):
            self._wake()

    def leave(self, edge: int) -> None:
        self.readers.pop(edge, None)
        self._wake()
        task = self._call.task
        # The generator may be waiting for something that never comes.
        if not self._deserted or self.closing or self._call.cancelled:
            return
        if task is not None and task is not asyncio.current_task(task.get_loop()):
            self.closing = self._interrupted = True
            task.cancel()

    def _wake(self) -> None:
        if self._waiter is not None:
            service.wake(self._waiter)

    def end(self, ending: Payload) -> None:
        for outlet in self.opened:
            outlet.link.send(End(outlet.port, outlet.edge.id, self._attempt_id, ending))
