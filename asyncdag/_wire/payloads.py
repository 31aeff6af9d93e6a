"""Payloads, which are the forms that an encoded value takes, and functions that copy, measure and hash them."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

LARGE = 64 * 1024
"""The size, in bytes, from which a buffer travels outside its pickle."""
MAX_VALUE = 8 * 1024**3
_SIZE_BYTES = 8

Buffer: TypeAlias = bytes | bytearray | memoryview


class BufferPayload:
    """The payload of a value that is large, or that holds references which only the backend can carry.

    `chunks` make up the pickle, or hold the dtype and shape of a bare array. `buffers` are the pickle's out-of-band
    buffers, and `refs` are the references.

    When `encode` returns, the buffers are still views of the value's own memory. So send the payload, or copy it with
    `own`, before any other code can run and change the value.
    """

    source: object = None
    """The result that was encoded, if the result must be kept alive until its buffers have been copied."""
    sends_left = 0
    """How many more times a payload with no `source` will be sent. The last send may hand over the memory uncopied."""
    sharing: object = None
    """If the readers are read-only: the `Sharing` through which the payloads of one result share one copy of its data.
    """
    keys: Sequence[Hashable] = ()
    """The key in `sharing` of each buffer, followed by the key of the pickle."""

    def __init__(self, chunks: Sequence[Buffer], buffers: Sequence[Buffer], refs: Sequence[object]) -> None:
        self.chunks = chunks
        self.buffers = buffers
        self.refs = refs

    @property
    def size(self) -> int:
        size = 0
        for part in (*self.chunks, *self.buffers):
            size += len(part)
        return size

    def __reduce__(self) -> tuple[object, ...]:
        return BufferPayload, ([b"".join(self.chunks)], [bytes(buffer) for buffer in self.buffers], self.refs)


class ByReference:
    """The payload that gives a reader on the same loop the object itself, without a copy."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class Unpicklable(NamedTuple):
    """A held value that could not be pickled, with the reason. It is held in a `ByReference`."""

    value: object
    why: str


Payload: TypeAlias = bool | int | float | str | bytes | EllipsisType | tuple[bytes] | BufferPayload | ByReference | None
"""An encoded value. A small immutable value is its own payload, and any other small value is a tuple of one pickle."""

NO_COPY: Payload = (b"",)
"""Sent in place of the backup copy or the digest of a result that cannot be pickled."""

SIZED = frozenset([tuple, str, bytes, BufferPayload])
"""The types of payload for which `size_of` can be more than 0."""


def own(payload: Payload) -> Payload:
    """Return an equal payload that shares no writable memory with the given one, and so is safe to keep."""
    if type(payload) is not BufferPayload:
        return payload
    copy = BufferPayload([b"".join(payload.chunks)], [bytearray(buffer) for buffer in payload.buffers], payload.refs)
    copy.sharing, copy.keys = payload.sharing, payload.keys
    return copy


def own_all(payloads: Sequence[Payload]) -> list[Payload]:
    """Apply `own` to each payload. A payload that occurs several times is copied only once."""
    if BufferPayload not in map(type, payloads):
        return list(payloads)
    copies = {key: own(payload) for key, payload in {id(payload): payload for payload in payloads}.items()}
    return [copies[id(payload)] for payload in payloads]


def digest_of(payload: Payload) -> bytes:
    """Return a digest that is the same for equal payloads, in any process. It ends with the payload's size."""
    if type(payload) is BufferPayload:
        digest = hashlib.sha256(ascii([[*map(len, payload.buffers)], payload.refs]).encode())
        for part in (*payload.chunks, *payload.buffers):
            digest.update(part)
    else:
        digest = hashlib.sha256(payload[0] if type(payload) is tuple else ascii(payload).encode())
    return digest.digest() + size_of(payload).to_bytes(_SIZE_BYTES)


def size_in(digest: bytes) -> int:
    """Return the size of the payload that `digest_of` made this digest from."""
    return int.from_bytes(digest[-_SIZE_BYTES:])


def size_of(payload: Payload) -> int:
    """Return about how many bytes a payload takes."""
    if type(payload) is tuple:
        return len(payload[0])
    if type(payload) is BufferPayload:
        return payload.size
    return len(payload) if type(payload) is str or type(payload) is bytes else 0
