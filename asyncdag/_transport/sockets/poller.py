"""`Poller`, which busy-polls a loop for a moment after traffic.

More traffic is likely to follow, and waking from sleep is slow. A loop does not sleep while it has a callback ready, so
the poller schedules itself in every iteration until its time is up.

Spinning must not starve other processes, so the poller also yields the core. How long a yield takes shows what else
wants the core, and the constants below are the thresholds. If polling loses more time than it saves, the poller pauses,
with exponential backoff.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable
from time import perf_counter

from .. import service
from .direct import yield_core
from .write_scheduler import BATCH_SECONDS, WriteScheduler

_LATE_SECONDS = 4e-6
"""A yield that takes this long has let another process run, so the machine has more runnable processes than cores."""
_CROWDED_SECONDS = 300e-6
"""For this long after a late yield, the loop yields in every iteration. Linux may ignore a dozen yields in a row."""
_BUSY_SECONDS = 100e-6
"""A yield that takes this long has met a process with real work. That process keeps the core awake, so polling ends."""
_HOGGED_SECONDS = 300e-6
"""A yield that takes this long has met a process that never yields, and may have delayed a message."""
_SHORT_BATCH_SECONDS = 100e-6
"""How long output gathers when there is a spare core.

The receiving loop is then awake, so a write is cheap and lets the receiver work in parallel.
"""
_IDLE_ITERATIONS = 3
"""How many iterations pass between yields when there is a spare core. They run no Python, and so delay no message."""
_GAIN_SECONDS = 5e-6
"""Roughly the time that polling saves whenever there is traffic."""
_MAX_LOSS_SECONDS = 0.0015
"""Polling pauses when the time lost to long yields, less the time saved, exceeds this limit."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5


class Poller:
    """Keeps one loop awake after traffic.

    The poller owns the loop's `WriteScheduler`, because what the poller learns about the cores also decides how long
    output gathers.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        """`seconds` is how long to poll after traffic. Zero turns polling off."""
        self.writer = WriteScheduler(self._call_soon, self.note_traffic, service.call_later, perf_counter)
        self.read_at = 0.0
        """When the loop last read one of its links, and so last knew which of its links had messages."""
        self._loop = loop
        self._context = contextvars.Context()
        self._seconds = seconds
        self._polling = seconds > 0
        self._noticed_at = self._poll_until = self._crowded_until = self._paused_until = self._loss = 0.0
        self._pause = _SHORTEST_PAUSE
        self._next: Callable[[], object] = self._poll
        """The callback to schedule after a poll: either `_poll` itself or `_after_idle_iterations`."""
        self._after_idle_iterations: Callable[[], object] = self._poll
        """A chain of `call_soon` calls that reaches `_poll` after `_IDLE_ITERATIONS` iterations."""
        for _ in range(_IDLE_ITERATIONS):
            self._after_idle_iterations = functools.partial(loop.call_soon, self._after_idle_iterations)

    def _call_soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(callback, context=self._context)

    def note_traffic(self) -> None:
        """Start polling, unless the loop is polling already or polling is off or paused."""
        if self._polling and not self.writer.awake and not self._loop.is_closed():
            self._call_soon(self._poll)
            self.writer.awake = True

    def prolong(self) -> None:
        """Poll as if there had been traffic. A host does so, because its traffic is on the guest loop's links."""
        if self._polling:
            self._poll_until = perf_counter() + self._seconds
            self.note_traffic()

    def rest(self) -> None:
        """Stop polling until there is more traffic."""
        self._noticed_at, self._poll_until = perf_counter(), 0.0

    def _poll(self) -> None:
        """Poll once: extend the deadline if there was traffic, or else yield the core. Then schedule the next poll."""
        writer, now = self.writer, perf_counter()
        writer.awake = False
        if self._polling and (self.read_at > self._noticed_at or writer.flushed_at > self._noticed_at):
            # Do not yield yet: the tasks that the traffic woke may be about to run.
            self._noticed_at = now
            self._loss = self._loss - _GAIN_SECONDS if self._loss > _GAIN_SECONDS else 0.0
            self._poll_until = now + self._seconds
        elif now < self._poll_until:
            # Yield the core: with more loops than cores, a bare spin starves the peer that we are waiting for.
            yield_core()
            if (away := perf_counter() - now) > _LATE_SECONDS:
                self._crowded_until = now + away + _CROWDED_SECONDS
                writer.batch_seconds, self._next = BATCH_SECONDS, self._poll
                if away > _BUSY_SECONDS:
                    self._note_loss(away)
                    return
            elif now > self._crowded_until:
                writer.batch_seconds, self._next = _SHORT_BATCH_SECONDS, self._after_idle_iterations
        else:
            return
        self._loop.call_soon(self._next, context=self._context)
        writer.awake = True

    def _note_loss(self, away: float) -> None:
        """Count a long yield as lost time, and pause if the losses have grown too large."""
        if away > _HOGGED_SECONDS:
            self._loss += away
            if self._loss > _MAX_LOSS_SECONDS:
                self._back_off()

    def _back_off(self) -> None:
        """Pause polling, because a busy process takes a whole time slice at each yield.

        A pause that is needed soon after the previous one lasts four times as long, up to `_LONGEST_PAUSE`.
        """
        now = perf_counter()
        again = now - self._paused_until < 0.05
        self._pause = min(self._pause * 4, _LONGEST_PAUSE) if again else _SHORTEST_PAUSE
        self._paused_until = now + self._pause
        self._poll_until = self._loss = 0.0
        self._loop.call_later(self._pause, setattr, self, "_polling", True, context=self._context)
        self._polling = False

    def restart(self) -> None:
        """Clear a stale `awake` flag, so that the next traffic starts polling again.

        The flag stays set, with no poll scheduled, if an interrupt strikes just as `_poll` is entered.
        """
        if perf_counter() > self._poll_until:
            self.writer.awake = False
