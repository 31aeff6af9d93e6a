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
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from .._codec.payloads import BufferPayload
from .._protocol.addresses import Address
from .._protocol.frames import ATTACHED, BATCH, HEARTBEAT, Body, FrameParser, header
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
_dumps = marshal.dumps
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
        self.pipe = pipe = Pipe(connection.socket)
        self.on_close: Callable[[], object] = lambda: None
        """Is called before the `on_lost` callbacks, which may dial again."""
        self.heard = True
        self._poller = poller
        self._caught_up_at = 0.0
        self._writer = poller.writer
        self._dirty = poller.writer.dirty
        refs = RefChannel(connection.id, address, functools.partial(service.post, loop, self._read), pipe.cut)
        self.attachments = Attachments(connection.side, refs, self._send_frames)
        self._outbox: list[tuple[int, Fields]] = []
        self._parser = FrameParser(self._on_frame)
        self._inbox = self._parser.messages
        """A message that has attachments is here with its kind inverted, and its manifest in place of its fields."""
        self._writing = self._reading = self._clogged = False
        # For a loop that is dropped without being closed.
        self._release = weakref.finalize(self, connection.close)
        self._release.atexit = False

    # Writing

    def send_fields(self, kind: int, fields: Fields) -> None:
        outbox = self._outbox
        if type(fields[-1]) is not BufferPayload and type(fields[-2]) is not BufferPayload:
            if len(outbox) >= _MAX_OUTBOX:
                self.flush()
            self._dirty[self] = None
            outbox += ((kind, fields),)
        elif self.open:
            if outbox:
                self.flush()
            frames = [*map(_view, self.attachments.detach(kind, fields))]
            self._dirty[self] = None
            self.pipe.backlog += frames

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
                    body = _dumps(outbox[:count], _MARSHAL_VERSION)
                    pipe.backlog += (_view(header(BATCH, 0, len(body)) + body),)
                    del outbox[:count]
                pipe.push()
            except ValueError as error:  # or every later write would meet the same message
                if _is_interrupt(error):
                    raise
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
            self._writer.clogged[self] = None
            self._writer.watch()

    def _on_room(self) -> None:
        with self.pipe.lock:
            self.flush()
            if not self.pipe.backlog:
                self._clogged = False
                self.loop.remove_writer(self.pipe.descriptor)
                self._writer.clogged.pop(self, None)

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
        pipe, inbox = self.pipe, self._inbox
        self._reading = True
        try:
            self._poller.read_at = perf_counter()
            arrived = pipe.read(self._parser)
            self._parser.parse()
            while inbox:
                kind, fields = inbox[0]
                if kind < 0:
                    if self._attach_first():
                        continue
                    break
                del inbox[0]
                try:
                    if (receiver := self._ports.get(fields[0])) is not None:
                        cls = TYPES[kind]
                        receiver.handlers[cls](receiver, self, fields if kind <= ITEM else _new_message(cls, fields))
                except BaseException as error:
                    self.report(TYPES[kind]._make(fields), error)
                    if not isinstance(error, Exception):
                        raise
            if not self._writer.turn_due and (arrived or self._dirty):
                self._poller.note_traffic()
            if arrived:
                self.heard = True
                if pipe.secure and self.open and pipe.has_more():
                    service.post(self.loop, self._read)
            elif pipe.ended:
                self.close()
        except BaseException as error:
            if _is_interrupt(error):
                service.post(self.loop, self._read)
                raise
            logger.exception("A link carried something that could not be read, and was closed.")
            self.close()
            return False
        finally:
            self._reading = False
        return arrived

    def _attach_first(self) -> bool:
        """Return whether the first message has stopped waiting for its attachments. Those behind it wait too."""
        inverted, manifest = self._inbox[0]
        if not self.attachments.is_complete(manifest):
            return False
        try:
            self._inbox[0] = ~inverted, self.attachments.attach(manifest)
        except BaseException as error:
            del self._inbox[0]
            self.report(TYPES[~inverted]._make(manifest.fields), error)
            if not isinstance(error, Exception):
                raise
        return True

    def _on_frame(self, kind: int, name: int, body: Body) -> None:
        if kind == ATTACHED and body is not None:
            message_kind, fields = marshal.loads(body)
            manifest = _new_message(Manifest, fields)
            self.attachments.announce(manifest)
            self._inbox += ((~message_kind, manifest),)
        elif kind != HEARTBEAT:
            self.attachments.on_frame(kind, name, body)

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
            self._writer.clogged.pop(self, None)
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


def _is_interrupt(error: BaseException) -> bool:
    """Return whether an exception came from a signal handler, and so says nothing about the link."""
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or not origin.f_globals.get("__name__", "").startswith("asyncdag.")
