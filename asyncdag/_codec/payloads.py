"""The form of a value that is large, or holds references which only the backend can carry."""

from __future__ import annotations

from typing import Any

from .._interfaces import Payload

LARGE = 64 * 1024
MAX_VALUE = 8 * 1024**3


class Parcel:
    """A pickle in chunks (or the type and shape of a bare array), with its out-of-band buffers and its references.

    Fresh from `encode`, the buffers are still the value's own memory: send or `own` the parcel before anything else
    can run.
    """

    __slots__ = ("buffers", "chunks", "paid", "refs", "size")

    def __init__(self, chunks: list[Any], buffers: list[Any], refs: list[Any]) -> None:
        self.chunks = chunks
        self.buffers = buffers
        self.refs = refs
        self.paid = False
        self.size = sum(map(len, chunks)) + sum(map(len, buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, ([b"".join(self.chunks)], [bytes(buffer) for buffer in self.buffers], self.refs)


class Handed:
    """A value that reaches its reader as itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def own(payload: Payload) -> Payload:
    """Give a payload that shares no writable memory with this one."""
    if type(payload) is not Parcel:
        return payload
    return Parcel([b"".join(payload.chunks)], [bytearray(buffer) for buffer in payload.buffers], payload.refs)


def size_of(payload: Payload) -> int:
    kind = type(payload)
    if kind is tuple:
        return len(payload[0])
    if kind is bytes or kind is str:
        return len(payload)
    return payload.size if kind is Parcel else 0
