"""Values to payloads and back."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

from .._parts import parts
from . import arrays, exceptions, variables
from .payloads import LARGE, MAX_VALUE, Buffer, BufferPayload, ByReference, Payload, own

_ATOMS = frozenset([type(None), bool, float])
_WRAPPED = frozenset([tuple, BufferPayload, ByReference])
_PICKLE_START = pickle.PROTO[0]
_SMALL_INT = 1 << 1024

_refs: ContextVar[Sequence[object]] = ContextVar("asyncdag.refs")
"""The references of the payload that is being decoded."""


class Symbolic:
    """Stands for a value that does not exist yet, so the codec refuses it."""

    __slots__ = ()


class SymbolicValue(Exception):
    """The codec met a placeholder."""


class _Chunks:
    """A file that keeps what is written to it. Pickle writes a large `bytes` as it is, so that is not copied."""

    def __init__(self) -> None:
        self.chunks: list[Buffer | pickle.PickleBuffer] = []
        self.write = self.chunks.append


class ValuePickler(pickle.Pickler):
    """A pickler that is used again and again. Builtin values never leave its C code.

    Each backend derives its own, to deal with its references and with classes that cannot be imported.
    """

    def __init__(self) -> None:
        self._file = _Chunks()
        self._buffers: list[memoryview] = []
        self._refs: list[object] = []
        self._in_band = False
        self._stands_for: memoryview | None = None
        super().__init__(self._file, protocol=5, buffer_callback=self._take_buffer)

    def encode(self, value: object, in_band: bool) -> Payload:
        self._in_band = in_band
        self.dump(value)
        self.reset()
        chunks = self._file.chunks
        first = chunks[0]
        if len(chunks) == 1 and type(first) is bytes and len(first) < LARGE and not (self._buffers or self._refs):
            chunks.clear()
            return (first,)
        flat = [chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk for chunk in chunks]
        payload = BufferPayload(flat, self._buffers, self._refs)
        chunks.clear()
        self._buffers, self._refs = [], []
        self.memo = {}  # clearing keeps the table's size, and would stay slow after one big value
        if payload.size > MAX_VALUE:
            raise ValueError(f"it takes {payload.size:,} bytes, and the limit for one value is 8 GiB")
        return payload

    def reset(self) -> None:
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (reduce_array := arrays.reducer_for(kind)) is not None:
            return reduce_array(value, self._lend)
        if kind is ContextVar:
            return parts[variables.Variables].reduce(value, self.importable)
        if issubclass(kind, Symbolic):
            raise SymbolicValue("it holds a placeholder, which only .bind() accepts")
        if issubclass(kind, BaseException):
            return exceptions.reduce(value)
        return self.reduce_other(value)

    def reduce_other(self, value: Any) -> object:
        return NotImplemented

    @staticmethod
    def importable(module: str, /) -> bool:
        """Return whether other processes find this module by its name."""
        return module != "__main__"

    def carry(self, reference: object) -> tuple[Callable[[int], object], tuple[int]]:
        """Leave an object out of the pickle, to be carried beside it."""
        self._refs.append(reference)
        return _carried, (len(self._refs) - 1,)

    def _lend(self, memory: memoryview) -> object:
        """Return what to pickle so that the receiver gets a writable copy of this memory."""
        if self._in_band or len(memory) < LARGE:
            return bytearray(memory)
        # Pickle would mark a read-only buffer as such for the receiver, so it sees a writable stand-in.
        self._stands_for = memory
        return pickle.PickleBuffer(bytearray())

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        memory, self._stands_for = self._stands_for or buffer.raw(), None
        if self._in_band or len(memory) < LARGE:
            return True
        self._buffers.append(memory)
        return False


def _carried(index: int) -> object:
    return _refs.get()[index]


class Picklers:
    """A session's idle picklers, of the class that its backend derives."""

    def __init__(self, make: Callable[[], ValuePickler]) -> None:
        self._make = make
        self._idle: list[ValuePickler] = []
        self.variable_key = functools.cache(capture)
        """Returns the payload by which a context variable is known in other processes."""

    def encode(self, value: object, in_band: bool) -> Payload:
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = self._make()
        payload = pickler.encode(value, in_band)
        self._idle.append(pickler)  # one that raised is half way through a value, and is not used again
        return payload


def encode(value: Any, in_band: bool = False) -> Payload:
    """Encode a value. With `in_band` there are no separate buffers, so the payload can be decoded many times."""
    kind = type(value)
    payload: Payload = value
    if kind is int:
        if -_SMALL_INT < value < _SMALL_INT:
            return payload
    elif kind in _ATOMS or ((kind is str or kind is bytes) and len(value) < LARGE):
        return payload
    elif not in_band and arrays.is_array(kind) and (bare := arrays.bare_array(value)):
        return bare
    return parts[Picklers].encode(value, in_band)


def decode(payload: Payload) -> Any:
    """Decode a payload. The value takes over the payload's buffers."""
    if type(payload) not in _WRAPPED:
        return payload
    if type(payload) is tuple:
        return pickle.loads(payload[0])
    if type(payload) is BufferPayload:
        chunks = payload.chunks
        if chunks[0][0] != _PICKLE_START:
            return arrays.unwrap_array(payload)
        token = _refs.set(payload.refs)
        try:
            return pickle.loads(chunks[0] if len(chunks) == 1 else b"".join(chunks), buffers=payload.buffers)
        finally:
            _refs.reset(token)
    return cast(ByReference, payload).value


def capture(value: object) -> Payload:
    """Encode a value, to be kept."""
    return own(encode(value))


def restore(payload: Payload) -> Any:
    """Return a new copy of a kept value."""
    return decode(own(payload))
