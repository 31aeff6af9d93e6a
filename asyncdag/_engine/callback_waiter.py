"""`CallbackWaiter`, which a driver can use in place of a future to hear that an attempt has concluded."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class CallbackWaiter:
    """A stand-in for a future that calls its callback synchronously, and cannot be cancelled.

    Calling back at once saves an iteration of the event loop. The waiter stays pending until its owner clears
    `callback`, so the callback may run more than once.
    """

    __slots__ = ("callback",)

    callback: Callable[[BaseException | None], None] | None
    """Called with the exception that sending the attempt raised, or else with `None`. Clear it to stop listening."""

    def done(self) -> bool:
        return self.callback is None

    def set_result(self, error: BaseException | None = None, /) -> None:
        if self.callback is not None:
            self.callback(error)

    set_exception = set_result

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()


SILENT = CallbackWaiter()
"""The waiter of an attempt that nobody is waiting for."""
SILENT.callback = None
