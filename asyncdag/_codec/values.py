"""Values to payloads and back.

A payload is one of: the value itself, if it is small and immutable; a tuple of one small pickle; a `Parcel`; or,
within one loop, a `Handed`. The first two go into messages as they are.
"""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .._interfaces import Payload, Symbolic, SymbolicValue, current_backend
from . import arrays, exceptions, variables
from .payloads import LARGE, MAX_VALUE, Handed, Parcel, own

_ATOMS = frozenset([type(None), bool, float])
_PICKLE_START = pickle.PROTO[0]
_SMALL_INT = 1 << 1024

_decoding = threading.local()
_idle: list[ValuePickler] = []


class _Chunks:
    """A file that keeps what is written to it. Pickle writes a large `bytes` as it is, so that is not copied."""

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.write = self.chunks.append


class ValuePickler(pickle.Pickler):
    """A pickler that is used again and again. Builtin values never leave its C code.

    Each backend derives its own, to deal with its references and with classes that cannot be imported.
    """

    def __init__(self) -> None:
        self._file = _Chunks()
        self._buffers: list[memoryview] = []
        self._refs: list[Any] = []
        self._in_band = False
        self._stands_for: memoryview | None = None
        super().__init__(self._file, protocol=5, buffer_callback=self._take_buffer)

    def encode(self, value: object, in_band: bool) -> Payload:
        self._in_band = in_band
        self.dump(value)
        self.reset()
        chunks = self._file.chunks
        if len(chunks) == 1 and len(chunks[0]) < LARGE and not self._buffers and not self._refs:
            return (chunks.pop(),)
        flat = [chunk.raw() if type(chunk) is pickle.PickleBuffer else chunk for chunk in chunks]
        parcel = Parcel(flat, self._buffers, self._refs)
        chunks.clear()
        self._buffers, self._refs = [], []
        self.memo = {}  # clearing keeps the table's size, and would stay slow after one big value
        if parcel.size > MAX_VALUE:
            raise ValueError(f"it takes {parcel.size:,} bytes, and the limit for one value is 8 GiB")
        return parcel

    def reset(self) -> None:
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (reduce_array := arrays.reducer_for(kind)) is not None:
            return reduce_array(value, self._lend)
        if kind is ContextVar:
            return variables.reduce(value, self.importable)
        if issubclass(kind, Symbolic):
            raise SymbolicValue("it holds a placeholder, which only .bind() accepts")
        if issubclass(kind, BaseException):
            return exceptions.reduce(value)
        return self.reduce_other(value)

    def reduce_other(self, value: Any) -> Any:
        return NotImplemented

    @staticmethod
    def importable(module: str, /) -> bool:
        """Whether other processes find this module by its name."""
        return module != "__main__"

    def carry(self, reference: object) -> tuple[Callable[[int], Any], tuple[int]]:
        """Leave an object out of the pickle, to be carried beside it."""
        self._refs.append(reference)
        return _carried, (len(self._refs) - 1,)

    def _lend(self, memory: memoryview) -> object:
        """Give what to pickle so that the receiver gets a writable copy of this memory."""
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


def _carried(index: int) -> Any:
    return _decoding.refs[index]


@functools.cache
def variable_key(variable: ContextVar[Any]) -> Payload:
    return capture(variable)


def forget_backend() -> None:
    _idle.clear()
    variable_key.cache_clear()


def encode(value: Any, in_band: bool = False) -> Payload:
    """Encode a value. With `in_band` there are no separate buffers, so the payload can be decoded many times."""
    kind = type(value)
    if kind is int:
        if -_SMALL_INT < value < _SMALL_INT:
            return value
    elif kind in _ATOMS or ((kind is str or kind is bytes) and len(value) < LARGE):
        return value
    elif not in_band and arrays.is_array(kind) and (parcel := arrays.bare_array(value)):
        return parcel
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = current_backend().pickler()
    payload = pickler.encode(value, in_band)
    _idle.append(pickler)  # one that raised is half way through a value, and is not used again
    return payload


def decode(payload: Payload) -> Any:
    """Decode a payload. The value takes over the payload's buffers."""
    kind = type(payload)
    if kind is tuple:
        return pickle.loads(payload[0])
    if kind is Parcel:
        chunks = payload.chunks
        if chunks[0][0] != _PICKLE_START:
            return arrays.unwrap_array(payload)
        outer, _decoding.refs = getattr(_decoding, "refs", None), payload.refs
        try:
            return pickle.loads(chunks[0] if len(chunks) == 1 else b"".join(chunks), buffers=payload.buffers)
        finally:
            _decoding.refs = outer
    return payload.value if kind is Handed else payload


def capture(value: object) -> Payload:
    return own(encode(value))


def restore(payload: Payload) -> Any:
    return decode(own(payload))
