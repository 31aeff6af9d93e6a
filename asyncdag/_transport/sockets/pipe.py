"""`Pipe`, a non-blocking socket with an unbounded write buffer, which any thread may flush.

The event loop's own transports are not suitable. uvloop's hold a write until the end of the iteration, behind any slow
call. Neither uvloop's nor asyncio's let another thread write while the loop is blocked.

The socket's methods are called through `map` iterators, for signal safety. If a signal arrives during a system call,
Python runs the handler as soon as an ordinary call returns. Should the handler raise, the count of bytes that were
transferred is lost, and the stream is corrupt. When the count comes from an iterator, Python stores it before running
any handler.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import marshal
import mmap
import operator
import socket
import ssl
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

from ..._wire.frames import BATCH, FrameParser, header
from ..._wire.messages import Fields
from ..._wire.payloads import Buffer

A = TypeVar("A")
T = TypeVar("T")

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_TLS_SLICE = 256 * 1024
_READ_SIZE = 128 * 1024
_MARSHAL_VERSION = 2  # Later versions track repeated objects, which costs more than it saves here.
_MAX_BATCH = 256
"""The most messages that `Pipe.flush` puts in one frame."""

_dumps = marshal.dumps

logger = logging.getLogger("asyncdag")


class Pipe:
    """Turns a link's queued messages into frames and writes them, and feeds received bytes to a parser."""

    def __init__(self, connected: socket.socket, on_clog: Callable[[], bool]) -> None:
        """Wrap a connected, non-blocking socket.

        `on_clog` is called when the socket is full. It must arrange for `flush` to be called once the socket is
        writable, and return whether it could arrange that.
        """
        self.socket = connected
        self.descriptor = connected.fileno()
        self.lock = threading.RLock()
        self.outbox: list[tuple[int, Fields]] = []
        """The messages that have not been encoded as a frame yet. They are written after the backlog."""
        self.backlog: list[Buffer] = []
        """The bytes that have yet to be written. A frame must be added whole, by a single statement."""
        self.secure = isinstance(connected, ssl.SSLSocket)
        """Whether the socket uses TLS."""
        self.ended = False
        """Whether the end of the stream has been read."""
        self.clogged = self._writing = False
        self._on_clog = on_clog
        self._buffer = mmap.mmap(-1, _READ_SIZE, mmap.MAP_PRIVATE)  # Unlike a `bytearray`, it slices to `bytes`.
        self._receive_into = self._secured(connected.recv_into) if self.secure else connected.recv_into
        self._reads = map(self._receive_into, itertools.repeat(self._buffer))
        heads = map(operator.itemgetter(0), itertools.repeat(self.backlog))
        self._writes = map(self._send_secure if self.secure else connected.send, heads)

    def flush(self) -> None:
        """Encode the outbox, and write as much of the backlog as the socket accepts. This method is thread-safe."""
        outbox, backlog = self.outbox, self.backlog
        with self.lock:
            if self._writing:  # A finaliser has re-entered this method on the same thread.
                return
            self._writing = True
            try:
                while outbox:
                    # If this is another thread, the loop may be appending to the outbox meanwhile.
                    count = len(batch := outbox[:_MAX_BATCH])
                    body = _dumps(batch, _MARSHAL_VERSION)
                    backlog += (header(BATCH, 0, len(body)) + body,)
                    del outbox[:count]
                while backlog:
                    size = len(backlog[0])
                    for sent in self._writes:
                        if sent == size:
                            del backlog[0]
                        else:
                            backlog[0] = backlog[0][sent:]
                            backlog[0] = memoryview(backlog[0])  # Later slices then need no copy.
                        break
            except _WOULD_BLOCK:
                pass
            except (OSError, ValueError) as error:
                self._give_up(error)
            finally:
                self._writing = False
                if backlog and not self.clogged:
                    self.clogged = self._on_clog()

    def _give_up(self, error: OSError | ValueError) -> None:
        """Cut the pipe after a failed write. If the error came from a signal handler, raise it again instead."""
        if (error.errno is None) if isinstance(error, OSError) else is_interrupt(error):
            raise error
        # A message cannot be marshalled, and every later flush would fail on the same message.
        if not isinstance(error, OSError):
            logger.exception("A message could not be written, so its link is cut.")
        self.cut()  # The reading side reports the loss, after it has delivered what the peer had already sent.
        self.outbox.clear()
        self.backlog.clear()

    def read(self, parser: FrameParser) -> bool:
        """Receive once, and give the bytes to the parser. Return whether any arrived.

        Sets `ended` at the end of the stream, or if the socket has failed.
        """
        try:
            if parser.partial is None:
                for count in self._reads:
                    if not count:
                        break
                    parser.data += self._buffer[:count]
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
            # An `OSError` without a number, such as `TimeoutError`, comes from a signal handler.
            if error.errno is None:
                raise
        self.ended = True
        return False

    def _send_secure(self, data: Buffer) -> int:
        # A TLS write that would block reports no count, and must be repeated with the same bytes.
        return self._secured(self.socket.send)(memoryview(data)[:_TLS_SLICE])

    def _secured(self, operation: Callable[[A], T]) -> Callable[[A], T]:
        """Wrap an operation on a TLS socket so that it holds the lock, and cuts the pipe if the operation fails."""

        def run(argument: A) -> T:
            try:
                with self.lock:
                    return operation(argument)
            except _WOULD_BLOCK:
                raise
            except BaseException:
                self.cut()  # `ssl` wraps each call in Python code, so an interrupt can lose the count of bytes.
                raise

        return run

    def has_more(self) -> bool:
        """Return whether TLS has buffered some decrypted bytes, for which the loop will report no read event."""
        return isinstance(self.socket, ssl.SSLSocket) and self.socket.pending() > 0

    def is_unanswered(self) -> bool:
        """Return whether the peer's machine is failing to answer the kernel's TCP retransmissions or probes."""
        if self.socket.family == socket.AF_UNIX or not hasattr(socket, "TCP_INFO"):
            return False
        _, _, retransmits, probes = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return retransmits > 0 or probes > 1

    def cut(self) -> None:
        """Shut the connection down, so that both ends read the end of the stream. This method is thread-safe."""
        with self.lock, contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        with self.lock:
            self.cut()  # Closing alone would not end the connection if a forked child holds the descriptor too.
            self.backlog.clear()
            self.socket.close()


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception came from a signal handler, and so does not mean that the link is broken.

    An exception counts as a handler's if it is not an `Exception`, or if it was raised outside the library's code.
    """
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or not origin.f_globals.get("__name__", "").startswith("asyncdag.")
