"""A non-blocking socket that any thread may write to, and that never refuses bytes.

The loop's transports would not do: uvloop's hold a write until the end of the turn, behind any slow call, and neither
kind lets another thread write while the loop is blocked.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
import threading
from collections import deque
from typing import Any

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_TLS_SLICE = 256 * 1024


class Pipe:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.descriptor = connected.fileno()
        self.lock = threading.RLock()
        self.backlog: deque[Any] = deque()
        self.secure = isinstance(connected, ssl.SSLSocket)
        self.read_into = self._read_secure if self.secure else connected.recv_into

    def write(self, data: Any) -> None:
        """Write bytes, keeping a copy of what does not fit yet. The caller holds the lock."""
        sent = 0 if self.backlog else self._send(data)
        if sent < len(data):
            rest = memoryview(data)[sent:]
            self.backlog.append(rest if type(data) is bytes else memoryview(bytes(rest)))

    def push(self) -> None:
        """Write as much of the backlog as fits. The caller holds the lock."""
        while self.backlog:
            sent = self._send(self.backlog[0])
            if sent < len(self.backlog[0]):
                self.backlog[0] = self.backlog[0][sent:]
                return
            self.backlog.popleft()

    def _send(self, data: Any) -> int:
        sent = 0
        try:
            if not self.secure:
                return self.socket.send(data)
            # A TLS write that would block tells no count, and must be repeated with the same bytes.
            while sent < len(data):
                sent += self.socket.send(memoryview(data)[sent : sent + _TLS_SLICE])
        except WOULD_BLOCK:
            pass
        except OSError:
            self.cut()  # the reader reports the loss, after what the peer had already sent
            return len(data)
        return sent

    def _read_secure(self, space: Any) -> int:
        with self.lock:
            return self.socket.recv_into(space)

    def has_more(self) -> bool:
        """Whether TLS holds bytes that the loop will not announce."""
        return bool(self.socket.pending())  # type: ignore[attr-defined]

    def is_unanswered(self) -> bool:
        """Whether the kernel is repeating itself to a machine that acknowledges nothing."""
        if self.socket.family == socket.AF_UNIX or not hasattr(socket, "TCP_INFO"):
            return False
        _, _, retransmits, probes = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return retransmits > 0 or probes > 1

    def cut(self) -> None:
        """Make both ends read the end of the stream."""
        with self.lock, contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        with self.lock:
            self.cut()  # a forked child may hold the descriptor too
            self.backlog.clear()
            self.socket.close()
