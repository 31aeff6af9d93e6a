"""`Sequencer`, which restores the order in which one caller made its `.remote()` calls to one loop.

A backend delivers calls in any order, and never delivers a call that was cancelled early or whose argument failed. So
each call has a sequence number, and also carries the number of the latest earlier call that the caller had not seen
end. A call waits until the actor has sent that earlier call to the loop, or until a `Progress` report from the caller
shows that no earlier call is still to come.
"""

from __future__ import annotations

import asyncio
import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple, Self

from .._errors import Error
from .._transport import service


class Progress(NamedTuple):
    """A caller's report that all its calls numbered below `before` have ended, except for those in `unfinished`."""

    before: int
    unfinished: Sequence[int]
    """In ascending order."""

    def latest_unfinished(self, number: int) -> int:
        """Return the highest number, up to and including `number`, of a call that may not have ended, or 0 if none."""
        if number >= self.before:
            return number
        count = bisect.bisect_right(self.unfinished, number)
        return self.unfinished[count - 1] if count else 0


class Sequencer:
    """Orders the calls from one caller to one loop. Use it only on the event loop where those calls arrive."""

    __slots__ = ("_progress", "_sent", "_tickets", "batched")

    def __init__(self) -> None:
        self._tickets: list[Ticket] = []
        """A heap of the calls that have arrived, and that later calls must still wait for."""
        self._sent = 0
        """Every call up to this number has been sent to its loop, or has ended."""
        self._progress = Progress(0, ())
        self.batched: dict[asyncio.Future[None], str] = {}
        """The calls of batch methods that have been let through and have not ended.

        Each key is a future that is done when the call ends, and its value is the name of the method.
        """

    @property
    def is_idle(self) -> bool:
        return not self._tickets and not self.batched

    @property
    def is_stalled(self) -> bool:
        """Whether the first waiting call is waiting for an earlier call that has not arrived."""
        return bool(self._tickets) and self._progress.latest_unfinished(self._tickets[0].previous) > self._sent

    def arrive(self, number: int, previous: int) -> Ticket:
        """Register a call that has arrived, and that must follow the call numbered `previous`."""
        ticket = Ticket(self, number, previous)
        heapq.heappush(self._tickets, ticket)
        self.advance()
        return ticket

    def hear(self, progress: Progress) -> None:
        """Apply a report from the caller, unless a newer report has already come."""
        if progress.before > self._progress.before:
            self._progress = progress
            self.advance()

    def advance(self) -> None:
        """Drop the released tickets at the front, and wake the next call if no earlier call is missing."""
        while self._tickets and not self.is_stalled:
            first = self._tickets[0]
            if not first.released:
                service.wake(first.due)
                return
            heapq.heappop(self._tickets)
            self._sent = max(self._sent, first.number)

    def abandon(self) -> None:
        """Fail the waiting calls, because their caller died before an earlier call was delivered."""
        tickets, self._tickets = self._tickets, []
        for ticket in tickets:
            if not ticket.released and not ticket.due.done():
                ticket.due.set_exception(Error("The caller has died, and an earlier call of its own never arrived."))


class Ticket:
    """One call's place in the order. It is a context manager, and the `with` block must span the whole call."""

    __slots__ = ("_ended", "_sequencer", "due", "number", "previous", "released")

    def __init__(self, sequencer: Sequencer, number: int, previous: int) -> None:
        self._sequencer = sequencer
        self.number = number
        self.previous = previous
        self.due: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.released = False
        self._ended: asyncio.Future[None] | None = None

    def __lt__(self, other: Ticket) -> bool:
        return self.number < other.number

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._ended is not None:
            del self._sequencer.batched[self._ended]
            self._ended.set_result(None)
        self.release()

    async def wait(self, batch_method: str | None) -> None:
        """Wait until the call may be sent to its loop. `batch_method` is the method's name, if it is a batch method."""
        await self.due
        # A batch item runs some time after it reaches the loop, so a later call could overtake it. Therefore wait for
        # the earlier items to end, unless this call is another item of the same method.
        batched = self._sequencer.batched
        if batched and next(reversed(batched.values())) != batch_method:
            await asyncio.wait(list(batched))
        if batch_method is not None:
            self._ended = self.due.get_loop().create_future()
            batched[self._ended] = batch_method

    def release(self) -> None:
        """Let the next call go, once this one is sent. A loop starts one link's calls in the order they were sent."""
        if not self.released:
            self.released = True
            self._sequencer.advance()
