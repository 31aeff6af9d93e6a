"""Taking the large buffers and the references out of a message that is being sent, to travel beside it."""

from __future__ import annotations

import functools
import itertools
import marshal
import socket
import weakref
from collections.abc import Callable, Iterator

from .._codec.payloads import LARGE, Buffer, BufferPayload
from .._protocol.addresses import Address
from .._protocol.frames import ATTACHED, BLOB, FORGET, UNPUBLISH, header
from .._protocol.manifests import LENT, NEARBY, PUBLISHED, SENT, Field, Place, Region
from .._protocol.messages import Fields
from . import mappings, service, settings
from .lending import Lender
from .ownership import PICKLE, Homes, Sharing, Span, begin_send, end_send, fill, lay_out
from .references import RefChannel
from .relays import RELAYED_BYTES, Delivery
from .segments import Claim

_MAX_PUBLISHED = 64
"""Each takes a descriptor at the other end, until the other readers there have found it."""


class Detacher:
    def __init__(
        self,
        side: socket.socket | None,
        address: Address | None,
        refs: RefChannel,
        write: Callable[[list[Buffer]], None],
    ) -> None:
        """`side` carries the descriptors of segments, and `write` adds whole frames to the link."""
        self._relay = address if side is None and mappings.AVAILABLE and settings.shared_memory_cap() else None
        """The other end, if it is on another machine and can share what it gets with other readers there."""
        self._refs = refs
        self._write = write
        self._lender = Lender(side, lambda name: write([header(FORGET, name, 0)])) if side else None
        self._names = itertools.count()
        self._resent = -1
        self._published: weakref.WeakSet[Delivery] = weakref.WeakSet()
        self.sought: dict[int, Delivery] = {}
        """The regions that the other end is looking for on its own machine."""

    def detach(self, kind: int, message: Fields) -> list[Buffer]:
        """Return the frames of a message, having captured its buffers. If this raises, nothing has been sent."""
        fields = [*message]
        payloads: list[Field] = []
        regions: list[Region] = []
        refs: list[object] = []
        frames: list[Buffer] = []
        used: list[Claim] = []
        try:
            for index in (-2, -1):
                if type(payload := fields[index]) is BufferPayload:
                    chunks = payload.chunks
                    small = len(chunks) <= 2 and len(chunks[0]) + len(chunks[-1]) < LARGE
                    places = self._place(payload, 0 if small else PICKLE, regions, frames, used)
                    payloads.append((index, b"".join(chunks) if small else None, places, len(payload.refs)))
                    fields[index] = None
                    refs += payload.refs
            body = marshal.dumps((kind, (fields, payloads, regions, self._refs.send(refs) if refs else None)), 2)
            frames.append(header(ATTACHED, 0, len(body)) + body)
        except BaseException:
            for claim in used:  # nobody will give their shares back
                claim.segment.retire()
            for region in regions:
                self.sought.pop(region[0], None)
            raise
        return frames

    def _place(
        self, payload: BufferPayload, first: int, regions: list[Region], frames: list[Buffer], used: list[Claim]
    ) -> list[Place]:
        """Return the place of each of a payload's buffers, copying those that cannot be passed on."""
        pinned: list[object] = []
        homes, lender, indexes = begin_send(payload, pinned), self._lender, range(first, len(payload.buffers))
        homeless = [index for index in indexes if not self._can_show(homes, index)] if homes else indexes
        sent: dict[int, Place] = {}
        for region in lay_out(payload, homeless):
            claim = None if lender is None else lender.pool.take(region[-1][2])
            if lender and claim and lender.name_of(claim.segment):
                fill(claim, region, homes)
            else:
                regions.append(self._send_bytes(region, payload, frames))
                for index, start, end, _ in region:
                    sent[index] = regions[-1][0], start, end
        names: dict[Claim, int] = {}
        places = []
        for index in indexes:
            if index in sent or lender is None:
                places.append(sent[index])
                continue
            claim, start, end = homes[index]
            if claim not in names:
                used.append(claim)
                names[claim], share = next(self._names), claim.lend() if payload.sharing else claim.give()
                regions.append((names[claim], 0, LENT, lender.names[claim.segment], share))
            places.append((names[claim], start, end))
        end_send(payload, homes)
        return places

    def _can_show(self, homes: Homes, index: int) -> bool:
        """Return whether a buffer is in a segment that the other end can be given a share of."""
        return bool(self._lender and index in homes and self._lender.name_of(homes[index][0].segment))

    def _send_bytes(self, region: list[Span], payload: BufferPayload, frames: list[Buffer]) -> Region:
        """Send a region as a blob, unless it is shared with a reader that has had it on the same machine."""
        name, size, address = next(self._names), region[-1][2], self._relay
        if type(sharing := payload.sharing) is Sharing and address is not None and size >= RELAYED_BYTES:
            key = address.node, *[payload.keys[span[0]] for span in region]
            if delivery := sharing.deliveries.get(key):
                self.sought[name] = delivery
                return name, size, NEARBY, delivery.pid, delivery.token
            if len(self._published) < _MAX_PUBLISHED:
                unpublish = functools.partial(service.call_later, 0, self._write, [header(UNPUBLISH, name, 0)])
                delivery = sharing.deliveries[key] = Delivery(address.pid, b"".join(_padded(region)), unpublish)
                self._published.add(delivery)
                frames += header(BLOB, name, size), delivery.contents
                return name, size, PUBLISHED, 0, delivery.token
        frames += header(BLOB, name, size), *[memoryview(bytes(piece)) for piece in _padded(region)]
        return name, size, SENT, 0, 0

    def resend(self, name: int, segment: int, size: int) -> None:
        """Send a region's bytes after all. There are none if it has been forgotten."""
        contents: Buffer = b""
        if segment and name > self._resent and self._lender:
            contents = self._lender.contents(segment, size)
        elif name in self.sought:
            contents = self.sought[name].contents
        else:  # an interrupt has made one end repeat itself
            return
        self._write([header(BLOB, name, len(contents)), memoryview(contents)])
        self._resent = name if segment else self._resent
        self.sought.pop(name, None)

    def shrink(self) -> None:
        if self._lender:
            self._lender.shrink()

    def close(self) -> None:
        if self._lender:
            self._lender.close()
        self.sought.clear()


def _padded(region: list[Span]) -> Iterator[Buffer]:
    at = 0
    for _, start, end, pieces in region:
        yield from (bytes(start - at), *pieces) if start > at else pieces
        at = end
