"""`Attempt`, one try at an execution, and `AttemptTable`, the attempts that one deployment has in flight. No I/O.

An attempt is *concluded* when its driver can be told the outcome. It has *drained* when every edge to the caller has
delivered its one message, so that nothing of the attempt is running or in transit. A successful attempt does both at
once. One that fails or is cancelled is concluded first, and drains later.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from ..._runtime.edges import Envelope
from ..._runtime.streams import Inbox
from ..._transport import service
from ..._transport.link import Link
from ..._wire.failures import Failure
from ..._wire.messages import SKIP
from ..._wire.payloads import Payload
from .installer import Route

PENDING = NotImplemented
"""Stands in `Attempt.values` for an output that has not arrived."""


class LateListener(Protocol):
    """Hears what becomes of an attempt's other nodes, when they are left to finish after one node has failed."""

    def failed_too(self, failure: Failure) -> None:
        """Another of the nodes has failed."""

    def returned_late(self, payload: Payload) -> None:
        """One of the nodes has raised `Return` with this value."""

    def ran_out(self) -> None:
        """There is nothing more to hear: the nodes have all ended, or the attempt has been abandoned."""


class Attempt:
    """One try at running a plan, on one route."""

    __slots__ = (
        "_on_drained",
        "blamed",
        "cancelled",
        "concluded",
        "dequeued",
        "execution",
        "failure",
        "id",
        "in_flight",
        "inbox",
        "late_listener",
        "may_have_run",
        "missing",
        "returned",
        "route",
        "sent",
        "skipped",
        "values",
        "waiter",
    )

    def __init__(self, id: int, execution: int, route: Route, outputs: int, waiter: service.Waiter) -> None:
        self.id = id
        self.execution = execution
        self.route = route
        self.missing = outputs
        """How many of the edges to the caller have yet to deliver."""
        self.values: list[Payload] = [PENDING] * outputs
        """The payload of each edge to the caller, in the order of `Plan.outputs`."""
        self.waiter = waiter
        """Woken when the attempt is concluded, or when its stream begins."""
        self.may_have_run = False
        """Whether any of its nodes may have run. If none has, it can be sent elsewhere without spending a retry."""
        self.in_flight = self.concluded = self.cancelled = self.skipped = False
        """`in_flight`: sent, and not yet drained. `cancelled`: its placements have been sent `Cancel`. `skipped`: an
        edge to the caller has delivered a skip."""
        self.failure: Failure | None = None
        self.blamed: Link | None = None
        """The link to the loop on which the attempt failed, if that is known."""
        self.returned: tuple[Payload] | None = None
        """The value of a `Return` that a node raised. It is in a tuple because a payload can be `None`."""
        self.inbox: Inbox | None = None
        """The items of the result, if that is a stream and it has begun."""
        self.dequeued: asyncio.Event | None = None
        """`None` unless the attempt has had to wait to be sent. The event is set when that wait is over."""
        self.late_listener: LateListener | None = None
        """With a listener, a failure leaves the attempt's other nodes to finish. Without one, it cancels them."""
        self.sent: tuple[Envelope, Sequence[Payload]] | None = None
        """The envelope and payloads that were sent, kept so that the attempt can move to another replica. It is `None`
        if the plan allows no move, or if a payload is large."""
        self._on_drained: tuple[Callable[[], object], ...] = ()

    def when_drained(self, callback: Callable[[], object]) -> None:
        self._on_drained += (callback,)

    def conclude(self, failure: Failure | None = None) -> None:
        """Record the outcome, unless there is one already, and wake the driver."""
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
    """What an `AttemptTable` needs its deployment to tell the placements."""

    def cancelled(self, attempt: Attempt) -> None:
        """An attempt in flight is to be cancelled."""

    def drained(self, attempt: Attempt) -> None:
        """A cancelled attempt has drained. This is not called for other attempts."""


class AttemptTable:
    """The attempts that one deployment has sent, and that have not drained."""

    def __init__(self, events: AttemptEvents, *, cancels: bool) -> None:
        """Without `cancels`, an attempt that fails or is abandoned runs on, as a sequential graph's must."""
        self.by_id: dict[int, Attempt] = {}
        self._events = events
        self._cancels = cancels

    def add(self, attempt: Attempt) -> None:
        attempt.may_have_run = attempt.in_flight = True
        self.by_id[attempt.id] = attempt
        if not attempt.missing:
            self._drain(attempt)

    def record(self, attempt: Attempt, position: int, payload: Payload) -> None:
        """Record what an edge to the caller has delivered. `position` is the edge's index in `Plan.outputs`."""
        # Nobody will read the value of an attempt that is already concluded, so drop it.
        attempt.values[position] = None if attempt.concluded and payload is not SKIP else payload
        attempt.missing -= 1
        if payload is SKIP:
            attempt.skipped = True
        # A skip can overtake the message that gives its cause, which comes by another link. Wait for that message.
        if not attempt.missing and (attempt.concluded or not attempt.skipped):
            self._drain(attempt)

    def fail(self, attempt: Attempt, failure: Failure, blamed: Link | None = None) -> None:
        """Conclude an attempt with a failure, and cancel its other nodes unless it has a late listener."""
        if not attempt.concluded:
            attempt.blamed = blamed
        elif attempt.late_listener is not None:
            attempt.late_listener.failed_too(failure)
        if attempt.late_listener is not None and attempt.may_have_run and attempt.missing:
            attempt.conclude(failure)
        else:
            self.abandon(attempt, failure)

    def abandon(self, attempt: Attempt, failure: Failure | None = None) -> None:
        """Conclude an attempt early, and cancel what is left of it."""
        late_listener, attempt.late_listener = attempt.late_listener, None
        attempt.conclude(failure)
        if late_listener is not None:
            late_listener.ran_out()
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
        if attempt.late_listener is not None:
            late_listener, attempt.late_listener = attempt.late_listener, None
            late_listener.ran_out()
        if attempt._on_drained:
            callbacks, attempt._on_drained = attempt._on_drained, ()
            for callback in callbacks:
                callback()

    def all_concluded(self) -> bool:
        """Return whether every attempt is concluded, and no late listener is waiting to hear more."""
        # Look at the newest first, since the oldest may be a long run of abandoned attempts.
        return all(attempt.concluded and not attempt.late_listener for attempt in reversed(self.by_id.values()))

    def end_all(self, failure: Failure) -> None:
        """Fail and drain every attempt at once, because no more messages will be received."""
        for attempt in list(self.by_id.values()):
            attempt.conclude(failure)
            attempt.cancelled = False
            self._drain(attempt)
