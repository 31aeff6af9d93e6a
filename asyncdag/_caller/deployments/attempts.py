"""The tries at executions that one deployment has in flight. No I/O.

An attempt is concluded when its caller can be told the outcome. It is drained when it has heard from all of its edges,
so that nothing of it is running or on its way. One that fails or is cancelled is concluded first.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from ..._actor.streams import Inbox
from ..._codec.failures import Failure
from ..._codec.payloads import Payload
from ..._protocol.messages import SKIP
from ..._transport import service
from ..._transport.links import Link
from .installing import Route

PENDING = NotImplemented


class Attempt:
    # Most attempts never read these, and so do not pay for setting them.
    taken = False
    """Whether anything of it may have run. If not, it can go elsewhere without spending a retry."""
    in_flight = False
    blamed: Link | None = None
    """The link to the loop where it failed."""
    dequeued: asyncio.Event | None = None
    """If it has had to wait to be sent, this is set when that wait is over."""

    def __init__(self, id: int, execution: int, route: Route, outputs: int, waiter: asyncio.Future[None]) -> None:
        self.id = id
        self.execution = execution
        self.route = route
        self.missing = outputs
        self.values: list[Payload] = [PENDING] * outputs
        self.waiter = waiter
        """Is done when the attempt is concluded, or its stream has begun."""
        self.concluded = self.cancelled = self.skipped = False
        self.failure: Failure | None = None
        self.returned: tuple[Payload] | None = None
        self.inbox: Inbox | None = None
        self.on_drained: Callable[[], object] | None = None

    def conclude(self, failure: Failure | None = None) -> None:
        if not self.concluded:
            self.concluded, self.failure = True, failure
        service.wake(self.waiter)
        if self.inbox is not None:
            self.inbox.wake()

    def open_stream(self, inbox: Inbox) -> None:
        self.inbox = inbox
        inbox.take_up(reading=True)
        inbox.left = self.concluded
        service.wake(self.waiter)


class AttemptEvents(Protocol):
    def cancelled(self, attempt: Attempt) -> None: ...

    def drained(self, attempt: Attempt) -> None:
        """Is called only for one that was cancelled."""


class AttemptTable:
    def __init__(self, events: AttemptEvents, *, cancels: bool) -> None:
        """Without `cancels`, an abandoned attempt runs on."""
        self.by_id: dict[int, Attempt] = {}
        self._events = events
        self._cancels = cancels

    def add(self, attempt: Attempt) -> None:
        attempt.taken = attempt.in_flight = True
        self.by_id[attempt.id] = attempt
        if not attempt.missing:
            self._drain(attempt)

    def record(self, attempt: Attempt, position: int, payload: Payload) -> None:
        """Note what one of the caller's edges has brought."""
        attempt.values[position] = None if attempt.concluded else payload  # nobody will read it
        attempt.missing -= 1
        if payload is SKIP:
            attempt.skipped = True
        # A skip can overtake the news of its cause, which comes by another link.
        if not attempt.missing and (attempt.concluded or not attempt.skipped):
            self._drain(attempt)

    def abandon(self, attempt: Attempt, failure: Failure | None = None, blamed: Link | None = None) -> None:
        """Conclude an attempt early, and cancel what is left of it."""
        if blamed is not None and not attempt.concluded:
            attempt.blamed = blamed
        attempt.conclude(failure)
        if not attempt.in_flight:
            return
        if not attempt.missing:
            self._drain(attempt)
        elif self._cancels and not attempt.cancelled:
            attempt.cancelled = True
            self._events.cancelled(attempt)

    def _drain(self, attempt: Attempt) -> None:
        attempt.conclude()
        attempt.in_flight = False
        del self.by_id[attempt.id]
        if attempt.cancelled:
            self._events.drained(attempt)
        if attempt.on_drained is not None:
            attempt.on_drained()

    def all_concluded(self) -> bool:
        # The newest first, as the oldest may be many that were abandoned.
        return all(attempt.concluded for attempt in reversed(self.by_id.values()))

    def end_all(self, failure: Failure) -> None:
        """Stop waiting for edges, as nothing more will be heard."""
        for attempt in list(self.by_id.values()):
            attempt.conclude(failure)
            attempt.cancelled = False
            self._drain(attempt)
