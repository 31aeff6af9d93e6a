"""The frames that make up a link's byte stream, and the parser that turns the stream back into messages.

A frame is a header followed by a body. The header has the frame's kind, a name and the body's length. The name is a
number that identifies a region or a shared-memory segment, for the kinds that are about one. `manifests` explains
regions.
"""

from __future__ import annotations

import marshal
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .payloads import LARGE, MAX_VALUE

BATCH = 0xA1
"""The body is a list of messages."""
ATTACHED = 0xA2
"""The body is one message, as a `Manifest` of the regions and references that belong to it."""
BLOB = 0xA3
"""The body is the bytes of the named region."""
RESEND = 0xA4
"""The receiver could not map the named region, and asks for its bytes in a `BLOB`."""
FORGET = 0xA5
"""The named segment will not be used again on this link."""
HEARTBEAT = 0xA6
FOUND = 0xA7
"""The receiver has found the named region on its own machine, and so does not need the bytes."""
UNPUBLISH = 0xA8
"""No more readers will look for the named region on the receiver's machine."""

_MAX_BATCH = 256 * 1024**2
_MAX_BLOB = MAX_VALUE + 1024**2  # The extra allows for padding between buffers.
_LIMITS: Mapping[int, int] = {
    BATCH: _MAX_BATCH,
    ATTACHED: _MAX_BATCH,
    BLOB: _MAX_BLOB,
    RESEND: 64,
    FORGET: 0,
    FOUND: 0,
    UNPUBLISH: 0,
    HEARTBEAT: 0,
}

_HEADER = struct.Struct("<BQQ")
HEADER_SIZE = _HEADER.size
_unpack_header = _HEADER.unpack_from
_loads = marshal.loads
_allocate = bytearray

header: Callable[[int, int, int], bytes] = _HEADER.pack
"""Packs a frame's header, given the kind, the name and the body's length."""


Body: TypeAlias = bytes | bytearray | None
"""A frame's body, or `None` for a blob that was discarded because there was no memory for it."""


class _Partial(NamedTuple):
    """A frame whose header has arrived, but not yet all of its body."""

    kind: int
    name: int
    length: int
    body: bytearray | None


class FrameError(Exception):
    """The bytes on a link are not a valid frame."""


class FrameParser:
    """An incremental parser of frames.

    The link appends received bytes to `data`. While `partial` is set, the link instead receives straight into
    `space()`, and appends the number of bytes to `counts`. In both cases it then calls `parse`, and takes the results
    from `messages`.

    If a signal handler raises inside `parse`, nothing is lost, and `parse` can be called again. Python runs signal
    handlers only at calls and at the ends of loops, and neither comes between the statements that change the parser's
    state.
    """

    def __init__(self, on_frame: Callable[[int, int, Body], None]) -> None:
        """`on_frame` is called with the kind, the name and the body of each frame that is not a `BATCH`."""
        self.data = b""
        self.partial: _Partial | None = None
        """The incomplete frame, if any, whose body is being received straight into its final buffer."""
        self.counts: list[int] = []
        """The sizes of the reads into the partial frame. Their sum is how much of its body has arrived."""
        self.messages: list[tuple[int, Any]] = []
        """The kind and the fields of each message that has been parsed."""
        self._on_frame = on_frame

    def space(self) -> memoryview:
        """Return the unfilled part of the partial frame's body, or a scratch buffer if the body is being discarded."""
        assert self.partial is not None
        _, _, length, body = self.partial
        count = sum(self.counts)
        return memoryview(bytearray(min(length - count, LARGE))) if body is None else memoryview(body)[count:]

    def parse(self) -> None:
        """Consume all the complete frames that have been received."""
        if self.partial is not None:
            self._finish_partial(*self.partial)
        while data := self.data:
            try:
                kind, name, length = _unpack_header(data)
            except struct.error:  # The rest of the header has yet to arrive.
                return
            end = HEADER_SIZE + length
            if end > len(data):
                self._begin_partial(kind, name, length)
                return
            if kind == BATCH:
                self.messages += _loads(data[HEADER_SIZE:end])
            else:
                _check(kind, length)
                self._on_frame(kind, name, data[HEADER_SIZE:end])
            self.data = data[end:]

    def _begin_partial(self, kind: int, name: int, length: int) -> None:
        _check(kind, length)
        count = len(self.data) - HEADER_SIZE
        try:
            body = _allocate(length)
            body[:count] = self.data[HEADER_SIZE:]
        except MemoryError:
            if kind != BLOB:
                raise
            body = None
        self.partial, self.counts, self.data = _Partial(kind, name, length, body), [count], b""

    def _finish_partial(self, kind: int, name: int, length: int, body: bytearray | None) -> None:
        self.counts = [sum(self.counts)]
        if self.counts[0] < length:
            return
        if kind == BATCH and body is not None:
            self.messages += _loads(body)
        else:
            self._on_frame(kind, name, body)
        self.partial = None


def _check(kind: int, length: int) -> None:
    if length > _LIMITS.get(kind, -1):
        raise FrameError(f"no frame has kind {kind:#x} and {length:,} bytes")
