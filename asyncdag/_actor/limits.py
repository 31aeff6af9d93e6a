"""A first-come, first-served limit that loops on several threads may share."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict

from .._transport import service

UNLIMITED = 1 << 29


class Limiter:
    """Hot paths take a slot themselves, with `if limiter.free > 0: limiter.free -= 1`, which the GIL makes atomic."""

    __slots__ = ("_lock", "free", "waiters")

    def __init__(self, limit: int) -> None:
        self.free = limit
        self.waiters: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._lock = threading.RLock()

    async def acquire(self) -> None:
        """Take a slot. If cancelled, it has taken none."""
        if self.free > 0:
            self.free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        with self._lock:
            self.waiters[turn] = None
        self._grant()  # another thread may have released a slot before it could see this waiter
        try:
            await turn
        except BaseException:
            with self._lock:
                granted = self.waiters.pop(turn, True)
            if granted:
                self.release()
            raise

    def release(self) -> None:
        self.free += 1
        if self.waiters:
            self._grant()

    def open(self) -> None:
        """Lift the limit."""
        self.free += UNLIMITED
        self._grant()

    def _grant(self) -> None:
        with self._lock:
            while self.waiters and self.free > 0:
                self.free -= 1
                turn, _ = self.waiters.popitem(last=False)
                loop = turn.get_loop()
                if loop is asyncio._get_running_loop():
                    service.wake(turn)
                elif not service.post(loop, service.wake, turn):
                    self.free += 1
