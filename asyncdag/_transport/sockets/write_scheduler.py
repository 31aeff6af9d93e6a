"""`WriteScheduler`, which decides when a loop's queued messages are written.

Each write is a system call. A loop with only one thing to send writes at once, for low latency. A busy loop gathers its
messages into batches, for throughput. A user's call could block the loop while a batch is waiting, so a timer on
another thread, the *backstop*, then writes the batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

BATCH_SECONDS = 1e-3
"""How long output may gather on a busy loop. The `Poller` shortens this time if the loop has a core to itself."""
QUICK_SECONDS = 400e-6
"""Output is not held back behind work that takes longer than this, so that compute-heavy stages still overlap."""
BACKSTOP_SECONDS = 0.005
"""The interval at which the backstop checks whether the loop has stopped flushing."""


class Writable(Protocol):
    """What the scheduler needs of a link or a pipe."""

    def flush(self) -> None:
        """Write as much of the queued output as the socket accepts. This method must be thread-safe."""


class WriteScheduler:
    """Batches the writes of all the links of one loop."""

    def __init__(
        self,
        call_soon: Callable[[Callable[[], None]], None],
        stay_awake: Callable[[], None],
        call_elsewhere: Callable[[float, Callable[[], None]], object],
        clock: Callable[[], float],
    ) -> None:
        """Take the scheduler's timing from functions, so that it does no I/O of its own.

        `call_soon` schedules a callback for the loop's next iteration. `stay_awake` starts the loop polling.
        `call_elsewhere` schedules a callback on another thread, after a delay.
        """
        self.dirty: dict[Writable, None] = {}
        """The pipes that have messages queued, as an ordered set."""
        self.clogged: dict[Writable, None] = {}
        """The links whose sockets are full, as an ordered set."""
        self.awake = False
        """Whether the loop is already polling, in which case there is no need to call `stay_awake`."""
        self.flushed_at = 0.0
        self.batch_seconds = BATCH_SECONDS
        self._call_soon = call_soon
        self._stay_awake = stay_awake
        self._call_elsewhere = call_elsewhere
        self._clock = clock
        self._seen_at = 0.0
        """The value of `flushed_at` when the backstop was scheduled."""
        self._watched = self._gathering = False

    def settle(self, alone: bool = False) -> None:
        """Write the queued messages, either at once or when the loop's current iteration has ended.

        They are written at once if the last flush is more than `batch_seconds` ago, or if the sender is `alone`, which
        means that it knows of no other work that could add to the batch.
        """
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
            self._call_soon(self._end_iteration)
            self._gathering = True

    def flush(self) -> None:
        """Write the queued messages at once."""
        self.settle(alone=True)

    def _end_iteration(self) -> None:
        self._gathering = False
        if self.dirty:
            self.flush()

    def watch(self) -> None:
        """Schedule the backstop, so that waiting output is written even if a call blocks the loop."""
        if not self._watched:
            self._watched = True
            self._schedule_backstop()

    def _schedule_backstop(self) -> None:
        self._seen_at = self.flushed_at
        self._call_elsewhere(BACKSTOP_SECONDS, self._backstop)

    def _backstop(self) -> None:
        """On the other thread, flush for the loop, unless the loop has itself flushed since the last check."""
        if self.flushed_at != self._seen_at:
            self._schedule_backstop()
            return
        # Clear the flags before flushing, so that output which is queued later schedules a new backstop.
        self._watched = self._gathering = False
        for link in [*self.dirty, *self.clogged]:
            link.flush()
        if self.clogged:
            self.watch()
