"""Keeping a loop awake for a moment after traffic, as more is likely and waking from sleep is slow."""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
from time import perf_counter

from . import service
from .writing import BATCH_SECONDS, WriteScheduler

_LATE_SECONDS = 12e-6
"""A yield that takes this long has let another process run, so there are more of those than cores."""
_HOGGED_SECONDS = 300e-6
"""One that takes this long has met a process that does not yield, and a message may have waited for that."""
_MAX_STRETCH = 5
"""The time that others use does not count as polling, but a poll lasts no more than this many times its length."""
_SHORT_BATCH_SECONDS = 100e-6
"""With a core to spare, the reader is awake, so a write is cheap and lets it work alongside."""
_GAIN_SECONDS = 5e-6
"""About what polling saves each time that there is traffic."""
_MAX_LOSS_SECONDS = 0.0015
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5

_sched_yield = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL from this process's other loops


class Poller:
    """Each of its turns also writes what has gathered, so it owns the loop's `writer`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self.writer = WriteScheduler(self.note_traffic, service.call_later)
        self.read_at = 0.0
        """When the loop last read one of its links, and so knew of all that had messages."""
        self._loop = loop
        self._context = contextvars.Context()
        self._seconds = seconds
        self._polling = seconds > 0
        self._noticed_at = self._poll_until = self._paused_until = self._loss = 0.0
        self._pause = _SHORTEST_PAUSE

    def note_traffic(self) -> None:
        if not self.writer.turn_due and (self._polling or self.writer.dirty):
            self._loop.call_soon(self._turn, context=self._context)
            self.writer.turn_due = True

    def _turn(self) -> None:
        writer = self.writer
        writer.turn_due = False
        if writer.dirty:
            writer.flush()
        now = perf_counter()
        if self._polling and (self.read_at > self._noticed_at or writer.flushed_at > self._noticed_at):
            # Do not yield yet: the tasks that the traffic woke are about to run.
            self._noticed_at = now
            self._loss = self._loss - _GAIN_SECONDS if self._loss > _GAIN_SECONDS else 0.0
            self._poll_until = now + self._seconds
        elif now < self._poll_until:
            # Yield the core: with more loops than cores, a bare spin starves the peer that we are waiting for.
            _sched_yield()
            if (away := perf_counter() - now) < _LATE_SECONDS:
                writer.batch_seconds = _SHORT_BATCH_SECONDS
            else:
                self._note_crowding(away)
        else:
            return
        self._loop.call_soon(self._turn, context=self._context)
        writer.turn_due = True

    def _note_crowding(self, away: float) -> None:
        self.writer.batch_seconds = BATCH_SECONDS
        self._poll_until = min(self._poll_until + away, self._noticed_at + _MAX_STRETCH * self._seconds)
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
            self.writer.turn_due = False
