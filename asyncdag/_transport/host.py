"""`Host`, through which one of the caller's loops reads the guest loop's sockets. See `guest_loop.py` for why."""

from __future__ import annotations

import contextvars
from typing import cast

from . import service
from .guest_loop import GuestLoop
from .hub import Hub


class Host:
    """Reads the guest loop's sockets while its own loop waits for a sequential execution. A hub has at most one."""

    def __init__(self, hub: Hub) -> None:
        self.guest = cast(GuestLoop, service.loop(service.Guest))
        self._loop, self._poller = hub.loop, hub.poller
        self.create_future = hub.loop.create_future
        self._awaited: dict[object, None] = {}
        self._reading = False

    def expect(self, waiter: object) -> None:
        """Note that `waiter` expects an answer on the guest loop's links, and read them until `forget(waiter)`.

        If another loop is waiting too, the guest loop's own thread does the reading for both.
        """
        self._awaited[waiter] = None
        self.guest.expected += 1
        if not self._is_alone():
            self.guest.take_back_sockets()
        elif not self._reading:
            contextvars.Context().run(self._loop.add_reader, self.guest.descriptor, self._on_readable)
            self._reading = True
        self._poller.prolong()

    def forget(self, waiter: object) -> None:
        """Undo `expect`. Does nothing if the waiter is not known."""
        if waiter in self._awaited:
            del self._awaited[waiter]
            self.guest.expected -= 1

    def _is_alone(self) -> bool:
        """Return whether this loop is waiting for answers, and no other loop is.

        A host never reads on behalf of another loop, because an exception from one of the host's signal handlers would
        then fail the other loop's execution.
        """
        return len(self._awaited) == self.guest.expected > 0

    def _on_readable(self) -> None:
        # The reader is removed here, lazily, and not in `forget`. When executions follow each other, this saves two
        # system calls for each.
        if not (self._is_alone() and self.guest.host(self.guest.serve_sockets)):
            self.guest.take_back_sockets()
            self._reading = False
            self._loop.remove_reader(self.guest.descriptor)
