"""The reader's end of a stream."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from .._codec.failures import Failure, unreadable
from .._codec.payloads import Payload
from .._codec.values import decode
from .._protocol.credit import STREAM_WINDOW, ReceiveWindow
from .._protocol.messages import SKIP, Ack, Leave
from .._transport import service
from .context import CURRENT, aside
from .edges import Inlet


class Inbox:
    """The items that have reached a reader."""

    def __init__(self, inlet: Inlet, attempt_id: int) -> None:
        self.items: deque[tuple[int, Payload]] = deque()
        """Each with the cost that is still to be acknowledged."""
        self.ended = self.left = self.cut = False
        self.ending: Payload = None
        self.raised: tuple[BaseException, int] | None = None
        """The exception that its reader was given as its ending, and the site where that began."""
        self.source = inlet.edge.source_name
        self._stuck = inlet.edge.late
        """Whether the reader cannot start yet, and so must not hold up the stream."""
        self._untaken: int | None = None if self._stuck else 0
        """The cost of the items so far, which counts against the edge until the stream has been taken up."""
        self._inlet = inlet
        self.loop = asyncio.get_running_loop()
        self._link = link = inlet.link
        self._leave = Leave(inlet.port, inlet.edge.id, attempt_id)
        self._window = ReceiveWindow(
            STREAM_WINDOW, lambda cost: link.send_now(Ack(inlet.port, inlet.edge.id, attempt_id, cost))
        )
        self._waiter: asyncio.Future[None] | None = None

    def take_up(self, *, reading: bool) -> None:
        """Let the edge start other streams. From now only this stream's own window holds its items back."""
        untaken, self._untaken = self._untaken, None
        self._stuck = self._stuck and not reading
        self._inlet.take(untaken or 0)

    def add(self, cost: int, payload: Payload) -> None:
        if self._untaken is None:
            self._inlet.take(cost)
        else:
            self._untaken += cost
        if self.left:
            return
        if self._stuck:
            self._window.take(cost)
            cost = 0
        self.items.append((cost, payload))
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

    def take(self, decode: Callable[[Payload], Any] = decode) -> Any:
        cost, payload = self.items.popleft()
        self._window.take(cost)
        try:
            return decode(payload)
        except Exception as error:
            raise unreadable(f"An item of {self.source}", error) from error

    def leave(self, cut: bool = False) -> None:
        """`cut` says that this is not the reader's own wish."""
        if cut and not self.left and (self.items or not self.ended):
            self.cut = True
        if not self.left and not self.ended:
            self._link.send_now(self._leave)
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
            failure = Failure.unpack(inbox.ending)
            inbox.raised = failure.error(), failure.site
            return inbox.raised[0]
        # The execution is over, and its caller has been told why. The order to cancel this call is on its way.
        if (call := CURRENT.get()) is not None:
            call.cancelled = True
        return asyncio.CancelledError()

    async def aclose(self) -> None:
        """Read no more. Once all of its readers have left, the producer is closed."""
        self._inbox.leave()

    def __del__(self) -> None:
        if not self._inbox.left:
            service.post(self._inbox.loop, self._inbox.leave)


def inbox_of(reader: Reader) -> Inbox:
    """Return what is behind a reader, which is for users and so has no attribute for it."""
    return reader._inbox


def read_twice(source: str) -> RuntimeError:
    return RuntimeError(f"The stream of {source} has been read already. Keep its items in a list to use them again.")
