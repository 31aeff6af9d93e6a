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
from .history import BEGUN, CANCEL, MESSAGE, WAIT, YIELD, Event, Message
from .replay import Ending
from .steps import Step
from .tables import RUNNING, WAITING, Save, State

_NOTE_SECONDS = 0.01
"""How long a note is held back, in case an event makes it needless."""


class Journal:
    """Writes one run's events, in order, under one lease.

    An event that the function is to see is written at once, and handed to `on_stored` when it is on disk. That a step
    has begun, or that the run waits, is only a *note*: nothing waits for it, and it is dropped if it is out of date
    before it has been written. So a quick step costs one event and one commit.
    """

    def __init__(
        self,
        committer: Committer,
        lease: Lease,
        key: str,
        history: Sequence[Event],
        state: State,
        on_stored: Callable[[Event], None],
    ) -> None:
        self.key = key
        self.length = len(history)
        self.unstored = 0
        """How many events for the function are on their way to the disk."""
        self._committer = committer
        self._lease = lease
        self._on_stored: Callable[[Event], None] | None = on_stored
        """It is `None` once the journal has been closed."""
        self._time, self._last_kind = history[-1].time, history[-1].kind
        self._items = sum(event.kind == YIELD for event in history)
        self._received = 0
        """The number of the latest message that has been moved to the history."""
        self._state = state
        """The run's status, as it was last written."""
        self._begun: dict[Step, None] = {}
        self._waiting: tuple[str, float | None] | None = None
        """If the run is to be noted as waiting: the `name` of the `WAIT` event, and the deadline."""
        self._timer: asyncio.TimerHandle | None = None

    async def confirm_lease(self) -> bool:
        """Return whether the lease is still held. This asks the store only if the process has been held up."""
        if not self._lease.is_certain:
            try:
                await self._committer.confirm(self._lease)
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
    ) -> None:
        """Write an event for the function, and with it an `item` of the run's stream, or the taking of a `message`."""
        if self._on_stored is None:
            return
        if step is not None:
            self._begun.pop(step, None)
        self._waiting = None
        if message is None:
            event = self._event(kind, None if step is None else step.name, step, None, value)
        else:
            event = self._event(kind, message.name, None, message.sent, value)
        items = () if item is None else ((self._items, item),)
        self._items += len(items)
        self.unstored += 1
        save = Save(self.key, (event,), self._change(State(RUNNING, 0)), items, message and message.number)
        self._committer.write(tables.save, save, self._lease).add_done_callback(functools.partial(self._stored, event))

    def receive(self, messages: Sequence[Message]) -> None:
        """Move messages to the history, leaving out any that have been moved since they were read."""
        for message in messages:
            if message.number > self._received:
                self._received = message.number
                self.append(CANCEL if message.name is None else MESSAGE, None, message.value, message=message)

    def note_begun(self, step: Step) -> None:
        if not step.is_stored:
            self._begun[step] = None
            self._write_notes_soon()

    def note_waiting(self, awaited: str, deadline: float | None) -> None:
        self._waiting = awaited, deadline
        self._write_notes_soon()

    def close(self, ending: Ending | None = None, release: bool = False) -> asyncio.Future[None] | None:
        """Write the notes and any `ending`, and no more afterwards. With `release`, let any process take the run."""
        self._on_stored = None
        if self._timer is not None:
            self._timer.cancel()
        if ending is None:
            return self._write_notes(release)
        state = State(ending.status, None, True, ending.reason, ending.outcome)
        return self._committer.write(tables.save, Save(self.key, (), state), self._lease)

    def _stored(self, event: Event, write: asyncio.Future[None]) -> None:
        # A write fails only if the lease is over, and the scheduler then drops all its runs.
        if write.exception() is None and self._on_stored is not None:
            self.unstored -= 1
            self._on_stored(event)

    def _event(self, kind: str, name: str | None, step: Step | None, sent: float | None, value: bytes | None) -> Event:
        self._time, self._last_kind = max(time.time(), self._time), kind
        self.length += 1
        number, digest = (None, None) if step is None else (step.number, step.digest)
        return Event(self.length - 1, kind, self._time, number, name, digest, sent, value)

    def _change(self, state: State) -> State | None:
        """Return a state if it is not the one that the store has."""
        changed, self._state = state != self._state, state
        return state if changed else None

    def _write_notes_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_NOTE_SECONDS, self._write_notes)

    def _write_notes(self, release: bool = False) -> asyncio.Future[None] | None:
        self._timer = None
        events, state = [self._event(BEGUN, step.name, step, None, None) for step in self._begun], self._state
        self._begun.clear()
        if self._waiting is not None:
            (awaited, deadline), self._waiting = self._waiting, None
            state = State(WAITING, deadline)
            if self._last_kind != WAIT:
                events.append(self._event(WAIT, awaited, None, None, None))
        change = self._change(state._replace(release=release))
        return (
            self._committer.write(tables.save, Save(self.key, events, change), self._lease)
            if events or change
            else None
        )
