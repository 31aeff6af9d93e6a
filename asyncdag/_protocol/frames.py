"""Cutting a byte stream into frames. No I/O.

A frame is 8 bytes of header, little-endian with the kind in the lowest byte and the length above it, and a body.
"""

from __future__ import annotations

import struct
from typing import Any

from .._codec.payloads import MAX_VALUE

BATCH = 0xA1
"""A list of messages. An empty frame of this kind is a heartbeat."""
BLOB = 0xA2
"""Raw bytes that belong to the next heavy frame."""
HEAVY = 0xA3
"""One message, and where to find its parcels."""
LOANED = 0xA4
"""The commonest heavy message, in short: its last item is a parcel of one buffer, in shared memory."""

MAX_BATCH = 256 * 1024**2
_LIMITS = {BATCH: MAX_BATCH, HEAVY: MAX_BATCH, LOANED: MAX_BATCH, BLOB: MAX_VALUE}

HEADER = struct.Struct("<Q")


class FrameError(Exception):
    """The bytes are not frames."""


def header(kind: int, length: int) -> bytes:
    return HEADER.pack(length << 8 | kind)


class Parser:
    """Takes bytes as they come. A large body can be read straight into `space`, so that it is not copied again."""

    def __init__(self) -> None:
        self.space: memoryview | None = None
        """What is still missing of the header or body being gathered."""
        self._kind = 0  # 0 while a header is being gathered
        self._gathered = bytearray()

    def feed(self, data: memoryview) -> list[tuple[int, Any]]:
        """Give the frames that `data` completes. A blob is a `bytearray`; another body may be a view of `data`."""
        frames: list[tuple[int, Any]] = []
        at, end = 0, len(data)
        while at < end:
            if self.space is not None:
                count = min(len(self.space), end - at)
                self.space[:count] = data[at : at + count]
                at += count
                frames += self.filled(count)
            elif end - at < HEADER.size:
                self._gather(0, HEADER.size)
            else:
                kind, length = _parse(data, at)
                at += HEADER.size
                if at + length <= end:
                    body = data[at : at + length]
                    frames.append((kind, bytearray(body) if kind == BLOB else body))
                    at += length
                else:
                    self._gather(kind, length)
        return frames

    def filled(self, count: int) -> list[tuple[int, Any]]:
        """Note that `count` bytes were written to the start of `space`."""
        assert self.space is not None
        if count < len(self.space):
            self.space = self.space[count:]
            return []
        kind, whole = self._kind, self._gathered
        self.space, self._gathered = None, bytearray()
        if kind:
            return [(kind, whole)]
        kind, length = _parse(whole, 0)
        if not length:
            return [(kind, bytearray())]
        self._gather(kind, length)
        return []

    def _gather(self, kind: int, length: int) -> None:
        self._kind, self._gathered = kind, bytearray(length)
        self.space = memoryview(self._gathered)


def _parse(data: Any, at: int) -> tuple[int, int]:
    (word,) = HEADER.unpack_from(data, at)
    kind, length = word & 0xFF, word >> 8
    if length > _LIMITS.get(kind, -1):
        raise FrameError(f"no frame has kind {kind:#x} and {length:,} bytes")
    return kind, length
