"""A first-come, first-served limit that loops on several threads may share."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

from .._transport import service

UNLIMITED = 1 << 29

Grant: TypeAlias = Callable[[], bool]
"""Tells a waiter that it has a slot. Returns whether it is still there to use it."""


class Limiter:
    __slots__ = ("_lock", "_waiters", "free")

    def __init__(self, limit: int) -> None:
        self.free = limit
        self._waiters: OrderedDict[Grant, None] = OrderedDict()
        self._lock = threading.RLock()

    @property
    def queued(self) -> int:
        return len(self._waiters)

    def try_acquire(self) -> bool:
        # No lock: the GIL does not change hands between the test and the subtraction.
        if self.free > 0:
            self.free -= 1
            return True
        return False

    def enqueue(self, grant: Grant) -> None:
        with self._lock:
            self._waiters[grant] = None
        self._grant()  # another thread may have released a slot before it could see this waiter

    def withdraw(self, grant: Grant) -> None:
        """Leave the queue, giving back the slot if that has just been granted."""
        with self._lock:
            granted = self._waiters.pop(grant, True)
        if granted:
            self.release()

    def release(self) -> None:
        self.free += 1
        if self._waiters:
            self._grant()

    def lift(self) -> None:
        """Let in all who wait, and all who come later."""
        self.free = max(self.free, 0) + UNLIMITED
        self._grant()

    def when_idle(self, limit: int, callback: Callable[[], object]) -> None:
        """Take all `limit` slots, after those who wait now, and call when the last has been given back."""

        def take_the_last() -> bool:
            callback()
            return True

        def take_the_rest() -> bool:
            self.free -= limit - 2  # which gives back the one that it was granted, to wait for it
            self._waiters[take_the_last] = None
            self._waiters.move_to_end(take_the_last, last=False)
            return True

        self.enqueue(take_the_rest)

    def _grant(self) -> None:
        with self._lock:
            while self._waiters and self.try_acquire():
                grant, _ = self._waiters.popitem(last=False)
                if not grant():
                    self.free += 1

    async def acquire(self) -> None:
        """Take a slot. If cancelled, it has taken none."""
        if self.try_acquire():
            return
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        gone = False

        def grant() -> bool:
            nonlocal gone
            if loop is asyncio._get_running_loop():
                service.wake(turn)
            else:
                gone = not service.post(loop, service.wake, turn)
            return not gone

        self.enqueue(grant)
        try:
            await turn
        except BaseException:
            if not gone:
                self.withdraw(grant)
            raise
