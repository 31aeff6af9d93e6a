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
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from .._codec.payloads import Buffer, BufferPayload
from .._protocol.addresses import Address
from .._protocol.frames import ATTACHED, FOUND, HEARTBEAT, RESEND, Body, FrameParser, header
from .._protocol.manifests import Manifest
from .._protocol.messages import ITEM, TYPES, Fields
from . import service
from .attaching import Attacher
from .connections import Connection
from .detaching import Detacher
from .links import UNREAD_SECONDS, Link, Receiver
from .pipes import Pipe, is_interrupt
from .polling import Poller
from .references import RefChannel

_new_message = tuple.__new__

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
        self.pipe = pipe = Pipe(connection.socket, functools.partial(service.post, loop, self._wait_for_room))
        self.on_close: Callable[[], object] = lambda: None
        """Is called before the `on_lost` callbacks, which may dial again."""
        self.heard = True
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
        """A message that has attachments is here with its kind inverted, and its manifest in place of its fields."""
        self._reading = False
        # For a loop that is dropped without being closed.
        self._release = weakref.finalize(self, connection.close)
        self._release.atexit = False

    # Writing

    def send_fields(self, kind: int, fields: Fields, small: bool = False) -> None:
        if small or (type(fields[-1]) is not BufferPayload and type(fields[-2]) is not BufferPayload):
            self._dirty[self.pipe] = None
            self._outbox += ((kind, fields),)
        elif self.open:
            if self._outbox:
                self.flush()
            frames = self.detacher.detach(kind, fields)
            self._dirty[self.pipe] = None
            self.pipe.backlog += frames

    def beat(self) -> None:
        """Show the peer that the link works. Any thread may."""
        self._send_frames(() if self.pipe.backlog else [header(HEARTBEAT, 0, 0)])

    def flush(self) -> None:
        self.pipe.flush()

    def _send_frames(self, frames: Sequence[Buffer]) -> None:
        """Write frames that need no order with messages. Any thread may."""
        if self.open:
            self.pipe.backlog += frames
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
                self.pipe.clogged = False
                self.loop.remove_writer(self.pipe.descriptor)
                self._writer.clogged.pop(self, None)

    def is_idle(self) -> bool:
        return not (self._outbox or self.pipe.backlog or self.refs.parked or self.detacher.sought)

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
                            break  # and those behind it wait too
                    if (receiver := self._ports.get(fields[0])) is not None:
                        cls = TYPES[kind]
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
            for part in (self.refs, self.detacher, self._attacher, self._side):
                if part is not None:
                    part.close()
            self._release.detach()
            self._inbox.clear()
        finally:
            super().close()

    def disown(self) -> None:
        """In a forked child: let go of the socket, and leave the connection and the loop's selector to the parent."""
        self.open = False
        self.pipe.lock = threading.RLock()
        self._release()
