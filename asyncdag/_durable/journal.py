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

_BEGUN_SECONDS = 0.002
"""How long a `BEGUN` event is held back, in case the step's outcome makes it needless.

A quick step's outcome would otherwise wait for that commit, which slows a run of quick steps by a quarter.
"""


class Journal:
    """Writes one run's events, in order, under one lease.

    An event that the function is to see is handed to `on_stored` when it is on disk. Nothing waits for the other
    kinds, `BEGUN`, `REPLICA` and `WAIT`. A quick step has no `BEGUN`, and so costs one event and one commit.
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
        self.holding = f"{key} {lease.id}"
        """Names the run and this process's hold on it, as `Ancestry.run` does."""
        self.key = key
        self.length = len(history)
        self.unstored = 0
        """How many events for the function are on their way to the disk."""
        self.committer = committer
        self._lease = lease
        self._on_stored: Callable[[Event], None] | None = on_stored
        """It is `None` once the journal has been closed."""
        self._time, self._last_kind = history[-1].time, history[-1].kind
        self._items = sum(event.kind == YIELD for event in history)
        self._received = 0
        """The number of the latest message that has been moved to the history."""
        self._state = state
        """The run's status, as it was last written."""
        self._begun: dict[Step, float] = {}
        """The steps in flight that have no event yet, oldest first, with when each is to get its `BEGUN`."""
        self._timer: asyncio.TimerHandle | None = None
        self._replicas: list[tuple[Step, bytes]] = []
        """The `REPLICA` events that are to be written with the next event for the function."""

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
    ) -> asyncio.Future[None] | None:
        """Write an event for the function, and with it an `item` of the run's stream, or the taking of a `message`."""
        if self._on_stored is None:
            return None
        if step is not None:
            self._begun.pop(step, None)
        notes = [self._event(REPLICA, noted.name, noted, None, replica) for noted, replica in self._replicas]
        self._replicas.clear()
        if message is None:
            event = self._event(kind, None if step is None else step.name, step, None, value)
        else:
            event = self._event(kind, message.name, None, message.sent, value)
        items = () if item is None else ((self._items, item),)
        self._items += len(items)
        self.unstored += 1
        save = Save(self.key, (*notes, event), self._change(State(RUNNING, 0)), items, message and message.number)
        write = self.committer.write(tables.save, save, self._lease)
        write.add_done_callback(functools.partial(self._stored, event))
        return write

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
        if not step.is_stored:
            self._begun[step] = time.monotonic() + _BEGUN_SECONDS
            self._timer = self._timer or asyncio.get_running_loop().call_later(_BEGUN_SECONDS, self._on_timer)

    def note_replica(self, step: Step, value: bytes) -> None:
        self._replicas.append((step, value))

    def note_waiting(self, awaited: str, deadline: float | None) -> None:
        """Write that the function waits only for the messages `awaited`, and for any timer."""
        events = [] if self._last_kind == WAIT else [self._event(WAIT, awaited, None, None, None)]
        self._write(events, State(WAITING, deadline))

    def close(self, ending: Ending | None = None, release: bool = False) -> asyncio.Future[None] | None:
        """Write any `ending`, and nothing afterwards. With `release`, let any process take the run."""
        self._on_stored = None
        if self._timer is not None:
            self._timer.cancel()
        if ending is None:
            self._write_begun(list(self._begun))
            return self._write([], self._state._replace(release=release))
        return self._write([], State(ending.status, None, True, ending.reason, ending.outcome))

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

    def _on_timer(self) -> None:
        now, self._timer = time.monotonic(), None
        self._write_begun([step for step, due in self._begun.items() if due <= now])
        if self._begun:
            delay = max(next(iter(self._begun.values())) - now, _BEGUN_SECONDS / 2)
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)

    def _write_begun(self, steps: list[Step]) -> None:
        for step in steps:
            del self._begun[step]
        self._write([self._event(BEGUN, step.name, step, None, None) for step in steps], self._state)

    def _write(self, events: list[Event], state: State) -> asyncio.Future[None] | None:
        if (change := self._change(state)) is None and not events:
            return None
        return self.committer.write(tables.save, Save(self.key, events, change), self._lease)
