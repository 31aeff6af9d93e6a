"""Keeping a loop awake for a moment after traffic, as more is likely and waking from sleep is slow."""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
from time import perf_counter

from . import service
from .writing import WriteScheduler

_LATE_SECONDS = 12e-6
"""A yield that takes this long has let another process run, so the core is not spare."""
_GAIN_SECONDS = 5e-6
"""About what polling saves each time that there is traffic."""
_MAX_LOSS_SECONDS = 0.0015
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5

_sched_yield = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL from this process's other loops


class Poller:
    """Each of its turns also writes what has gathered, so it owns the loop's `writer`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self.writer = WriteScheduler(self.note_traffic, service.call_later)
        self.buffer = memoryview(bytearray(256 * 1024))
        """All of the loop's links read into this."""
        self.read_at = 0.0
        """When the loop last read one of them, and so knew of all that had messages."""
        self._loop = loop
        self._context = contextvars.Context()
        self._seconds = seconds
        self._polling = seconds > 0
        self._scheduled = self._traffic = False
        self._poll_until = self._paused_until = self._loss = 0.0
        self._pause = _SHORTEST_PAUSE

    def note_traffic(self) -> None:
        self._traffic = True
        if not self._scheduled and (self._polling or self.writer.dirty):
            self._loop.call_soon(self._turn, context=self._context)
            self._scheduled = True

    def _turn(self) -> None:
        self._scheduled = False
        if self.writer.dirty:
            self.writer.flush()
        now = perf_counter()
        if self._traffic and self._polling:
            # Do not yield yet: the tasks that the traffic woke are about to run.
            self._traffic = False
            self._loss = self._loss - _GAIN_SECONDS if self._loss > _GAIN_SECONDS else 0.0
            self._poll_until = now + self._seconds
        elif now < self._poll_until:
            # Yield the core: with more loops than cores, a bare spin starves the peer that we are waiting for.
            _sched_yield()
            if (away := perf_counter() - now) > _LATE_SECONDS:
                self._loss += away
                if self._loss > _MAX_LOSS_SECONDS:
                    self._back_off()
        else:
            return
        self._loop.call_soon(self._turn, context=self._context)
        self._scheduled = True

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
            self._scheduled = False
