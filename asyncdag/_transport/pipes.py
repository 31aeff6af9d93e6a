"""A non-blocking socket that any thread may write to, and that never refuses bytes.

The loop's transports would not do: uvloop's hold a write until the end of the turn, behind any slow call, and neither
kind lets another thread write while the loop is blocked.

A signal that comes during a system call has its handler run as the call returns, and if that raises, the count of bytes
is lost. So the socket is called through `map`, after which Python runs no handler before the count has been stored.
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

from .._codec.payloads import Buffer
from .._protocol.frames import BATCH, FrameParser, header
from .._protocol.messages import Fields

A = TypeVar("A")
T = TypeVar("T")

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_TLS_SLICE = 256 * 1024
_READ_SIZE = 128 * 1024
_MARSHAL_VERSION = 2  # later ones track repeated objects, which costs more than it saves here
_MAX_BATCH = 256

_dumps = marshal.dumps

logger = logging.getLogger("asyncdag")


class Pipe:
    def __init__(self, connected: socket.socket, on_clog: Callable[[], bool]) -> None:
        """`on_clog` has `flush` called when the socket has room. It returns whether it could."""
        self.socket = connected
        self.descriptor = connected.fileno()
        self.lock = threading.RLock()
        self.outbox: list[tuple[int, Fields]] = []
        """The messages that are still to be made into a frame. They come after the backlog."""
        self.backlog: list[Buffer] = []
        """What is still to be written. A frame is added to it whole, by one statement."""
        self.secure = isinstance(connected, ssl.SSLSocket)
        self.ended = False
        """Whether the end of the stream has been read."""
        self.clogged = self._writing = False
        self._on_clog = on_clog
        self._buffer = mmap.mmap(-1, _READ_SIZE, mmap.MAP_PRIVATE)  # its slices are `bytes`
        self._receive_into = self._secured(connected.recv_into) if self.secure else connected.recv_into
        self._reads = map(self._receive_into, itertools.repeat(self._buffer))
        heads = map(operator.itemgetter(0), itertools.repeat(self.backlog))
        self._writes = map(self._send_secure if self.secure else connected.send, heads)

    def flush(self) -> None:
        """Write as much as fits."""
        outbox, backlog = self.outbox, self.backlog
        with self.lock:
            if self._writing:  # a finaliser, in the middle of this very method
                return
            self._writing = True
            try:
                while outbox:
                    count = len(batch := outbox[:_MAX_BATCH])  # the loop may be adding more, if this is another thread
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
                            backlog[0] = memoryview(backlog[0])  # so that it is not copied again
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
        """Cut a pipe that cannot be written, unless the error is a signal handler's."""
        if (error.errno is None) if isinstance(error, OSError) else is_interrupt(error):
            raise error
        if not isinstance(error, OSError):  # or every later write would meet the same message
            logger.exception("A message could not be written, so its link is cut.")
        self.cut()  # the reader reports the loss, after what the peer had already sent
        self.outbox.clear()
        self.backlog.clear()

    def read(self, parser: FrameParser) -> bool:
        """Give a parser what has arrived. Return whether anything has."""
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
            if error.errno is None:
                raise
        self.ended = True
        return False

    def _send_secure(self, data: Buffer) -> int:
        # A TLS write that would block tells no count, and must be repeated with the same bytes.
        return self._secured(self.socket.send)(memoryview(data)[:_TLS_SLICE])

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


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception came from a signal handler, and so says nothing about the link."""
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or not origin.f_globals.get("__name__", "").startswith("asyncdag.")
