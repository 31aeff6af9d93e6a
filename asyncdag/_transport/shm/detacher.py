"""`Detacher`, which takes the large buffers and the references out of an outgoing message, to travel beside it.

The message itself goes in an `ATTACHED` frame, with a manifest that tells the peer's `Attacher` where to find them.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import socket
import weakref
from collections.abc import Callable, Iterator

from ..._wire.addresses import Address
from ..._wire.frames import ATTACHED, BLOB, FORGET, UNPUBLISH, header
from ..._wire.manifests import LENT, NEARBY, PUBLISHED, SENT, Field, Place, Region
from ..._wire.messages import Fields
from ..._wire.payloads import LARGE, Buffer, BufferPayload
from .. import service, settings
from ..references import RefChannel
from . import mappings
from .lender import Lender
from .ownership import PICKLE, Extent, Homes, Sharing, begin_send, end_send, fill, lay_out
from .relays import RELAYED_BYTES, Publication
from .segments import Claim

_MAX_PUBLISHED = 64
"""How many regions a link may have published at once. Each holds a file descriptor open at the other end."""


class Detacher:
    """Turns one link's outgoing messages that have attachments into frames, and sends regions again on request."""

    def __init__(
        self,
        side: socket.socket | None,
        address: Address | None,
        refs: RefChannel,
        write: Callable[[list[Buffer]], None],
    ) -> None:
        """Create the detacher of one link.

        `side` is the socket that carries segments' descriptors, if the link shares memory. `address` is the peer's, if
        this end dialled. `write` sends whole frames on the link.
        """
        self._relay = address if side is None and mappings.AVAILABLE and settings.shared_memory_cap() else None
        """The peer's address, if the link shares no memory but the peer can publish regions on its own machine."""
        self._refs = refs
        self._write = write
        self._lender = Lender(side, lambda name: write([header(FORGET, name, 0)])) if side else None
        self._names = itertools.count()
        self._resent = -1
        """The name of the last region that was sent again from a segment, by which a repeated request is ignored."""
        self._published: weakref.WeakSet[Publication] = weakref.WeakSet()
        self.sought: dict[int, Publication] = {}
        """The regions that the peer is searching for on its own machine, kept in case it asks for the bytes."""

    def detach(self, kind: int, message: Fields) -> list[Buffer]:
        """Capture a message's buffers, and return the frames to write. If this raises, the message is not sent."""
        fields = [*message]
        payloads: list[Field] = []
        regions: list[Region] = []
        refs: list[object] = []
        frames: list[Buffer] = []
        used: list[Claim] = []
        try:
            # Only a message's last two fields may be payloads. A small pickle stays in the manifest, and a large one
            # travels as one more buffer.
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
            for claim in used:  # No receiver will ever clear these shares, so retire their segments.
                claim.segment.retire()
            for region in regions:
                self.sought.pop(region[0], None)
            raise
        return frames

    def _place(
        self, payload: BufferPayload, first: int, regions: list[Region], frames: list[Buffer], used: list[Claim]
    ) -> list[Place]:
        """Put a payload's buffers in regions, copying those that cannot be passed on, and return the place of each.

        `first` is `PICKLE` if the pickle needs a place too, and otherwise 0. The method appends the new regions to
        `regions`, the frames of blobs to `frames`, and the claims whose shares it gave out to `used`.
        """
        pinned: list[object] = []
        homes, lender, indexes = begin_send(payload, pinned), self._lender, range(first, len(payload.buffers))
        homeless = [index for index in indexes if not self._is_lendable(homes, index)] if homes else indexes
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

    def _is_lendable(self, homes: Homes, index: int) -> bool:
        """Return whether a buffer has a home in a segment whose descriptor the peer has, or can be sent."""
        return bool(self._lender and index in homes and self._lender.name_of(homes[index][0].segment))

    def _send_bytes(self, region: list[Extent], payload: BufferPayload, frames: list[Buffer]) -> Region:
        """Send a region without a segment, and return its entry for the manifest.

        Usually the region goes as a blob. If it is large and has several read-only readers, the first reader on a
        machine is told to publish the blob, and the others are told where to find it. See `relays.py`.
        """
        name, size, address = next(self._names), region[-1][2], self._relay
        if type(sharing := payload.sharing) is Sharing and address is not None and size >= RELAYED_BYTES:
            key = address.node, *[payload.keys[extent[0]] for extent in region]
            if publication := sharing.publications.get(key):
                self.sought[name] = publication
                return name, size, NEARBY, publication.pid, publication.token
            if len(self._published) < _MAX_PUBLISHED:
                unpublish = functools.partial(service.call_later, 0, self._write, [header(UNPUBLISH, name, 0)])
                publication = sharing.publications[key] = Publication(address.pid, b"".join(_padded(region)), unpublish)
                self._published.add(publication)
                frames += header(BLOB, name, size), publication.contents
                return name, size, PUBLISHED, 0, publication.token
        frames += header(BLOB, name, size), *[memoryview(bytes(chunk)) for chunk in _padded(region)]
        return name, size, SENT, 0, 0

    def resend(self, name: int, segment: int, size: int) -> None:
        """Answer a `RESEND` frame: send as a blob a region that the peer could neither map nor find.

        The blob is empty if the region's segment has been forgotten.
        """
        contents: Buffer = b""
        if segment and name > self._resent and self._lender:
            contents = self._lender.contents(segment, size)
        elif name in self.sought:
            contents = self.sought[name].contents
        else:  # This is a duplicate request, caused by an interrupt at one end.
            return
        self._write([header(BLOB, name, len(contents)), memoryview(contents)])
        self._resent = name if segment else self._resent
        self.sought.pop(name, None)

    def shrink(self) -> None:
        """Release the link's idle segments."""
        if self._lender:
            self._lender.shrink()

    def close(self) -> None:
        if self._lender:
            self._lender.close()
        self.sought.clear()


def _padded(region: list[Extent]) -> Iterator[Buffer]:
    """Yield a region's chunks in order, with zero bytes in the gaps that align its buffers."""
    at = 0
    for _, start, end, chunks in region:
        yield from (bytes(start - at), *chunks) if start > at else chunks
        at = end
