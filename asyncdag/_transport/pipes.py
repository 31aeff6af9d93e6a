"""A non-blocking socket that any thread may write to, and that never refuses bytes.

The loop's transports would not do: uvloop's hold a write until the end of the turn, behind any slow call, and neither
kind lets another thread write while the loop is blocked.

A signal that comes during a system call has its handler run as the call returns, and if that raises, the count of bytes
is lost. So the socket is called through `map`, after which Python runs no handler before the count has been stored.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from .._protocol.frames import FrameParser

A = TypeVar("A")
T = TypeVar("T")

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_TLS_SLICE = 256 * 1024
_READ_SIZE = 96 * 1024
"""Under the size from which `malloc` asks the kernel each time."""


class Pipe:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.descriptor = connected.fileno()
        self.lock = threading.RLock()
        self.backlog: deque[memoryview] = deque()
        """What is still to be written. A frame is added to it whole, by one statement."""
        self.secure = isinstance(connected, ssl.SSLSocket)
        self.ended = False
        """Whether the end of the stream has been read."""
        self._send = self._send_secure if self.secure else connected.send
        self._chunks = map(
            self._secured(connected.recv) if self.secure else connected.recv, itertools.repeat(_READ_SIZE)
        )
        self._receive_into = self._secured(connected.recv_into) if self.secure else connected.recv_into

    def push(self) -> None:
        """Write as much of the backlog as fits. The caller holds the lock."""
        backlog = self.backlog
        try:
            while backlog:
                head = backlog[0]
                (sent,) = map(self._send, (head,))
                if sent == head.nbytes:
                    del backlog[0]
                else:
                    backlog[0] = head[sent:]
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            if error.errno is None:  # a signal handler's, such as TimeoutError
                raise
            self.cut()  # the reader reports the loss, after what the peer had already sent
            backlog.clear()

    def read(self, parser: FrameParser) -> bool:
        """Give a parser what has arrived. Return whether anything has."""
        try:
            if parser.partial is None:
                for chunk in self._chunks:
                    if not chunk:
                        break
                    parser.data += chunk
                    return True
            elif space := parser.space():
                (count,) = map(self._receive_into, (space,))
                parser.counts += (count,)
                if count:
                    return True
            else:
                return False
        except _WOULD_BLOCK:
            return False
        except OSError as error:
            if error.errno is None:
                raise
        self.ended = True
        return False

    def _send_secure(self, data: memoryview) -> int:
        # A TLS write that would block tells no count, and must be repeated with the same bytes.
        return self._secured(self.socket.send)(data[:_TLS_SLICE])

    def _secured(self, operation: Callable[[A], T]) -> Callable[[A], T]:
        def run(argument: A) -> T:
            try:
                with self.lock:
                    return operation(argument)
            except _WOULD_BLOCK:
                raise
            except BaseException:
                self.cut()  # `ssl` has Python code around each call, so an interrupt can lose the count
                raise

        return run

    def has_more(self) -> bool:
        """Return whether TLS holds bytes that the loop will not announce."""
        return isinstance(self.socket, ssl.SSLSocket) and self.socket.pending() > 0

    def is_unanswered(self) -> bool:
        """Return whether the kernel is repeating itself to a machine that acknowledges nothing."""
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
