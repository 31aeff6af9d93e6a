"""`HistoryWriter`, which numbers one run's new events and writes them to the store."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable, Sequence

from .._errors import Error
from .._store.committer import Committer
from .._store.leases import Lease
from . import tables
from .history import BEGUN, CANCEL, MESSAGE, REPLICA, WAIT, YIELD, Event, Message
from .replay import RunEnding
from .steps import RunStep
from .tables import RUNNING, WAITING, RunState, SaveRun

_RUNNING = RunState(RUNNING, 0)


class HistoryWriter:
    """Writes one run's events, in order, under one lease.

    An event is handed to `on_stored` when it has been committed, unless it is a `REPLICA` or a `WAIT`, for which
    nothing waits.
    """

    def __init__(
        self,
        committer: Committer,
        loop: asyncio.AbstractEventLoop,
        lease: Lease,
        key: str,
        history: Sequence[Event],
        state: RunState,
        on_stored: Callable[[Event], None],
    ) -> None:
        self.holding = f"{key} {lease.id}"
        """Names the run and this process's hold on it, as `Ancestry.run` does."""
        self.key = key
        self.length = history[-1].number + 1
        """The number of the next event. A history has a gap if a crash of the server has lost a `BEGUN`."""
        self.unstored: deque[Event] = deque()
        """The events that have yet to be handed to `on_stored`."""
        self._loop = loop
        self.committer = committer
        self.lease = lease
        self._on_stored: Callable[[Event], None] | None = on_stored
        """It is `None` once the history writer has been closed."""
        self._time, self._last_kind = history[-1].time, history[-1].kind
        self._items = sum(event.kind == YIELD for event in history)
        self._received = 0
        """The number of the latest message that has been moved to the history."""
        self._state = state
        """The run's status, as it was last written."""
        self._replicas: list[tuple[RunStep, bytes]] = []
        """The `REPLICA` events that are to be written with the next appended event."""

    async def confirm_lease(self) -> bool:
        """Ask the store whether the lease is still held. That is needed only if the lease is not certain."""
        try:
            await self.committer.confirm(self.lease)
        except Error:
            return False
        return True

    def append(
        self,
        kind: str,
        step: RunStep | None = None,
        value: bytes | None = None,
        *,
        item: bytes | None = None,
        message: Message | None = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        """Write an event, and with it an `item` of the run's stream, or the taking of a `message`.

        `then` is called once the event is on disk, even if the history writer has been closed meanwhile.
        """
        if self._on_stored is None:
            return
        events = []
        for noted, replica in self._replicas:
            events.append(self._event(REPLICA, noted.name, noted, None, replica))
        self._replicas.clear()
        if message is None:
            event = self._event(kind, None if step is None else step.name, step, None, value)
        else:
            event = self._event(kind, message.name, None, message.sent, value)
        items = () if item is None else ((self._items, item),)
        self._items += len(items)
        events.append(event)
        self.unstored.append(event)
        save = SaveRun(self.key, events, self._change(_RUNNING), items, message and message.number)
        stored = self._stored if then is None else functools.partial(self._stored, then)
        # Nobody is shown a `BEGUN`, so its step need not wait for the disk. Once committed, it outlives this process.
        self.committer.write_then(tables.save, save, self.lease, self._loop, stored, kind != BEGUN)

    def forget_nested(self, step: RunStep) -> None:
        """Forget any runs that a step has started while it was in flight in an earlier process."""
        self.committer.write(tables.forget_nested, (self.key, step.number), self.lease)

    def receive(self, messages: Sequence[Message]) -> None:
        """Move messages to the history, leaving out any that have been moved since they were read."""
        for message in messages:
            if message.number > self._received:
                self._received = message.number
                self.append(CANCEL if message.name is None else MESSAGE, None, message.value, message=message)

    def note_replica(self, step: RunStep, value: bytes) -> None:
        self._replicas.append((step, value))

    def note_waiting(self, awaited: str, deadline: float | None) -> None:
        """Write that the function waits only for the messages `awaited`, and for any timer."""
        events = [] if self._last_kind == WAIT else [self._event(WAIT, awaited, None, None, None)]
        self._write(events, RunState(WAITING, deadline))

    def close(self, ending: RunEnding | None = None, release: bool = False) -> asyncio.Future[None] | None:
        """Write any `ending`, and nothing afterwards. With `release`, let any process take the run."""
        self._on_stored = None
        if ending is None:
            return self._write([], self._state._replace(release=release))
        return self._write([], RunState(ending.status, None, True, ending.reason, ending.outcome))

    def _stored(self, then: Callable[[], object] | None = None) -> None:
        # After a write has failed, no later one succeeds: the lease is over, and the scheduler drops all its runs.
        event = self.unstored.popleft()
        if then is not None:
            then()
        if self._on_stored is not None:
            self._on_stored(event)

    def _event(
        self, kind: str, name: str | None, step: RunStep | None, sent: float | None, value: bytes | None
    ) -> Event:
        self._time, self._last_kind = max(time.time(), self._time), kind
        self.length += 1
        number, digest = (None, None) if step is None else (step.number, step.digest)
        return Event(self.length - 1, kind, self._time, number, name, digest, sent, value)

    def _change(self, state: RunState) -> RunState | None:
        """Return a state if it is not the one that the store has."""
        changed, self._state = state != self._state, state
        return state if changed else None

    def _write(self, events: list[Event], state: RunState) -> asyncio.Future[None] | None:
        if (change := self._change(state)) is None and not events:
            return None
        return self.committer.write(tables.save, SaveRun(self.key, events, change), self.lease)
