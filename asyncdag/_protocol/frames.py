"""Turning a byte stream into messages. It is made of frames: a kind, a name and a length, and then a body."""

from __future__ import annotations

import marshal
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._codec.payloads import LARGE, MAX_VALUE

BATCH = 0xA1
"""A list of messages."""
ATTACHED = 0xA2
"""One message, and the names of the regions and references that belong to it."""
BLOB = 0xA3
"""The bytes of the named region."""
RESEND = 0xA4
"""The named region could not be mapped, so its bytes are wanted as a blob."""
FORGET = 0xA5
"""The named segment will not be used again on this link."""
HEARTBEAT = 0xA6
FOUND = 0xA7
"""The named region has been found on the receiver's machine."""
UNPUBLISH = 0xA8
"""No more readers will look for the named region."""

_MAX_BATCH = 256 * 1024**2
_MAX_BLOB = MAX_VALUE + 1024**2  # with room for padding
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

header: Callable[[int, int, int], bytes] = _HEADER.pack
"""Takes the kind, the name and the length."""


Body: TypeAlias = bytes | bytearray | None
"""`None` for a blob that there was no memory for."""


class _Partial(NamedTuple):
    kind: int
    name: int
    length: int
    body: bytearray | None


class FrameError(Exception):
    """The bytes are not frames."""


class FrameParser:
    """Its owner adds to `data`, or else writes into `space()` and adds to `counts`, and then calls `parse`.

    If a signal handler raises inside `parse`, nothing is lost, and it can be called again. Python runs handlers only at
    calls and at the ends of loops, and there are none of those among the statements that change the parser.
    """

    def __init__(self, on_frame: Callable[[int, int, Body], None]) -> None:
        """`on_frame` is given the kind, the name and the body of each frame that is not a batch."""
        self.data = b""
        self.partial: _Partial | None = None
        """A frame whose body is being read straight into place."""
        self.counts: list[int] = []
        self.messages: list[tuple[int, Any]] = []
        """The kind and the fields of each."""
        self._on_frame = on_frame

    def space(self) -> memoryview:
        """Return what is missing of the partial frame."""
        assert self.partial is not None
        _, _, length, body = self.partial
        count = sum(self.counts)
        return memoryview(bytearray(min(length - count, LARGE))) if body is None else memoryview(body)[count:]

    def parse(self) -> None:
        """Take what has been received, as far as it makes whole frames."""
        if self.partial is not None:
            self._finish_partial(*self.partial)
        while data := self.data:
            try:
                kind, name, length = _unpack_header(data)
            except struct.error:  # the rest of it is still to come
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
            body = bytearray(length)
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
