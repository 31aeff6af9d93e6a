"""`Limiter`, a first-come, first-served semaphore that event loops on several threads can share."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

from .._transport import service

UNLIMITED = 1 << 29
"""A limit that is never reached."""

Grant: TypeAlias = Callable[[], bool]
"""Tells a waiter that it has been given a slot. It returns `False` if the waiter has gone and cannot use the slot."""


class Limiter:
    """A number of slots, with a queue. A task waits with `acquire`, and other code with `enqueue` and a callback."""

    __slots__ = ("_lock", "_waiters", "free")

    def __init__(self, limit: int) -> None:
        self.free = limit
        """The number of free slots. It is negative if more have been taken than there are."""
        self._waiters: OrderedDict[Grant, None] = OrderedDict()
        self._lock = threading.RLock()

    @property
    def queued(self) -> int:
        return len(self._waiters)

    def try_acquire(self) -> bool:
        """Take a slot if one is free, and return whether one was."""
        # No lock is needed: the GIL does not change hands between the test and the subtraction.
        if self.free > 0:
            self.free -= 1
            return True
        return False

    def enqueue(self, grant: Grant) -> None:
        """Join the queue. `grant` is called when it gets a slot: at once, or on whichever thread frees one."""
        with self._lock:
            self._waiters[grant] = None
        self.grant()  # Another thread may have released a slot just before this waiter was added.

    def withdraw(self, grant: Grant) -> None:
        """Leave the queue. If the waiter has been granted a slot already, release that slot."""
        with self._lock:
            granted = self._waiters.pop(grant, True)
        if granted:
            self.release()

    def release(self) -> None:
        self.free += 1
        if self._waiters:
            self.grant()

    def lift(self) -> None:
        """Remove the limit, for those that are waiting and for all that come later."""
        self.free = max(self.free, 0) + UNLIMITED
        self.grant()

    def when_idle(self, limit: int, callback: Callable[[], object]) -> None:
        """Call `callback` once everything that holds a slot, or is waiting for one now, has released it.

        `limit` is the total number of slots. They are all taken for good, so nothing that comes later gets one.
        """
        take_the_last = functools.partial(_call_back, callback)

        def take_the_rest() -> bool:
            # Reserve all the slots but one, counting the slot that was just granted. Then wait for the last at the head
            # of the queue. It is free only when every other holder has released its slot.
            self.free -= limit - 2
            self._waiters[take_the_last] = None
            self._waiters.move_to_end(take_the_last, last=False)
            return True

        self.enqueue(take_the_rest)

    def grant(self) -> None:
        """Give the free slots to the waiters, in order."""
        with self._lock:
            while self._waiters and self.try_acquire():
                grant, _ = self._waiters.popitem(last=False)
                if not grant():
                    self.free += 1

    async def acquire(self) -> None:
        """Wait for a slot, and take it. If the wait is cancelled, no slot has been taken."""
        if self.try_acquire():
            return
        waiter = _Waiter()
        self.enqueue(waiter)
        try:
            await waiter.future
        except BaseException:
            if not waiter.gone:
                self.withdraw(waiter)
            raise


def _call_back(callback: Callable[[], object]) -> bool:
    callback()
    return True


class _Waiter:
    """The `Grant` of a task in `acquire`. It is a class because a compiled closure would be in a reference cycle."""

    __slots__ = ("_loop", "future", "gone")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.future: asyncio.Future[None] = self._loop.create_future()
        self.gone = False
        """Whether the task's loop had closed when its slot was granted, so that the slot was passed on."""

    def __call__(self) -> bool:
        if self._loop is asyncio._get_running_loop():
            service.wake(self.future)
        else:
            self.gone = not service.post(self._loop, service.wake, self.future)
        return not self.gone
