"""The forms that an encoded value takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

LARGE = 64 * 1024
MAX_VALUE = 8 * 1024**3

Buffer: TypeAlias = bytes | bytearray | memoryview


class BufferPayload:
    """A value that is large, or that holds references which only the backend can carry.

    It is a pickle in chunks (or the type and shape of a bare array), with its out-of-band buffers and its references.
    Fresh from `encode`, the buffers are still the value's own memory: send or `own` it before anything else can run.
    """

    source: object = None
    """The result that it is from, if that has to outlive the copy of its buffers."""
    sends_left = 0
    """Or else, how many sends it is for. The last one may pass its memory on."""
    sharing: object = None
    """If its readers do not write: what its sends, and those of the result's other such payloads, have in common."""
    keys: Sequence[Hashable] = ()
    """By which `sharing` knows each of its buffers, and last its pickle."""

    def __init__(self, chunks: Sequence[Buffer], buffers: Sequence[Buffer], refs: Sequence[object]) -> None:
        self.chunks = chunks
        self.buffers = buffers
        self.refs = refs

    @property
    def size(self) -> int:
        size = 0
        for piece in (*self.chunks, *self.buffers):
            size += len(piece)
        return size

    def __reduce__(self) -> tuple[object, ...]:
        return BufferPayload, ([b"".join(self.chunks)], [bytes(buffer) for buffer in self.buffers], self.refs)


class ByReference:
    """A value that reaches a reader on the same loop as itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class Unpicklable(NamedTuple):
    """What is held, by reference, in place of a result that could not be captured."""

    value: object
    why: str


Payload: TypeAlias = bool | int | float | str | bytes | EllipsisType | tuple[bytes] | BufferPayload | ByReference | None
"""A small immutable value is its own payload, and another small value is a tuple of one pickle."""


SIZED = frozenset([tuple, str, bytes, BufferPayload])
"""The types of the payloads that have a size."""


def own(payload: Payload) -> Payload:
    """Return a payload that shares no writable memory with this one."""
    if type(payload) is not BufferPayload:
        return payload
    copy = BufferPayload([b"".join(payload.chunks)], [bytearray(buffer) for buffer in payload.buffers], payload.refs)
    copy.sharing, copy.keys = payload.sharing, payload.keys
    return copy


def own_all(payloads: Sequence[Payload]) -> list[Payload]:
    """Return `own` of each, making one copy of a payload that is there several times."""
    if BufferPayload not in map(type, payloads):
        return list(payloads)
    copies = {key: own(payload) for key, payload in {id(payload): payload for payload in payloads}.items()}
    return [copies[id(payload)] for payload in payloads]


def size_of(payload: Payload) -> int:
    """Return about how many bytes a payload takes."""
    if type(payload) is tuple:
        return len(payload[0])
    if type(payload) is BufferPayload:
        return payload.size
    return len(payload) if type(payload) is str or type(payload) is bytes else 0
