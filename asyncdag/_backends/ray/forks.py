"""Parting a forked child from what Ray has set up in its parent."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading

from ..._parts import ProcessPart
from . import private


class Forks(ProcessPart):
    def __init__(self) -> None:
        self.sockets_folder: str | None = None
        """Where the raylet listens, while there is a session."""
        self._forking = threading.local()
        os.register_at_fork(before=self._before, after_in_parent=self._unblock, after_in_child=self._in_child)

    def _before(self) -> None:
        # Python forgets a signal that reaches a handler during a fork, so a short-lived `Pool` would wait for ever.
        self._forking.mask = None
        if private.handles_sigterm():
            self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        if self._forking.mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _in_child(self) -> None:
        if self._forking.mask is not None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # in a driver's child, Ray's handler would end the cluster
        self._unblock()
        if self.sockets_folder is not None:
            _hang_up(self.sockets_folder)


def _hang_up(folder: str) -> None:
    """Let go of the connections to the raylet, which learns of a process's death only when they close."""
    with open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if os.path.dirname(_peer_path(descriptor)) == folder:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)  # closed, its number could be used again


def _peer_path(descriptor: int) -> str:
    # A default timeout would make the socket non-blocking, for the parent too. This runs with no other thread about.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        borrowed = socket.socket(fileno=descriptor)
    finally:
        socket.setdefaulttimeout(timeout)
    try:
        peer = borrowed.getpeername()
    finally:
        borrowed.detach()
    return peer if isinstance(peer, str) else ""
