"""`GuestLoop`, an event loop that lets other threads do its socket I/O while it is idle.

A sequential graph keeps one order across all of the caller's loops, and its executions continue when the loop that
started them has gone. Its links therefore belong to a loop on a thread of the library's. Passing each execution to that
thread and back would cost two thread switches.

To save them, the thread that waits for the execution acts as a *host* (see `host.py`): it takes the guest loop's lock,
and writes and reads the links itself. Meanwhile the guest loop's own thread *naps*: it sleeps for short periods without
watching the sockets, so an arriving message wakes only the host. Tasks, timers and all other callbacks still run on the
guest loop's own thread, which also takes the sockets back if the hosts block or stop.
"""

from __future__ import annotations

import asyncio
import contextlib
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

NAP_SECONDS = 0.005
"""The longest nap. If the hosts stop reading, the loop's own thread watches the sockets again within two naps."""
_LOCK_TIMEOUT_SECONDS = 0.001
"""How long a host waits for the loop's lock before it leaves the work to the loop's own thread."""

_Events: TypeAlias = list[tuple[selectors.SelectorKey, int]]


class _Selector(selectors.DefaultSelector):
    """A selector that never blocks by itself. It calls `wait(timeout)` to block, and then polls for events."""

    def __init__(self, wait: Callable[[float | None], None]) -> None:
        super().__init__()
        self._wait = wait
        self.poll = super().select

    def select(self, timeout: float | None = None) -> _Events:
        if timeout is None or timeout > 0:
            self._wait(timeout)
        return self.poll(0)


def _selector_of(*sources: int | socket.socket) -> selectors.BaseSelector:
    selector = selectors.DefaultSelector()
    for source in sources:
        selector.register(source, selectors.EVENT_READ)
    return selector


class GuestLoop(asyncio.SelectorEventLoop):
    """An event loop that hosts may act for.

    Whichever thread acts for the loop holds the loop's lock. The loop's own thread releases the lock only while it is
    blocked waiting for events.
    """

    _ready: deque[asyncio.Handle]

    def __init__(self) -> None:
        self._links = _Selector(self._wait)
        super().__init__(self._links)
        self.set_debug(False)  # Debug mode raises if another thread uses the loop.
        self.descriptor = self._links.fileno()
        """The selector's file descriptor, which is readable when any of the loop's sockets is ready."""
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._napping, self._watching = (
            _selector_of(self._wakeup_reader),
            _selector_of(self._wakeup_reader, self.descriptor),
        )
        self._waiting_on: selectors.BaseSelector | None = None
        """The selector that the loop's thread last blocked in, or `None` if a host has woken the thread since."""
        self._lock = threading.RLock()
        self._hosted = False
        """Whether a host has read the sockets since the loop last began to wait."""
        self.expected = 0
        """How many answers all the hosts together are waiting for."""

    def run_forever(self) -> None:
        with self._lock:
            super().run_forever()

    def _wait(self, timeout: float | None) -> None:
        """Block with the lock released. Nap if a host has been reading the sockets, and otherwise watch them."""
        selector = self._waiting_on = self._napping if self._hosted else self._watching
        if selector is self._napping:
            self._hosted, timeout = False, min(timeout or NAP_SECONDS, NAP_SECONDS)
        self._lock.release()
        try:
            if any(key.fileobj is self._wakeup_reader for key, _ in selector.select(timeout)):
                self._wakeup_reader.recv(4096)
        finally:
            self._lock.acquire()

    def _write_to_self(self) -> None:
        """Wake the loop's thread. `call_soon_threadsafe` calls this method.

        asyncio's own wake-up socket is in the selector that the hosts watch, so using it would wake them too.
        """
        with contextlib.suppress(BlockingIOError):
            self._wakeup_writer.send(b"\0")

    def host(self, work: Callable[[], bool]) -> bool:
        """Call `work` on this thread, under the loop's lock, and return its result. Return `False` if the loop is busy.

        `asyncio.get_running_loop` still gives the host's own loop, as the host's signal handlers and finalisers expect.
        """
        lock = self._lock
        try:
            if not lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
                return False
            try:
                return work()
            finally:
                # Wake the loop's thread if it has callbacks to run, or should stop watching the sockets.
                if self._ready or (self._hosted and self._waiting_on is self._watching):
                    self._wake()
        finally:  # A signal handler may raise even as `acquire` returns, so always try to release.
            try:  # noqa: SIM105 - A context manager could be interrupted before the release.
                lock.release()
            except RuntimeError:  # The lock was not acquired.
                pass

    def _wake(self) -> None:
        if self._waiting_on is not None:
            self._write_to_self()
            self._waiting_on = None

    def take_back_sockets(self) -> None:
        """Have the loop's own thread stop napping and watch the sockets. This method is thread-safe."""
        self._hosted = False
        if self._waiting_on is not self._watching:
            self._write_to_self()

    def serve_sockets(self) -> bool:
        """Run the reader or writer callback of each socket that is ready. Call this method only through `host`."""
        self._hosted = True
        for key, events in self._links.poll(0):
            reader, writer = key.data
            if events & selectors.EVENT_READ:
                _run(reader)
            if events & selectors.EVENT_WRITE:
                _run(writer)
        return True

    @contextlib.contextmanager
    def unhosted(self) -> Iterator[None]:
        """Release the loop's lock for the length of a `with` block, if this thread holds the lock.

        A signal handler may interrupt `host` and then block on the guest loop, for example by calling `shutdown`.
        Without this release, that would deadlock.
        """
        try:
            self._lock.release()
        except RuntimeError:
            yield
            return
        try:
            yield
        finally:
            self._lock.acquire()


def _run(handle: Any) -> None:
    """Run an `asyncio.Handle`, and let any exception propagate.

    `Handle._run` would log the exception and drop it, but it may come from one of the host's signal handlers.
    """
    if handle is not None and not handle._cancelled:
        # Run in a copy of the context. During `unhosted`, the loop's own thread may run the same handle, and a context
        # cannot be entered twice at once.
        handle._context.copy().run(handle._callback, *handle._args)
