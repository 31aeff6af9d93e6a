"""The receiving end of a stream: `Inbox`, which buffers the items, and `Reader`, which a method iterates over."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from .._errors import Error
from .._transport import service, settings
from .._wire.credit import STREAM_WINDOW, ReceiveWindow
from .._wire.failures import Failure, unreadable
from .._wire.messages import SKIP, Ack, Leave
from .._wire.payloads import Payload, size_of
from .._wire.values import decode
from .context import CURRENT, wait_without_slot
from .edges import Inlet

_ITEM_BYTES = 100
"""About how much memory a buffered item takes besides its value."""


class Inbox:
    """Buffers the items of one attempt's stream for one reader, and returns credit as they are taken.

    Two windows apply. Each item counts against the stream's own window until the reader takes it. Until `take_up` is
    called, it also counts against the edge's window, which limits the streams whose readers have not started.
    """

    def __init__(self, inlet: Inlet, attempt_id: int) -> None:
        self.items: deque[tuple[int, Payload]] = deque()
        """Each item's payload, after the cost that is to be acknowledged when the item is taken."""
        self.ended = self.left = self.cut = False
        """`ended` says that the stream's end has arrived, and `left` that the reader has stopped reading.

        `cut` says that the reader was made to stop before it had read everything.
        """
        self.ending: Payload = None
        """How the stream ended: `None` normally, a packed `Failure`, or `SKIP` if its attempt was abandoned."""
        self.raised: tuple[BaseException, Failure] | None = None
        """The exception that the reader got at the stream's end, and the failure that it was made from."""
        self.source = inlet.edge.source_name
        self._reader_blocked = inlet.edge.late
        """Whether the reader cannot start until some stream has ended.

        Backpressure could then cause a deadlock, so items are acknowledged as they arrive.
        """
        self._edge_cost_owed: int | None = None if self._reader_blocked else 0
        """The cost of the items that still count against the edge's window, or `None` once items no longer do."""
        self._backlog = 0
        """About how many bytes have been buffered while the reader was blocked."""
        self._inlet = inlet
        self.loop = asyncio.get_running_loop()
        self._link = link = inlet.link
        self._leave = Leave(inlet.port, inlet.edge.id, attempt_id)
        self._window = ReceiveWindow(
            STREAM_WINDOW, lambda cost: link.send_now(Ack(inlet.port, inlet.edge.id, attempt_id, cost))
        )
        self._waiter: asyncio.Future[None] | None = None

    def take_up(self, *, reading: bool) -> None:
        """Stop counting the items against the edge's window, so that other streams on the edge can start.

        From then on, only the stream's own window holds its items back. `reading` says that the reader has started.
        """
        owed, self._edge_cost_owed = self._edge_cost_owed, None
        self._reader_blocked = self._reader_blocked and not reading
        self._inlet.take(owed or 0)

    def add(self, cost: int, payload: Payload) -> None:
        """Buffer an item that has arrived, unless the reader has left or the stream has ended."""
        if self._edge_cost_owed is None:
            self._inlet.take(cost)
        else:
            self._edge_cost_owed += cost
        if self.left or self.ended:
            return
        if self._reader_blocked:
            self._window.take(cost)
            cost = 0
            self._backlog += _ITEM_BYTES + size_of(payload)
            if self._backlog > settings.backlog_cap():
                self._overflow()
                return
        self.items.append((cost, payload))
        if self._waiter is not None:
            self.wake()

    def _overflow(self) -> None:
        """Leave a stream whose backlog has grown too large, and make the reader raise when it starts."""
        error = Error(
            f"A reader of {self.source} cannot start until a stream has ended, and the items that wait for it have "
            f"passed {settings.backlog_cap() >> 20:,} MiB. Give that reader a stream of its own."
        )
        self.items.clear()
        self._link.send_now(self._leave)
        self.end(Failure.raised(error, f"the stream of {self.source}").pack())

    def end(self, ending: Payload) -> None:
        if not self.ended:
            self.ended, self.ending = True, ending
        self.wake()

    def wake(self) -> None:
        if self._waiter is not None:
            service.wake(self._waiter)
            self._waiter = None

    async def wait(self) -> None:
        """Wait for an item or for the stream's end, without holding the running call's slot."""
        self._waiter = asyncio.get_running_loop().create_future()
        await wait_without_slot(self._waiter, f"an item from {self.source}")

    def take(self, decode: Callable[[Payload], Any] = decode) -> Any:
        """Remove the oldest item, return its credit, and decode it."""
        cost, payload = self.items.popleft()
        self._window.take(cost)
        try:
            return decode(payload)
        except Exception as error:
            raise unreadable(f"An item of {self.source}", error) from error

    def leave(self, cut: bool = False) -> None:
        """Drop the buffered items, and tell the sender to stop. `cut` says that this is not the reader's own choice."""
        if cut and not self.left and (self.items or not self.ended):
            self.cut = True
        if not self.left and not self.ended:
            self._link.send_now(self._leave)
        self.left = True
        self.items.clear()
        self.wake()


class Reader:
    """The async iterator that a method gets as an argument in place of a streaming node. It can be read only once."""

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
        """Leave the stream, and return the exception that ends the iteration."""
        inbox = self._inbox
        inbox.leave()
        if inbox.cut:
            return RuntimeError(f"The stream of {inbox.source} was cut short, as the call that took it is over.")
        if inbox.ending is None:
            return StopAsyncIteration()
        if inbox.ending is not SKIP:
            failure = Failure.unpack(inbox.ending)
            inbox.raised = failure.error(), failure
            return inbox.raised[0]
        # The attempt has been abandoned, and its caller has been told why. The message that cancels this call is on its
        # way, so act as if it had arrived.
        if (call := CURRENT.get()) is not None:
            call.cancelled = True
        return asyncio.CancelledError()

    async def aclose(self) -> None:
        """Stop reading. The method that produces the stream is closed once all of its readers have stopped."""
        self._inbox.leave()

    def __del__(self) -> None:
        if not self._inbox.left:
            service.post(self._inbox.loop, self._inbox.leave)


def inbox_of(reader: Reader) -> Inbox:
    """Return a reader's inbox. This is a function so that `Reader`, which users see, needs no public attribute."""
    return reader._inbox


def read_twice(source: str) -> RuntimeError:
    return RuntimeError(f"The stream of {source} has been read already. Keep its items in a list to use them again.")
