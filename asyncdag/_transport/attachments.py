"""The large buffers and the references that belong to a message, and that travel beside it.

Buffers are gathered into regions. A region is a segment of shared memory if both ends can have one, and else a blob on
the socket. The message names its regions, and is not delivered until they are all there.
"""

from __future__ import annotations

import itertools
import marshal
import pickle
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

from .._codec.payloads import LARGE, Buffer, BufferPayload
from .._protocol.frames import ATTACHED, BLOB, RESEND, RETIRE, Body, FrameError, header
from .._protocol.messages import Fields
from .memory import Borrower, Lender, Segment
from .references import RefChannel

_ALIGNMENT = 64
_MAX_PINNED = 16
"""A buffer that is kept keeps its whole region, so a region is at most this many times its smallest buffer."""

_Region: TypeAlias = tuple[int, int, bool]
"""Its name, its size, and whether it is a segment."""
_Place: TypeAlias = tuple[int, int, int]
"""Where a buffer is: which of the message's regions, and where it starts and ends there."""
_Field: TypeAlias = tuple[int, bytes | None, int, int]
"""A payload: which field, its pickle or `None` if that is a buffer, and its counts of buffers and of references."""


class Manifest(NamedTuple):
    """A message whose payloads travel beside it."""

    fields: list[object]
    payloads: list[_Field]
    places: list[_Place]
    """Of the payloads' buffers, in order."""
    regions: list[_Region]
    ticket: int | None
    """By which its references are known."""


class _NoRoom:
    """Stands for a value that its receiver had no memory for, so that only the call which reads it fails."""

    def __reduce__(self) -> tuple[object, ...]:
        return _raise_no_room, ()


def _raise_no_room() -> NoReturn:
    raise MemoryError("its receiver had no memory for it")


def group_by_size(sizes: Sequence[int]) -> list[list[int]]:
    """Return the indexes of the buffers in each region."""
    groups: list[list[int]] = []
    room = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        if sizes[index] > room:
            groups.append([])
            room = _MAX_PINNED * sizes[index]
        groups[-1].append(index)
        room -= sizes[index]
    return groups


class Attachments:
    def __init__(self, side: socket.socket | None, refs: RefChannel, write: Callable[[list[bytes]], None]) -> None:
        """`side` carries the descriptors of segments, and `write` adds whole frames to the link."""
        self.refs = refs
        self._side = side
        self._write = write
        self._lender = Lender(side, lambda name: write([header(RETIRE, name, 0)])) if side else None
        self._borrower = Borrower(side) if side else None
        self._names = itertools.count()
        self._blobs: dict[int, bytearray | None] = {}
        self._asked: set[int] = set()

    # Sending

    def detach(self, kind: int, message: Fields) -> list[Buffer]:
        """Return the frames of a message, having copied its buffers. If this raises, nothing has been sent."""
        fields: list[object] = list(message)
        payloads: list[_Field] = []
        buffers: list[Sequence[Buffer]] = []
        refs: list[object] = []
        for index in (-2, -1):
            if type(payload := fields[index]) is BufferPayload:
                fields[index], first = None, len(buffers)
                small = sum(map(len, payload.chunks)) < LARGE
                if not small:
                    buffers.append(payload.chunks)
                buffers += [(buffer,) for buffer in payload.buffers]
                refs += payload.refs
                pickled = b"".join(payload.chunks) if small else None
                payloads.append((index, pickled, len(buffers) - first, len(payload.refs)))
        loans: list[Segment] = []
        try:
            places, regions, frames = self._copy(buffers, loans)
            ticket = self.refs.send(refs) if refs else None
            body = marshal.dumps((kind, (fields, payloads, places, regions, ticket)), 2)
            return [*frames, header(ATTACHED, 0, len(body)) + body]
        except BaseException:
            for segment in loans:
                assert self._lender is not None
                self._lender.abandon(segment.name)
            raise

    def _copy(
        self, buffers: list[Sequence[Buffer]], loans: list[Segment]
    ) -> tuple[list[_Place], list[_Region], list[Buffer]]:
        sizes = [sum(map(len, pieces)) for pieces in buffers]
        places: list[_Place] = [(0, 0, 0)] * len(buffers)
        regions: list[_Region] = []
        frames: list[Buffer] = []
        for group in group_by_size(sizes):
            pieces: list[Buffer] = []
            size = 0
            for index in group:
                if padding := -size % _ALIGNMENT:
                    pieces.append(bytes(padding))
                places[index] = len(regions), size + padding, size + padding + sizes[index]
                pieces += buffers[index]
                size += padding + sizes[index]
            name = next(self._names)
            if segment := self._lender and self._lender.lend(size, name):
                loans.append(segment)
                at = 0
                for piece in pieces:
                    segment.write(at, piece)
                    at += len(piece)
                regions.append((segment.name, size, True))
            else:
                frames += header(BLOB, name, size), *[memoryview(bytes(piece)) for piece in pieces]
                regions.append((name, size, False))
        return places, regions, frames

    # Receiving

    def on_frame(self, kind: int, name: int, body: Body) -> None:
        """Take a frame that is about a region. Taking it twice does no harm."""
        if kind == BLOB:
            self._blobs[name] = bytearray(body) if isinstance(body, bytes) else body
        elif kind == RETIRE and self._borrower:
            self._borrower.retired(name)
        elif kind == RESEND and self._lender and (contents := self._lender.contents(name)) is not None:
            self._write([header(BLOB, name, len(contents)), contents])
            self._lender.abandon(name)

    def announce(self, manifest: Manifest) -> None:
        """Ask for whatever a message that has just arrived still lacks."""
        regions, ticket = manifest[3:]
        if ticket is not None:
            self.refs.fetch(ticket)
        for name, _, shared in regions:
            if shared and not (self._borrower and self._borrower.find(name)):
                self._write([header(RESEND, name, 0)])
                self._asked.add(name)

    def is_complete(self, manifest: Manifest) -> bool:
        regions, ticket = manifest[3:]
        if self._asked and any(name in self._asked and name not in self._blobs for name, _, _ in regions):
            return False
        return ticket is None or self.refs.has(ticket)

    def attach(self, manifest: Manifest) -> list[object]:
        """Return the fields of a complete message, with its payloads in their places."""
        fields, payloads, places, regions, ticket = manifest
        refs = [] if ticket is None else self.refs.take(ticket)
        memory = list(itertools.starmap(self._open, regions))
        if None in memory:
            for index, *_ in payloads:
                fields[index] = (pickle.dumps(_NoRoom()),)
            return fields
        buffers: list[Buffer] = []
        for region, start, end in places:
            buffers.append(memory[region][start:end])  # type: ignore[index]
        for index, pickled, buffer_count, ref_count in payloads:
            ours, buffers = buffers[:buffer_count], buffers[buffer_count:]
            fields[index] = BufferPayload([pickled or ours.pop(0)], ours, refs[:ref_count])
            refs = refs[ref_count:]
        return fields

    def _open(self, name: int, size: int, shared: bool) -> memoryview | None:
        if name in self._blobs:
            self._asked.discard(name)
            blob = self._blobs.pop(name)
            return None if blob is None else memoryview(blob)
        segment = self._borrower.find(name) if shared and self._borrower else None
        if segment is None or segment.capacity < size:
            raise FrameError(f"a message names region {name}, which has not been sent")
        return segment.view()

    def shrink(self) -> None:
        if self._lender:
            self._lender.shrink()

    def close(self) -> None:
        for part in (self.refs, self._lender, self._borrower, self._side):
            if part is not None:
                part.close()
        self._blobs.clear()
