"""When a loop's links are written: at once if it has one thing to say, and in batches if it is busy."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

BATCH_SECONDS = 1e-3
"""How long output may gather on a busy loop, unless that is known to have a core to itself."""
QUICK_SECONDS = 400e-6
"""Output does not wait behind work that takes longer than this, so stages that compute still overlap."""
BACKSTOP_SECONDS = 0.005


class Writable(Protocol):
    def flush(self) -> None:
        """Write what is queued, as far as the socket takes it. Any thread may."""


class WriteScheduler:
    def __init__(
        self,
        call_soon: Callable[[Callable[[], None]], None],
        stay_awake: Callable[[], None],
        call_elsewhere: Callable[[float, Callable[[], None]], object],
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        """`call_soon` has the loop call when it next turns. `call_elsewhere` has another thread call, later."""
        self.dirty: dict[Writable, None] = {}
        """The links that have messages queued."""
        self.clogged: dict[Writable, None] = {}
        """Those whose sockets are full."""
        self.awake = False
        """Whether the loop is polling, so that `stay_awake` has nothing to do."""
        self.flushed_at = 0.0
        self.batch_seconds = BATCH_SECONDS
        self._call_soon = call_soon
        self._stay_awake = stay_awake
        self._call_elsewhere = call_elsewhere
        self._clock = clock
        self._seen_at = 0.0
        self._watched = self._gathering = False

    def settle(self, alone: bool = False) -> None:
        """Write now if the sender is `alone` or enough has gathered, and otherwise at the end of this turn."""
        if alone or self._clock() - self.flushed_at > self.batch_seconds:
            dirty = self.dirty
            for link in [*dirty]:
                try:
                    dirty.pop(link, None)
                    link.flush()
                except BaseException:
                    dirty[link] = None
                    self.watch()
                    raise
            self.flushed_at = self._clock()
            if not self.awake:
                self._stay_awake()
        elif not self._gathering:
            self.watch()
            self._call_soon(self._end_turn)
            self._gathering = True

    def flush(self) -> None:
        self.settle(alone=True)

    def _end_turn(self) -> None:
        self._gathering = False
        if self.dirty:
            self.flush()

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
