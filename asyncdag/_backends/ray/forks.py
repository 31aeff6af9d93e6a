"""Fork hooks that keep a child process from inheriting Ray's SIGTERM handler and its connections to the raylet."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from ..._parts import ProcessPart
from . import private

_KEEP_MODE_TYPE = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
"""The socket type with which to wrap an existing descriptor without changing its blocking mode.

With any other type, Python would make the descriptor non-blocking if the program has set a default socket timeout.
"""


class ForkHooks(ProcessPart):
    """Registers this process's fork hooks, and holds their state."""

    def __init__(self) -> None:
        self.sockets_folder: str | None = None
        """The folder that holds the raylet's socket, or `None` while there is no session."""
        self._forking = threading.local()
        os.register_at_fork(before=self._before, after_in_parent=self._unblock, after_in_child=self._in_child)

    def watch(self, folder: str) -> None:
        """Keep children from inheriting connections to the sockets in `folder`. Ray leaves those open across `exec`."""
        self.sockets_folder = folder
        for descriptor in _connections_to(folder):
            os.set_inheritable(descriptor, False)

    def _before(self) -> None:
        # Block SIGTERM until the child has reset its handler. Python discards a signal that reaches a Python handler
        # during a fork, so a short-lived `multiprocessing.Pool` would wait for ever for a child that it had terminated.
        self._forking.mask = None
        if private.handles_sigterm():
            self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        if self._forking.mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _in_child(self) -> None:
        if self._forking.mask is not None:
            # In a child of the Ray driver, Ray's handler would shut down the cluster.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._unblock()
        if self.sockets_folder is not None:
            _disconnect_from_raylet(self.sockets_folder)


def _disconnect_from_raylet(folder: str) -> None:
    """Drop this child's copies of the connections to the raylet.

    The raylet learns of a process's death only when the connection closes, so an open copy would hide the parent's
    death.
    """
    with open(os.devnull, "rb") as nothing:
        for descriptor in _connections_to(folder):
            # Replace the descriptor instead of closing it. Ray still has its number, which a new file could reuse.
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _connections_to(folder: str) -> Iterator[int]:
    """Yield this process's descriptors that are connected to a Unix socket in `folder`."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.path.dirname(_peer_path(descriptor)) == folder:
                yield descriptor


def _peer_path(descriptor: int) -> str:
    borrowed = socket.socket(socket.AF_UNIX, _KEEP_MODE_TYPE, fileno=descriptor)
    try:
        peer = borrowed.getpeername()
    finally:
        borrowed.detach()
    return peer if isinstance(peer, str) else ""
