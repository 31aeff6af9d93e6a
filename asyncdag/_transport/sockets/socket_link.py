"""`SocketLink`, the link between two different loops.

A signal handler may raise an exception at any call in this module. So each change is prepared first, and then committed
by statements that have no call between them. This is why lists are extended with `+=` and not `append`. Work that was
interrupted resumes in the loop's next iteration.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
import marshal
import ssl
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from ..._wire.addresses import Address
from ..._wire.frames import ATTACHED, FOUND, HEARTBEAT, RESEND, Body, FrameParser, header
from ..._wire.manifests import Manifest
from ..._wire.messages import ITEM, TYPES, Fields
from ..._wire.payloads import Buffer, BufferPayload
from .. import service
from ..link import UNREAD_SECONDS, Link, Receiver
from ..references import RefChannel
from ..shm.attacher import Attacher
from ..shm.detacher import Detacher
from .connection import Connection
from .direct import DirectPipe
from .pipe import Pipe, is_interrupt
from .poller import Poller

_new_message = tuple.__new__

logger = logging.getLogger("asyncdag")


class SocketLink(Link):
    """A link over a connected socket.

    The `Pipe` moves the bytes, and the `FrameParser` splits them into messages. A message's *attachments*, which are
    its large buffers and its references, are taken out by the `Detacher` and put back by the peer's `Attacher`.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        ports: Mapping[int, Receiver],
        poller: Poller,
        connection: Connection,
        address: Address | None,
    ) -> None:
        """Any thread may create a link and write to it. Nothing is read until `loop` has called `start_reading`."""
        super().__init__(ports, connection.peer, address)
        self.id = connection.id
        self.loop = loop
        make_pipe = Pipe if isinstance(connection.socket, ssl.SSLSocket) else DirectPipe
        self.pipe = pipe = make_pipe(
            connection.socket, functools.partial(service.post, loop, self._wait_until_writable)
        )
        self.on_close: Callable[[], object] = lambda: None
        """The hub's callback, which unregisters the link. It runs before `on_lost`, whose callbacks may dial again."""
        self.heard = True
        """Whether any bytes have arrived since the `SilenceWatch` last checked."""
        self._poller = poller
        self._caught_up_at = 0.0
        self._writer = poller.writer
        self._dirty = poller.writer.dirty
        self._side, read_again = connection.side, functools.partial(service.post, loop, self._read)
        self.refs = RefChannel(connection.id, address, read_again, pipe.cut)
        self.detacher = Detacher(connection.side, address, self.refs, self._send_frames)
        self._attacher = Attacher(connection.side, self.refs, self._send_frames, read_again)
        self._outbox = pipe.outbox
        self._parser = FrameParser(self._on_frame)
        self._inbox = self._parser.messages
        """The messages that have been parsed but not delivered, as `(kind, fields)`.

        A message with attachments is stored as `(~kind, manifest)`, so its kind is negative.
        """
        self._reading = False
        # Close the sockets even if the loop is dropped without being closed.
        self._release = weakref.finalize(self, connection.close)
        self._release.atexit = False

    # Writing

    def send_fields(self, kind: int, fields: Fields, small: bool = False) -> None:
        if small or (type(fields[-1]) is not BufferPayload and type(fields[-2]) is not BufferPayload):
            self._dirty[self.pipe] = None
            self._outbox += ((kind, fields),)
        elif self.open:
            # These frames go straight to the backlog, so earlier messages must get there first.
            if self._outbox:
                self.flush()
            frames = self.detacher.detach(kind, fields)
            self._dirty[self.pipe] = None
            self.pipe.backlog += frames

    def beat(self) -> None:
        """Send a heartbeat, or only flush if there are unwritten bytes that will serve as one. This is thread-safe."""
        self._send_frames(() if self.pipe.backlog else [header(HEARTBEAT, 0, 0)])

    def flush(self) -> None:
        self.pipe.flush()

    def _send_frames(self, frames: Sequence[Buffer]) -> None:
        """Write frames that may overtake the messages in the outbox. This method is thread-safe."""
        if self.open:
            self.pipe.backlog += frames
            self.flush()

    def _wait_until_writable(self) -> None:
        """Arrange to flush again when the full socket becomes writable."""
        if self.open:
            self.loop.add_writer(self.pipe.descriptor, self._on_writable)
            self._writer.clogged[self] = None
            self._writer.watch()

    def _on_writable(self) -> None:
        with self.pipe.lock:
            self.flush()
            if not self.pipe.backlog:
                self.pipe.clogged = False
                self.loop.remove_writer(self.pipe.descriptor)
                self._writer.clogged.pop(self, None)

    def is_idle(self) -> bool:
        """Return whether everything has been written, and the peer has no references or regions left to request."""
        return not (self._outbox or self.pipe.backlog or self.refs.parked or self.detacher.sought)

    # Reading

    def start_reading(self) -> None:
        if self.open:
            # When the peer resets the connection, uvloop calls the reader once more and then drops it, even if data is
            # left. The weak reference notices the drop, and has the remaining data read.
            reader = self._read
            self._reader = weakref.ref(reader, lambda _: self.open and service.post(self.loop, self._read_to_end))
            self.loop.add_reader(self.pipe.descriptor, reader)

    def catch_up(self) -> None:
        poller = self._poller
        if perf_counter() - self._caught_up_at > UNREAD_SECONDS:
            # Restored below, because reading this link says nothing about the loop's other links.
            read_at = poller.read_at
            while contextvars.Context().run(self._read):
                pass
            poller.read_at, self._caught_up_at = read_at, perf_counter()

    def _read_to_end(self) -> None:
        while self._read():
            pass
        self.close()

    def _read(self) -> bool:
        """Read from the socket once, and deliver the complete messages. Return whether there may be more to read."""
        if self._reading or not self.open:
            return False
        self._reading, taken = True, 0
        try:
            self._poller.read_at = perf_counter()
            arrived = self.pipe.read(self._parser)
            self._parser.parse()
            for kind, fields in self._inbox:
                taken += 1
                try:
                    if kind < 0:
                        kind, manifest, fields = ~kind, fields, fields.fields
                        if (fields := self._attacher.attach(manifest)) is None:
                            taken -= 1
                            break  # An attachment has yet to arrive. To keep the order, later messages wait too.
                    if (receiver := self._ports.get(fields[0])) is not None:
                        cls = TYPES[kind]
                        # `Put` and `Item` are the most frequent kinds, so they stay plain tuples, which is quicker.
                        receiver.handlers[cls](receiver, self, fields if kind <= ITEM else _new_message(cls, fields))
                except BaseException as error:
                    self.report(TYPES[kind]._make(fields), error)
                    if not isinstance(error, Exception):
                        raise
            if self._dirty:
                self._writer.settle()
            if not self._writer.awake:
                self._poller.note_traffic()
            if arrived:
                self.heard = True
                if self.pipe.secure and self.open and self.pipe.has_more():
                    service.post(self.loop, self._read)
            elif self.pipe.ended:
                self.close()
        except BaseException as error:
            if is_interrupt(error):
                service.post(self.loop, self._read)
                raise
            logger.exception("A link carried something that could not be read, and was closed.")
            self.close()
            return False
        finally:
            del self._inbox[:taken]
            self._reading = False
        return arrived

    def _on_frame(self, kind: int, name: int, body: Body) -> None:
        """Handle any frame but a batch of plain messages, which the parser adds to the inbox by itself."""
        if kind == ATTACHED and body is not None:
            message_kind, fields = marshal.loads(body)
            manifest = _new_message(Manifest, fields)
            self._attacher.announce(manifest)
            self._inbox += ((~message_kind, manifest),)
        elif kind == RESEND and body is not None:
            self.detacher.resend(name, *marshal.loads(body))
        elif kind == FOUND:
            self.detacher.sought.pop(name, None)
        elif kind != HEARTBEAT:
            self._attacher.on_frame(kind, name, body)

    # Closing

    def close(self) -> None:
        if not self.open:
            return
        self.open = False
        try:
            self.on_close()
            if not self.loop.is_closed():
                self.loop.remove_reader(self.pipe.descriptor)
                self.loop.remove_writer(self.pipe.descriptor)
            self._writer.clogged.pop(self, None)
            self.pipe.close()
            for part in (self.refs, self.detacher, self._attacher, self._side):
                if part is not None:
                    part.close()
            self._release.detach()
            self._inbox.clear()
        finally:
            super().close()

    def disown(self) -> None:
        """In a forked child, close the child's copies of the sockets.

        The connection and the loop's selector are shared with the parent, so neither is touched.
        """
        self.open = False
        self.pipe.lock = threading.RLock()
        self._release()
