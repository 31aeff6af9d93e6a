"""Cutting a byte stream into frames. A frame is a header, of its kind, a name and a length, and then its body."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeAlias

from .._codec.payloads import MAX_VALUE

BATCH = 0xA1
"""A list of messages."""
ATTACHED = 0xA2
"""One message, and the names of the regions and references that belong to it."""
BLOB = 0xA3
"""The bytes of the named region."""
RESEND = 0xA4
"""The named segment of shared memory could not be mapped, so its bytes are wanted as a blob."""
RETIRE = 0xA5
"""The named segment will not be used again."""
HEARTBEAT = 0xA6

_MAX_BATCH = 256 * 1024**2
_MAX_BLOB = MAX_VALUE + 1024**2  # with room for padding
_LIMITS: Mapping[int, int] = {
    BATCH: _MAX_BATCH,
    ATTACHED: _MAX_BATCH,
    BLOB: _MAX_BLOB,
    RESEND: 0,
    RETIRE: 0,
    HEARTBEAT: 0,
}

_HEADER = struct.Struct("<BQQ")
HEADER_SIZE = _HEADER.size
_unpack_header = _HEADER.unpack_from

header: Callable[[int, int, int], bytes] = _HEADER.pack
"""Takes the kind, the name and the length."""

Frame: TypeAlias = tuple[int, int, bytes | bytearray]
"""The kind, the name and the body."""


class FrameError(Exception):
    """The bytes are not frames."""


class FrameParser:
    """Its owner adds to `data`, or else writes into `space()` and adds to `counts`, and then calls `parse`.

    If a signal handler raises inside `parse`, nothing is lost, and it can be called again. Python runs handlers only at
    calls and at the ends of loops, and there are none of those among the statements that change the parser.
    """

    def __init__(self) -> None:
        self.data = b""
        self.partial: tuple[int, int, bytearray] | None = None
        """A frame whose body is being read straight into place."""
        self.counts: list[int] = []
        self.frames: deque[Frame] = deque()

    def space(self) -> memoryview:
        """Return what is missing of the partial frame."""
        assert self.partial is not None
        return memoryview(self.partial[2])[sum(self.counts) :]

    def parse(self) -> None:
        """Move what has been received, as far as it makes whole frames, to `frames`."""
        data = self.data
        while data:
            try:
                kind, name, length = _unpack_header(data)
            except struct.error:  # the rest of it is still to come
                return
            if length > _LIMITS.get(kind, -1):
                raise FrameError(f"no frame has kind {kind:#x} and {length:,} bytes")
            end = HEADER_SIZE + length
            body = data[HEADER_SIZE:end]
            if (count := len(body)) < length:
                whole = bytearray(length)
                whole[:count] = body
                self.partial, self.counts, self.data = (kind, name, whole), [count], b""
                return
            self.frames += ((kind, name, body),)
            self.data = data = data[end:]
        if self.partial is not None:
            self.counts = [sum(self.counts)]
            if self.counts[0] == len(self.partial[2]):
                self.frames += (self.partial,)
                self.partial = None
