"""Values to payloads and back."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, ClassVar, cast

from .._parts import parts
from . import arrays, exceptions, variables
from .names import CachedFunction, find, has_name
from .payloads import LARGE, MAX_VALUE, Buffer, BufferPayload, ByReference, Payload, own

_ATOMS = frozenset([type(None), bool, float])
_WRAPPED = frozenset([tuple, BufferPayload, ByReference])
_PICKLE_START = pickle.PROTO[0]
_SMALL_INT = 1 << 1024

_NOT_ORDINARY = (ModuleType, CachedFunction)
"""How these are pickled depends on which one it is, as it does for some of the classes of `typing`."""

_KNOWN: list[Any] = [find, arrays.make_array]
"""What every pickle takes to be in its memo already. Naming a function costs more than all the rest of a record."""
_PRELUDE = pickle.PROTO + b"\5" + (pickle.NEXT_BUFFER + pickle.MEMOIZE) * len(_KNOWN)
"""Puts them there. An unpickler takes any object for a buffer."""
_RUNS_CODE, _MARKED = 1, 2
_PRELUDES = [_PRELUDE + pickle.BININT1 + bytes([traits]) + pickle.POP for traits in range(4)]
"""Each also says which of those two traits its value has."""
_TRAITS_AT = len(_PRELUDE) + 1
_seeded = pickle.Pickler(io.BytesIO())
_seeded.memo = {id(known): (index, known) for index, known in enumerate(_KNOWN)}
_MEMO = _seeded.memo  # assigning this is one `memcpy`, unlike assigning a dict
_dump = pickle.Pickler.dump

_refs: ContextVar[Sequence[object]] = ContextVar("asyncdag.refs")
"""The references of the payload that is being decoded."""
_fillings: ContextVar[Sequence[object]] = ContextVar("asyncdag.fillings")
"""What goes in its gaps."""


class Symbolic:
    """Stands for a value that does not exist yet, so the codec refuses it."""

    __slots__ = ()

    _as_a_value = "a placeholder"


class Marked:
    """The payload of a value that holds one of these says so to `is_marked`."""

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

    registered: ClassVar[Mapping[type, Callable[[Any], object]]] = {}
    """The reducers that the backend has, or that users have given it."""

    def __init__(self) -> None:
        self._file = _Chunks()
        self._buffers: list[memoryview] = []
        self._refs: list[object] = []
        self._in_band = False
        self._traits = 0
        self._gaps: list[object] | None = None
        self._stands_for: memoryview | None = None
        self._array_reducers: dict[type, arrays.Reducer] = {}
        self._names: dict[int, tuple[str, str]] = {}
        """The classes and functions that have gone by name, by their ids."""
        self._ordinary: set[type] = set()
        """Those of the classes whose instances pickle needs no help with."""
        self._inert: set[type] = set()
        """Those of these whose instances are unpickled without running any code of theirs."""
        self.scratch: dict[Any, Any] = {}
        """What a derived class remembers only for the length of one value."""
        super().__init__(self._file, protocol=5, buffer_callback=self._take_buffer)
        self.memo = _MEMO

    def encode(self, value: object, in_band: bool, gaps: list[object] | None = None) -> Payload:
        self._in_band, self._gaps, self._traits = in_band, gaps, 0
        _dump(self, value)
        self.memo, self._gaps = _MEMO, None  # which lets go of the value
        if self.scratch:
            self.scratch.clear()
        chunks = self._file.chunks
        first = chunks[0]
        if len(chunks) == 1 and type(first) is bytes and len(first) < LARGE and not (self._buffers or self._refs):
            del chunks[0]
            return (_PRELUDES[self._traits] + first,)
        flat = [chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk for chunk in chunks]
        payload = BufferPayload([_PRELUDES[self._traits], *flat], self._buffers, self._refs)
        chunks.clear()
        self._buffers, self._refs = [], []
        if payload.size > MAX_VALUE:
            raise ValueError(f"it takes {payload.size:,} bytes, and the limit for one value is 8 GiB")
        return payload

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._inert and kind not in self.registered:
            return NotImplemented
        if kind in self._array_reducers:
            return self._array_reducers[kind](value, self._lend)
        if (name := self._names.get(id(value))) and getattr(sys.modules.get(name[0]), name[1], None) is value:
            return find, name
        self._traits |= _RUNS_CODE
        if kind in self._ordinary and kind not in self.registered:
            return NotImplemented
        reduction = self._reduce(kind, value)
        if reduction is not NotImplemented:
            return reduction
        if kind in self.registered:
            return self.registered[kind](value)
        self._learn(kind, value)
        return NotImplemented

    def _learn(self, kind: type, value: Any) -> None:
        """Remember that pickle's own way was right for a value."""
        if issubclass(kind, type | FunctionType):
            if kind not in copyreg.dispatch_table and has_name(value):
                self._names[id(value)] = value.__module__, value.__qualname__
        elif not issubclass(kind, _NOT_ORDINARY) and kind.__module__ != "typing" and has_name(kind):
            self._ordinary.add(kind)
            if _is_inert(kind):
                self._inert.add(kind)

    def _reduce(self, kind: type, value: Any) -> object:
        if (reduce_array := arrays.reducer_for(kind)) is not None:
            self._array_reducers[kind] = reduce_array
            return reduce_array(value, self._lend)
        if kind is ContextVar:
            return parts[variables.Variables].reduce(value, self.importable)
        if issubclass(kind, Symbolic):
            return self.leave_gap(value, value._as_a_value)
        if issubclass(kind, Marked):
            self._traits |= _MARKED
            return value.__reduce__()
        if issubclass(kind, BaseException) and kind not in self.registered:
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

    def leave_gap(self, node: object, what: str) -> tuple[Callable[[int], object], tuple[int]]:
        """Leave a gap for a value that is still to come, if that is allowed."""
        if self._gaps is None:
            raise SymbolicValue(f"it holds {what}, which only .bind() accepts")
        self._gaps.append(node)
        return _filling, (len(self._gaps) - 1,)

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


def _is_inert(kind: type) -> bool:
    hooks = ["__new__", "__reduce__", "__reduce_ex__", "__setstate__"]
    if hasattr(kind, "__slots__"):  # which are not restored straight into a dict
        hooks.append("__setattr__")
    plain = all(getattr(kind, hook, None) is getattr(object, hook, None) for hook in hooks)
    return plain and kind not in copyreg.dispatch_table


def _carried(index: int) -> object:
    return _refs.get()[index]


def _filling(index: int) -> object:
    return _fillings.get()[index]


class Picklers:
    """A session's idle picklers, of the class that its backend derives."""

    def __init__(self, make: Callable[[], ValuePickler]) -> None:
        self.make = make
        self.idle: list[ValuePickler] = []
        self.variable_key = functools.cache(capture)
        """Returns the payload by which a context variable is known in other processes."""


def encode(value: Any, in_band: bool = False, gaps: list[object] | None = None) -> Payload:
    """Encode a value. With `in_band` there are no separate buffers, so the payload can be decoded many times.

    Given a list of `gaps`, it leaves out the nodes that it meets, and adds them to that.
    """
    kind = type(value)
    payload: Payload = value
    if kind is int:
        if -_SMALL_INT < value < _SMALL_INT:
            return payload
    elif kind in _ATOMS or ((kind is str or kind is bytes) and len(value) < LARGE):
        return payload
    elif not in_band and kind.__name__ == "ndarray" and (bare := arrays.bare_array(value)):
        return bare
    picklers = parts[Picklers]
    try:
        pickler = picklers.idle.pop()
    except IndexError:
        pickler = picklers.make()
    payload = pickler.encode(value, in_band, gaps)
    picklers.idle.append(pickler)  # one that raised is half way through a value, and is not used again
    return payload


def decode(payload: Payload) -> Any:
    """Decode a payload. The value takes over the payload's buffers."""
    if type(payload) not in _WRAPPED:
        return payload
    if type(payload) is tuple:
        return pickle.loads(payload[0], buffers=_KNOWN)
    if type(payload) is BufferPayload:
        chunks = payload.chunks
        if chunks[0][0] != _PICKLE_START:
            return arrays.unwrap_array(payload)
        token = _refs.set(payload.refs)
        try:
            pickled = chunks[0] if len(chunks) == 1 else b"".join(chunks)
            return pickle.loads(pickled, buffers=[*_KNOWN, *payload.buffers])
        finally:
            _refs.reset(token)
    return cast(ByReference, payload).value


def _traits(payload: Payload) -> int:
    first = payload.chunks[0] if type(payload) is BufferPayload else payload[0] if type(payload) is tuple else b"\0"
    return first[_TRAITS_AT] if first[0] == _PICKLE_START else 0


def is_marked(payload: Payload) -> bool:
    return bool(_traits(payload) & _MARKED)


def is_inert(payload: Payload) -> bool:
    """Return whether a payload is small, and is decoded without running users' code but for importing it."""
    return type(payload) not in _WRAPPED or (type(payload) is tuple and not payload[0][_TRAITS_AT])


def decode_around(payload: Payload, fillings: Sequence[object]) -> Any:
    """Decode a payload that has gaps, with these values in them."""
    token = _fillings.set(fillings)
    try:
        return decode(payload)
    finally:
        _fillings.reset(token)


def capture(value: object) -> Payload:
    """Encode a value, to be kept."""
    return own(encode(value))


def restore(payload: Payload) -> Any:
    """Return a new copy of a kept value."""
    return decode(own(payload))
