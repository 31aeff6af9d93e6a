"""A link over a socket.

A signal handler may raise at any call here. So work is prepared first, and then committed by statements that have no
call between them; what was interrupted is taken up again at the next turn.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
import marshal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from .._codec.payloads import BufferPayload
from .._protocol.addresses import Address
from .._protocol.frames import ATTACHED, BATCH, HEARTBEAT, FrameError, FrameParser, header
from .._protocol.messages import ITEM, TYPES, Fields
from . import service
from .attachments import Attachments, Manifest
from .connections import Connection
from .links import UNREAD_SECONDS, Link, Receiver
from .pipes import Pipe
from .polling import Poller
from .references import RefChannel

_MARSHAL_VERSION = 2  # later ones track repeated objects, which costs more than it saves here
_MAX_OUTBOX = 256
_new_message = tuple.__new__
_view: Callable[[bytes], memoryview] = memoryview

logger = logging.getLogger("asyncdag")


class SocketLink(Link):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        ports: Mapping[int, Receiver],
        poller: Poller,
        connection: Connection,
        address: Address | None,
    ) -> None:
        """Any thread may make one, and write to it. It reads once its loop has called `start_reading`."""
        super().__init__(ports, connection.peer, address)
        self.id = connection.id
        self.loop = loop
        self.pipe = pipe = Pipe(connection.socket, poller.buffer)
        self.on_close: Callable[[], object] = lambda: None
        """Is called before the `on_lost` callbacks, which may dial again."""
        self.heard = True
        self._poller = poller
        self._caught_up_at = 0.0
        self._dirty = poller.writer.dirty
        refs = RefChannel(connection.id, address, functools.partial(service.post, loop, self._read), pipe.cut)
        self.attachments = Attachments(connection.side, refs, self._send_frames)
        self._outbox: list[tuple[int, Fields]] = []
        self._parser = FrameParser()
        self._inbox: deque[tuple[int, Any]] = deque()
        """The kind of each message, and its fields or its manifest."""
        self._writing = self._reading = self._clogged = False
        # For a loop that is dropped without being closed.
        self._release = weakref.finalize(self, connection.close)
        self._release.atexit = False

    # Writing

    def send_fields(self, kind: int, fields: Fields) -> None:
        if not self.open:
            return
        outbox = self._outbox
        if type(fields[-1]) is BufferPayload or type(fields[-2]) is BufferPayload:
            if outbox:
                self.flush()
            frames = [*map(_view, self.attachments.detach(kind, fields))]
            self._dirty[self] = None
            self.pipe.backlog += frames
            return
        if outbox and len(outbox) >= _MAX_OUTBOX:
            self.flush()
        self._dirty[self] = None
        outbox += ((kind, fields),)

    def beat(self) -> None:
        """Show the peer that the link works. Any thread may."""
        self._send_frames(() if self.pipe.backlog else [header(HEARTBEAT, 0, 0)])

    def flush(self) -> None:
        pipe, outbox = self.pipe, self._outbox
        with pipe.lock:
            if self._writing:  # a finaliser, in the middle of this very method
                return
            self._writing = True
            try:
                if count := len(outbox):  # the loop may be adding more, if this is another thread
                    body = marshal.dumps(outbox[:count], _MARSHAL_VERSION)
                    pipe.backlog += (_view(header(BATCH, 0, len(body)) + body),)
                    del outbox[:count]
                pipe.push()
            except ValueError:  # or every later write would meet the same message
                logger.exception("A message could not be written, so its link is cut.")
                outbox.clear()
                pipe.cut()
            finally:
                self._writing = False
                if pipe.backlog and not self._clogged:
                    self._clogged = service.post(self.loop, self._wait_for_room)

    def _send_frames(self, frames: Sequence[bytes]) -> None:
        """Write frames that need no order with messages. Any thread may."""
        self.pipe.backlog += [*map(_view, frames)]
        self.flush()

    def _wait_for_room(self) -> None:
        if self.open:
            self.loop.add_writer(self.pipe.descriptor, self._on_room)
            self._poller.writer.clogged[self] = None
            self._poller.writer.watch()

    def _on_room(self) -> None:
        with self.pipe.lock:
            self.flush()
            if not self.pipe.backlog:
                self._clogged = False
                self.loop.remove_writer(self.pipe.descriptor)
                self._poller.writer.clogged.pop(self, None)

    def is_idle(self) -> bool:
        return not (self._outbox or self.pipe.backlog or self.attachments.refs.parked)

    # Reading

    def start_reading(self) -> None:
        if self.open:
            # When the peer resets the connection, uvloop calls the reader once more and drops it, whatever is left.
            reader = self._read
            self._reader = weakref.ref(reader, lambda _: self.open and service.post(self.loop, self._read_to_end))
            self.loop.add_reader(self.pipe.descriptor, reader)

    def catch_up(self) -> None:
        poller = self._poller
        if perf_counter() - self._caught_up_at > UNREAD_SECONDS:
            read_at = poller.read_at  # this says nothing of the loop's other links
            while contextvars.Context().run(self._read):
                pass
            poller.read_at, self._caught_up_at = read_at, perf_counter()

    def _read_to_end(self) -> None:
        while self._read():
            pass
        self.close()

    def _read(self) -> bool:
        """Read once, and deliver what is complete. Return whether there may be more."""
        if self._reading or not self.open:
            return False
        parser = self._parser
        self._reading = True
        try:
            self._poller.read_at = perf_counter()
            count = self.pipe.read(parser)
            parser.parse()
            frames = parser.frames
            while frames:
                kind, name, body = frames[0]
                if kind == BATCH:
                    self._inbox += marshal.loads(body)
                else:
                    self._on_frame(kind, name, body)
                del frames[0]
            self._deliver_all()
            if count or self._dirty:
                self._poller.note_traffic()
            if count:
                self.heard = True
                if self.pipe.secure and self.open and self.pipe.has_more():
                    service.post(self.loop, self._read)
            elif self.pipe.ended:
                self.close()
        except (FrameError, MemoryError, EOFError, ValueError, TypeError):
            logger.exception("A link carried something that could not be read, and was closed.")
            self.close()
            return False
        except BaseException:
            service.post(self.loop, self._read)
            raise
        finally:
            self._reading = False
        return count > 0

    def _on_frame(self, kind: int, name: int, body: bytes | bytearray) -> None:
        if kind == ATTACHED:
            message_kind, fields = marshal.loads(body)
            manifest = _new_message(Manifest, fields)
            self.attachments.announce(manifest)
            self._inbox += ((message_kind, manifest),)
        elif kind != HEARTBEAT:
            self.attachments.on_frame(kind, name, body)

    def _deliver_all(self) -> None:
        """A message waits for its attachments, and those behind it wait too, so that the link keeps its order."""
        inbox = self._inbox
        while inbox:
            kind, fields = inbox[0]
            attached = type(fields) is Manifest
            if attached and not self.attachments.is_complete(fields):
                return
            del inbox[0]
            try:
                if attached:
                    manifest, fields = fields, fields.fields
                    fields = self.attachments.attach(manifest)
                if (receiver := self._ports.get(fields[0])) is not None:
                    cls = TYPES[kind]
                    receiver.handlers[cls](receiver, self, fields if kind <= ITEM else _new_message(cls, fields))
            except BaseException as error:
                self.report(TYPES[kind]._make(fields), error)
                if not isinstance(error, Exception):
                    raise

    # Ending

    def close(self) -> None:
        if not self.open:
            return
        self.open = False
        try:
            self.on_close()
            if not self.loop.is_closed():
                self.loop.remove_reader(self.pipe.descriptor)
                self.loop.remove_writer(self.pipe.descriptor)
            self._poller.writer.clogged.pop(self, None)
            self.pipe.close()
            self.attachments.close()
            self._release.detach()
            self._inbox.clear()
        finally:
            super().close()

    def disown(self) -> None:
        """In a forked child: let go of the socket, and leave the connection and the loop's selector to the parent."""
        self.open = False
        self.pipe.lock = threading.RLock()
        self._release()
