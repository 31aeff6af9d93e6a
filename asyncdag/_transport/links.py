"""A link: ordered messages between two loops."""

from __future__ import annotations

import logging
import marshal
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from .._codec.payloads import LARGE, Parcel, own
from .._interfaces import Address
from .._protocol import frames
from .._protocol.frames import BATCH
from .._protocol.messages import MEMORY_PORT, RETIRE
from . import service
from .connections import Connection
from .memory import SharedMemory
from .pipes import WOULD_BLOCK, Pipe
from .references import Handover

if TYPE_CHECKING:
    from .hubs import Hub

Message: TypeAlias = tuple[Any, ...]

_MARSHAL_VERSION = 2  # later ones track repeated objects, which costs more than it saves here
_MAX_OUTBOX = 256
_pack_header, _unpack_header = frames.HEADER.pack, frames.HEADER.unpack_from
_dumps, _loads = marshal.dumps, marshal.loads

logger = logging.getLogger("asyncdag")


class Link:
    """The link from a loop to itself, which delivers at once. Other links derive from it."""

    def __init__(self, hub: Hub, peer: str) -> None:
        self.hub = hub
        self.peer = peer
        """Names the loop at the other end."""
        self.open = True
        self.on_lost: dict[object, Callable[[Link], None]] = {}

    def post(self, message: Message) -> None:
        """Queue a message. The caller then has the hub flush or settle."""
        if type(message[-1]) is Parcel:
            message = (*message[:-1], own(message[-1]))
        self.deliver(message)

    def flush(self) -> None:
        """Write what is queued. Any thread may."""

    def send(self, message: Message) -> None:
        self.post(message)
        self.flush()

    def emit(self, message: Message, alone: bool) -> None:
        """Post a message, and have the hub settle."""
        self.post(message)

    def deliver(self, message: Message) -> None:
        receiver = self.hub.ports.get(message[1])
        if receiver is not None:
            receiver.handlers[message[0]](receiver, self, message)

    def close(self) -> None:
        self.open = False
        while self.on_lost:
            try:
                self.on_lost.popitem()[1](self)
            except RuntimeError:
                if not self.hub.loop.is_closed():  # otherwise it only failed to wake a waiter
                    raise


class SocketLink(Link):
    def __init__(self, hub: Hub, connection: Connection, address: Address | None) -> None:
        super().__init__(hub, connection.peer)
        self.address = address
        """Where this link was dialled to. `None` at the end that listened."""
        self.pipe = Pipe(connection.socket)
        self.memory = SharedMemory(connection.side, self._retire) if connection.side else None
        self.handover = Handover(self, connection.id)
        self.heard = True
        self.quiet_beats = 0
        self.probing = False
        self._outbox: list[Message] = []
        self._parser = frames.Parser()
        self._blobs: list[Any] = []
        self._watching = False
        # When the peer resets the connection, uvloop calls the reader once more and drops it, whatever is left.
        reader = self._read
        self._reader = weakref.ref(reader, lambda _: self.open and service.post(hub.loop, self._read_to_end))
        hub.loop.add_reader(self.pipe.descriptor, reader)

    def post(self, message: Message) -> None:
        if type(message[-1]) is Parcel or type(message[-2]) is Parcel:
            self._ship(message)
            return
        outbox = self._outbox
        outbox.append(message)
        self.hub.dirty[self] = None
        if len(outbox) >= _MAX_OUTBOX:
            self.flush()

    def emit(self, message: Message, alone: bool) -> None:
        hub, pipe = self.hub, self.pipe
        if not alone or self._outbox or type(message[-1]) is Parcel or type(message[-2]) is Parcel:
            self.post(message)
            hub.settle(alone)
            return
        body = _dumps([message], _MARSHAL_VERSION)
        with pipe.lock:
            pipe.write(_pack_header(len(body) << 8 | BATCH) + body)
        if pipe.backlog:
            self.flush()
        if hub.polling:
            hub.stir()

    def flush(self) -> None:
        pipe = self.pipe
        with pipe.lock:
            if batch := self._outbox[:]:
                del self._outbox[: len(batch)]  # the loop may be adding more, if this is another thread
                body = _dumps(batch, _MARSHAL_VERSION)
                pipe.write(_pack_header(len(body) << 8 | BATCH) + body)
            if pipe.backlog and not self._watching:
                self._watching = True
                service.post(self.hub.loop, self._watch_writable)

    def push(self) -> None:
        """Write all that is queued or held up, as far as the socket takes it. Any thread may."""
        with self.pipe.lock:
            self.pipe.push()
            self.flush()

    def beat(self) -> None:
        """Show the peer that the link works. Any thread may."""
        with self.pipe.lock:
            if not self.pipe.backlog:
                self.pipe.write(frames.header(BATCH, 0))
            self.push()

    def is_idle(self) -> bool:
        return not (self._outbox or self.pipe.backlog or self.handover.parked)

    def _watch_writable(self) -> None:
        if self.open:
            self.hub.loop.add_writer(self.pipe.descriptor, self._write)
            self.hub.clogged[self] = None
            self.hub.watch()

    def _write(self) -> None:
        with self.pipe.lock:
            self.pipe.push()
            if not self.pipe.backlog:
                self._watching = False
                self.hub.loop.remove_writer(self.pipe.descriptor)
                self.hub.clogged.pop(self, None)

    def _ship(self, message: Message) -> None:
        """Write a message with parcels now, while their buffers still hold what was encoded."""
        if not self.open or self._ship_loaned(message):
            return
        fields, manifests, refs = list(message), [], []
        raw: list[tuple[int, list[Any]]] = []
        for index in (-2, -1):
            parcel = fields[index]
            if type(parcel) is not Parcel:
                continue
            blobs = [[buffer] for buffer in parcel.buffers]
            if sum(map(len, parcel.chunks)) < LARGE:
                fields[index] = b"".join(parcel.chunks)
            else:
                fields[index] = None
                blobs.insert(0, parcel.chunks)
            sizes = [sum(map(len, pieces)) for pieces in blobs]
            loan = self.memory.lend(blobs, sizes) if self.memory and blobs else None
            if loan is None:
                raw += zip(sizes, blobs, strict=True)
            manifests.append((index, sizes, loan, len(parcel.refs)))
            refs += parcel.refs
        body = marshal.dumps((fields, manifests, self.handover.send(refs) if refs else None), _MARSHAL_VERSION)
        self._write_in_turn(frames.HEAVY, body, raw)

    def _ship_loaned(self, message: Message) -> bool:
        parcel = message[-1]
        if self.memory is None or type(message[-2]) is Parcel or parcel.refs or len(parcel.buffers) != 1:
            return False
        buffer = parcel.buffers[0]
        if parcel.size - len(buffer) >= LARGE or (loan := self.memory.lend_one(buffer)) is None:
            return False
        body = _dumps((message[:-1], b"".join(parcel.chunks), loan, len(buffer)), _MARSHAL_VERSION)
        self._write_in_turn(frames.LOANED, body, ())
        return True

    def _write_in_turn(self, kind: int, body: bytes, blobs: Iterable[tuple[int, list[Any]]]) -> None:
        pipe = self.pipe
        with pipe.lock:
            if self._outbox:
                self.flush()
            for size, pieces in blobs:
                for piece in (frames.header(frames.BLOB, size), *pieces):
                    pipe.write(piece)
            pipe.write(_pack_header(len(body) << 8 | kind) + body)
            if pipe.backlog:
                self.flush()

    def _unship_loaned(self, body: Any) -> None:
        fields, chunk, loan, size = _loads(body)
        assert self.memory is not None
        self._dispatch([(*fields, Parcel([chunk], [self.memory.borrow_whole(loan)[:size]], []))])

    def _unship(self, body: Any) -> None:
        fields, manifests, ticket = marshal.loads(body)
        wanted = []
        for index, sizes, loan, ref_count in manifests:
            if loan is None:
                blobs, self._blobs = self._blobs[: len(sizes)], self._blobs[len(sizes) :]
            else:
                assert self.memory is not None
                blobs = self.memory.borrow(loan, sizes)
            fields[index] = Parcel([blobs.pop(0) if fields[index] is None else fields[index]], blobs, [])
            wanted.append((fields[index], ref_count))
        if ticket is None:
            self._dispatch([tuple(fields)])
        else:
            self.handover.receive(tuple(fields), ticket, wanted)

    def _read(self) -> None:
        hub, parser, pipe = self.hub, self._parser, self.pipe
        space = parser.space
        try:
            count = pipe.read_into(hub.buffer if space is None else space)
        except WOULD_BLOCK:
            return
        except OSError:
            count = 0
        if not count:
            self.close()
            return
        self.heard = True
        try:
            # Most reads bring one whole frame, and then this is its kind.
            kind = _unpack_header(hub.buffer)[0] - (count - 8 << 8) if space is None and count > 8 else None
            if kind == BATCH:
                self._dispatch(_loads(hub.first_body))
            elif kind == frames.LOANED:
                self._unship_loaned(hub.first_body)
            else:
                self._take(parser.feed(hub.buffer[:count]) if space is None else parser.filled(count))
        except Exception:
            logger.exception("A link carried something that could not be handled, and was closed.")
            self.close()
        if pipe.secure and self.open and pipe.has_more():
            self._read()

    def _read_to_end(self) -> None:
        self.heard = True
        while self.open and self.heard:
            self.heard = False
            self._read()
        self.close()

    def _take(self, complete: list[tuple[int, Any]]) -> None:
        for kind, body in complete:
            if kind == frames.BLOB:
                self._blobs.append(body)
            elif kind == frames.LOANED:
                self._unship_loaned(body)
            elif kind == frames.HEAVY:
                self._unship(body)
            elif body:
                self._dispatch(_loads(body))

    def _dispatch(self, batch: list[Message]) -> None:
        hub = self.hub
        if self.handover.held:
            for message in batch:
                self.handover.receive(message, None, [])
            return
        ports = hub.ports
        for message in batch:
            receiver = ports.get(message[1])
            if receiver is not None:
                receiver.handlers[message[0]](receiver, self, message)
        if hub.polling or hub.dirty:
            hub.stir()

    def _retire(self, segment: int) -> None:
        self.send((RETIRE, MEMORY_PORT, segment))

    def close(self) -> None:
        if not self.open:
            return
        self.open = False
        hub = self.hub
        if not hub.loop.is_closed():
            hub.loop.remove_reader(self.pipe.descriptor)
            hub.loop.remove_writer(self.pipe.descriptor)
        hub.remove(self)
        self.pipe.close()
        self.handover.close()
        if self.memory:
            self.memory.close()
        super().close()


class MemoryPort:
    """Takes the messages about segments."""

    def _on_retire(self, link: Any, message: Message) -> None:
        if link.open:
            link.memory.retired(message[2])

    handlers = {RETIRE: _on_retire}
