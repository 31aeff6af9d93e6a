"""Keeping a loop awake for a moment after traffic, as more is likely and waking from sleep is slow."""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import functools
from collections.abc import Callable
from time import perf_counter

from . import service
from .writing import BATCH_SECONDS, WriteScheduler

_LATE_SECONDS = 12e-6
"""A yield that takes this long has let another process run, so there are more of those than cores."""
_HOGGED_SECONDS = 300e-6
"""One that takes this long has met a process that does not yield, and a message may have waited for that."""
_SHORT_BATCH_SECONDS = 100e-6
"""With a core to spare, the reader is awake, so a write is cheap and lets it work alongside."""
_IDLE_TURNS = 3
"""With a core to spare, this many turns pass between yields. They run no Python, and so hold up no message."""
_GAIN_SECONDS = 5e-6
"""About what polling saves each time that there is traffic."""
_MAX_LOSS_SECONDS = 0.0015
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5

_sched_yield = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL from this process's other loops


class Poller:
    """It owns the loop's `writer`, as what it learns of the cores sets how long output gathers."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self.writer = WriteScheduler(self._call_soon, self.note_traffic, service.call_later)
        self.read_at = 0.0
        """When the loop last read one of its links, and so knew of all that had messages."""
        self._loop = loop
        self._context = contextvars.Context()
        self._seconds = seconds
        self._polling = seconds > 0
        self._noticed_at = self._poll_until = self._paused_until = self._loss = 0.0
        self._pause = _SHORTEST_PAUSE
        self._next: Callable[[], object] = self._turn
        self._after_idle_turns: Callable[[], object] = self._turn
        for _ in range(_IDLE_TURNS):
            self._after_idle_turns = functools.partial(loop.call_soon, self._after_idle_turns)

    def _call_soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(callback, context=self._context)

    def note_traffic(self) -> None:
        if self._polling and not self.writer.awake and not self._loop.is_closed():
            self._call_soon(self._turn)
            self.writer.awake = True

    def _turn(self) -> None:
        writer, now = self.writer, perf_counter()
        writer.awake = False
        if self._polling and (self.read_at > self._noticed_at or writer.flushed_at > self._noticed_at):
            # Do not yield yet: the tasks that the traffic woke may be about to run.
            self._noticed_at = now
            self._loss = self._loss - _GAIN_SECONDS if self._loss > _GAIN_SECONDS else 0.0
            self._poll_until = now + self._seconds
        elif now < self._poll_until:
            # Yield the core: with more loops than cores, a bare spin starves the peer that we are waiting for.
            _sched_yield()
            if (away := perf_counter() - now) > _LATE_SECONDS:
                self._note_crowding(away)
                return
            writer.batch_seconds, self._next = _SHORT_BATCH_SECONDS, self._after_idle_turns
        else:
            return
        self._loop.call_soon(self._next, context=self._context)
        writer.awake = True

    def _note_crowding(self, away: float) -> None:
        """End the poll, as another process wants the core. That one keeps it awake."""
        self.writer.batch_seconds, self._next = BATCH_SECONDS, self._turn
        if away > _HOGGED_SECONDS:
            self._loss += away
            if self._loss > _MAX_LOSS_SECONDS:
                self._back_off()

    def _back_off(self) -> None:
        """Stop polling for a while, as it costs more than it saves: a busy process takes a time slice at each yield."""
        now = perf_counter()
        again = now - self._paused_until < 0.05
        self._pause = min(self._pause * 4, _LONGEST_PAUSE) if again else _SHORTEST_PAUSE
        self._paused_until = now + self._pause
        self._poll_until = self._loss = 0.0
        self._loop.call_later(self._pause, setattr, self, "_polling", True, context=self._context)
        self._polling = False

    def restart(self) -> None:
        """Forget the next turn, in case an interrupt ended it before it had begun."""
        if perf_counter() > self._poll_until:
            self.writer.awake = False
