"""`Journal`, which numbers one run's new events and writes them to the store."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Sequence

from .._errors import Error
from .._store.committer import Committer
from .._store.leases import Lease
from . import tables
from .history import BEGUN, CANCEL, MESSAGE, REPLICA, WAIT, YIELD, Event, Message
from .replay import Ending
from .steps import Step
from .tables import RUNNING, WAITING, Save, State


class Journal:
    """Writes one run's events, in order, under one lease.

    Events are gathered until `flush`, which makes one write of them. So an event shares its commit with the `BEGUN`
    events of the steps that the function makes on seeing it, and a step costs one commit.
    """

    def __init__(
        self,
        committer: Committer,
        lease: Lease,
        key: str,
        history: Sequence[Event],
        state: State,
        on_event: Callable[[Event], None],
        on_stored: Callable[[], None],
    ) -> None:
        """`on_event` gets each event that the function is to see. `on_stored` is called when all that has been flushed
        is on disk."""
        self.key = key
        self.length = len(history)
        self.committer = committer
        self._lease = lease
        self._listeners: tuple[Callable[[Event], None], Callable[[], None]] | None = on_event, on_stored
        """It is `None` once the journal has been closed."""
        self._time, self._last_kind = history[-1].time, history[-1].kind
        self._items = sum(event.kind == YIELD for event in history)
        self._received = 0
        """The number of the latest message that has been moved to the history."""
        self._state = state
        """The run's status, as it was last written."""
        self._events: list[Event] = []
        self._new_items: list[tuple[int, bytes]] = []
        self._taken: list[int] = []
        self._callbacks: list[Callable[[], object]] = []
        """These four are gathered for the next write: events, items, the numbers of messages, and what to call then."""
        self._notes: list[tuple[Step, bytes]] = []
        """The `REPLICA` events that wait for another event."""
        self.writes = 0
        """How many flushes are on their way to the disk."""

    @property
    def unstored(self) -> bool:
        return bool(self.writes or self._events)

    async def confirm_lease(self) -> bool:
        """Return whether the lease is still held. This asks the store only if the process has been held up."""
        if not self._lease.is_certain:
            try:
                await self.committer.confirm(self._lease)
            except Error:
                return False
        return True

    def append(
        self,
        kind: str,
        step: Step | None = None,
        value: bytes | None = None,
        *,
        item: bytes | None = None,
        message: Message | None = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        """Add an event for the function, and with it an `item` of the run's stream, or the taking of a `message`.

        `then` is called once the event is on disk.
        """
        if self._listeners is None:
            return
        if message is None:
            event = self._add(kind, None if step is None else step.name, step, None, value)
        else:
            event = self._add(kind, message.name, None, message.sent, value)
            self._taken.append(message.number)
        if item is not None:
            self._new_items.append((self._items, item))
            self._items += 1
        if then is not None:
            self._callbacks.append(then)
        self._listeners[0](event)

    def flush(self) -> None:
        """Write the events that have been gathered, if there are any."""
        if self._events and (write := self._write(State(RUNNING, 0))) is not None:
            self.writes += 1
            write.add_done_callback(self._stored)

    def forget_nested(self, step: Step) -> None:
        """Forget any runs that a step has started while it was in flight in an earlier process."""
        self.committer.write(tables.forget_nested, (self.key, step.number), self._lease)

    def receive(self, messages: Sequence[Message]) -> None:
        """Move messages to the history, leaving out any that have been moved since they were read."""
        for message in messages:
            if message.number > self._received:
                self._received = message.number
                self.append(CANCEL if message.name is None else MESSAGE, None, message.value, message=message)

    def note_begun(self, step: Step) -> None:
        step.is_stored = True
        self._add(BEGUN, step.name, step, None, None)

    def note_replica(self, step: Step, value: bytes) -> None:
        """Add a `REPLICA` event, which is written with the next event."""
        if self._listeners is not None:
            self._notes.append((step, value))

    def note_waiting(self, awaited: str, deadline: float | None) -> None:
        """Write that the function waits only for the messages `awaited`, and for any timer."""
        if self._last_kind != WAIT:
            self._add(WAIT, awaited, None, None, None)
        self._write(State(WAITING, deadline))

    def close(self, ending: Ending | None = None, release: bool = False) -> asyncio.Future[None] | None:
        """Write what has been gathered and any `ending`, and nothing afterwards. With `release`, let any process take
        the run."""
        self._listeners = None
        if ending is None:
            return self._write((State(RUNNING, 0) if self._events else self._state)._replace(release=release))
        return self._write(State(ending.status, None, True, ending.reason, ending.outcome))

    def _stored(self, write: asyncio.Future[None]) -> None:
        # A write fails only if the lease is over, and the scheduler then drops all its runs.
        if write.exception() is None and self._listeners is not None:
            self.writes -= 1
            if not self.writes:
                self._listeners[1]()

    def _add(self, kind: str, name: str | None, step: Step | None, sent: float | None, value: bytes | None) -> Event:
        notes, self._notes = self._notes, []
        for noted, replica in notes:
            self._add(REPLICA, noted.name, noted, None, replica)
        self._time, self._last_kind = max(time.time(), self._time), kind
        number, digest = (None, None) if step is None else (step.number, step.digest)
        self._events.append(event := Event(self.length, kind, self._time, number, name, digest, sent, value))
        self.length += 1
        return event

    def _write(self, state: State) -> asyncio.Future[None] | None:
        change, self._state = None if state == self._state else state, state
        if change is None and not self._events:
            return None
        save = Save(self.key, self._events, change, self._new_items, self._taken)
        write = self.committer.write(tables.save, save, self._lease)
        if self._callbacks:
            write.add_done_callback(functools.partial(_call_all, self._callbacks))
        self._events, self._new_items, self._taken, self._callbacks = [], [], [], []
        return write


def _call_all(callbacks: list[Callable[[], object]], write: asyncio.Future[None]) -> None:
    if write.exception() is None:
        for callback in callbacks:
            callback()
