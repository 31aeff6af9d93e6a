"""When a loop's links are written: at once if it has one thing to say, and in batches if it is busy."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

BATCH_SECONDS = 400e-6
"""How long output may gather on a busy loop, unless that is known to have a core to itself."""
BACKSTOP_SECONDS = 0.005


class Writable(Protocol):
    def flush(self) -> None:
        """Write what is queued, as far as the socket takes it. Any thread may."""


class WriteScheduler:
    def __init__(
        self,
        note_traffic: Callable[[], None],
        call_elsewhere: Callable[[float, Callable[[], None]], object],
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        """`note_traffic` has the loop flush when it next turns. `call_elsewhere` has another thread call, later."""
        self.dirty: dict[Writable, None] = {}
        """The links that have messages queued."""
        self.clogged: dict[Writable, None] = {}
        """Those whose sockets are full."""
        self.turn_due = False
        """Whether the loop has had a `note_traffic` that it has yet to act on."""
        self.flushed_at = 0.0
        self.batch_seconds = BATCH_SECONDS
        self._note_traffic = note_traffic
        self._call_elsewhere = call_elsewhere
        self._clock = clock
        self._seen_at = 0.0
        self._watched = self._gathering = False

    def flush(self) -> None:
        dirty, self._gathering = self.dirty, False
        for link in [*dirty]:
            dirty.pop(link, None)
            try:
                link.flush()
            except BaseException:
                dirty[link] = None
                self.watch()
                raise
        self.flushed_at = self._clock()

    def settle(self, alone: bool = False) -> None:
        """Write now if the sender is `alone` or enough has gathered, and otherwise at the end of this turn."""
        if alone or self._clock() - self.flushed_at > self.batch_seconds:
            self.flush()
            if not self.turn_due:
                self._note_traffic()
        elif not self._gathering:
            self.watch()
            self._note_traffic()
            self._gathering = bool(self.dirty)

    def watch(self) -> None:
        """Have another thread write for this loop, should a call block it while output is waiting."""
        if not self._watched:
            self._watched = True
            self._look_later()

    def _look_later(self) -> None:
        self._seen_at = self.flushed_at
        self._call_elsewhere(BACKSTOP_SECONDS, self._backstop)

    def _backstop(self) -> None:
        if self.flushed_at != self._seen_at:
            self._look_later()
            return
        self._watched = self._gathering = False  # before looking, so that output which comes later asks for a new watch
        for link in [*self.dirty, *self.clogged]:
            link.flush()
        if self.clogged:
            self.watch()
