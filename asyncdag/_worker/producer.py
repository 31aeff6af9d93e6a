"""`Producer`, the sending end of a stream. The receiving end is in `_runtime/streams.py`."""

from __future__ import annotations

import asyncio
from time import perf_counter

from .._runtime.context import Activity
from .._runtime.edges import Outlet
from .._runtime.packer import Pack
from .._transport import service
from .._transport.sockets.write_scheduler import QUICK_SECONDS
from .._wire.credit import STREAM_WINDOW, SendWindow, item_cost
from .._wire.messages import ITEM, End
from .._wire.payloads import Payload
from .generators import items_of

_YIELD_SECONDS = 0.001
"""How long a generator that never awaits may run before the producer yields to the event loop."""


class Producer:
    """Runs a streaming node's generator and sends each item to every reader, as fast as the slowest reader allows."""

    def __init__(self, call: Activity, attempt_id: int, generator: object, name: str) -> None:
        self.generator = generator
        self._items = items_of(generator, name)
        self.opened: list[Outlet] = []
        """The outlets on which the stream was started. Each must be sent an `End`, even if its reader has left."""
        self.readers: dict[int, tuple[Outlet, SendWindow]] = {}
        """The outlet and the credit window of each reader that has not left, keyed by edge."""
        self.closing = False
        self._call = call
        self._attempt_id = attempt_id
        self._waiter: asyncio.Future[None] | None = None
        self._interrupted = False
        """Whether `leave` has cancelled the task. That ends the stream normally, and does not cancel the call."""

    def add_reader(self, outlet: Outlet) -> None:
        self.opened.append(outlet)
        if outlet.link.open:
            self.readers[outlet.edge.id] = outlet, SendWindow(STREAM_WINDOW)

    @property
    def _all_readers_left(self) -> bool:
        return bool(self.opened) and not self.readers

    async def run(self, pack: Pack) -> None:
        """Send items until the generator ends or all the readers have left, and then close the generator."""
        try:
            await self._pump(pack)
        except asyncio.CancelledError:
            if not self._interrupted or self._call.cancelled:
                raise
            assert self._call.task is not None
            self._call.task.uncancel()
        finally:
            self.closing = True
            await self._items.aclose()

    async def _pump(self, pack: Pack) -> None:
        call, attempt_id, readers = self._call, self._attempt_id, self.readers
        writer = call.resources.hub.writer
        ids = [outlet.edge.id for outlet in self.opened]
        yielded_at = 0.0
        writer.settle()
        while readers or not ids:
            before = perf_counter()
            try:
                item = await anext(self._items)
            except StopAsyncIteration:
                return
            payloads, full = pack(item), False
            del item  # Shared memory that only the item refers to can then be handed to the reader uncopied.
            for index, payload in enumerate(payloads):
                if reader := readers.get(edge := ids[index]):
                    outlet, window = reader
                    cost = item_cost(payload)
                    outlet.link.send_fields(ITEM, (outlet.port, edge, cost, attempt_id, payload))
                    window.charge(cost)
                    outlet.charge(cost)  # The edge's window holds back only the streams that have yet to start.
                    full = full or window.full
            now = perf_counter()
            writer.settle(not yielded_at or now - before > QUICK_SECONDS)
            while full and any(window.full for _, window in readers.values()):
                self._waiter = call.resources.loop.create_future()
                await call.wait_without_slot(self._waiter, "its slowest reader")
            if now - yielded_at > _YIELD_SECONDS:
                await asyncio.sleep(0)
                yielded_at = perf_counter()

    def ack(self, edge: int, cost: int) -> None:
        if (reader := self.readers.get(edge)) and reader[1].ack(cost):
            self._wake()

    def leave(self, edge: int) -> None:
        """Remove a reader. If it was the last, interrupt the generator, which may be waiting indefinitely."""
        self.readers.pop(edge, None)
        self._wake()
        task = self._call.task
        if not self._all_readers_left or self.closing or self._call.cancelled:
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
