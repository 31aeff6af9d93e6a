"""`encode` and `decode`, which turn users' values into payloads and back, and the pickler behind them.

`encode` takes the cheapest way that works. A small number or string is its own payload, and a large ordinary array
needs no pickle. `PlainWriter` handles small, simple values. Everything else goes to a `ValuePickler`.

Two kinds of object are left out of a pickle. A *reference*, such as Ray's `ObjectRef`, is carried beside the pickle by
the backend. A placeholder inside an argument of `.bind` leaves a *gap*, which `decode_with_gaps` fills once the
placeholder's value exists.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import BuiltinFunctionType, BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar, cast

from .._parts import parts
from . import arrays, exceptions, tensors, variables
from .names import CachedFunction, exporter_of, find, has_name
from .payloads import LARGE, MAX_VALUE, Buffer, BufferPayload, ByReference, Payload, own
from .plain_reader import PlainReader
from .plain_writer import PlainWriter

_ATOMS = frozenset([type(None), bool, float])
_WRAPPED = frozenset([tuple, BufferPayload, ByReference])
_PICKLE_START = pickle.PROTO[0]
_SMALL_INT = 1 << 1024

_NOT_ORDINARY = (ModuleType, CachedFunction)
"""Types for which the way of pickling depends on the instance. The same is true of some classes in `typing`."""

_KNOWN: list[Any] = [find, arrays.make_array]
"""The functions that every pickle assumes to be in its memo already.

Pickling a function by name would cost more than all the rest of a small value.
"""
_PRELUDE = pickle.PROTO + b"\5" + (pickle.NEXT_BUFFER + pickle.MEMOIZE) * len(_KNOWN)
"""The opcodes before each pickle, which load `_KNOWN` into the unpickler's memo.

The functions are passed as the first out-of-band buffers, which works because an unpickler accepts any object as a
buffer.
"""
_RUNS_CODE, _MARKED = 1, 2
"""A value's traits, as bit flags: unpickling it may run user code, and it contains a `Marked` object."""
_PRELUDES = [_PRELUDE + pickle.BININT1 + bytes([traits]) + pickle.POP for traits in range(4)]
"""A prelude for each combination of traits. The traits are a byte that can be read without unpickling."""
_TRAITS_AT = len(_PRELUDE) + 1
_seeded = pickle.Pickler(io.BytesIO())
_seeded.memo = {id(known): (index, known) for index, known in enumerate(_KNOWN)}
_MEMO = _seeded.memo  # Assigning this to a pickler's memo is one `memcpy`, unlike assigning a dict.
_dump = pickle.Pickler.dump
_read = PlainReader(_PRELUDES[0], _KNOWN, functools.partial(pickle.loads, buffers=_KNOWN)).read

_refs: ContextVar[Sequence[object]] = ContextVar("asyncdag.refs")
"""The references of the payload that is being decoded."""
_fillings: ContextVar[Sequence[object]] = ContextVar("asyncdag.fillings")
"""The values for the gaps of the payload that is being decoded."""


class Symbolic:
    """Base class of objects that stand for a value which does not exist yet. `encode` leaves a gap, or refuses them."""

    __slots__ = ()

    _as_a_value = "a placeholder"


class Marked:
    """Base class of objects whose presence in a value `is_marked` can detect from the payload, without decoding it."""

    __slots__ = ()


class SymbolicValue(Exception):
    """`encode` met a placeholder in a value that may not have gaps."""


class _Chunks:
    """A file object that keeps each write as a chunk. Pickle writes a large `bytes` directly, so it is not copied."""

    def __init__(self) -> None:
        self.chunks: list[Buffer | pickle.PickleBuffer] = []
        self.write = self.chunks.append


class ValuePickler(pickle.Pickler):
    """A reusable pickler that produces payloads. Builtin values are handled entirely by pickle's C code.

    Each backend has a subclass, which deals with the backend's references and with classes that cannot be imported.
    """

    registered: ClassVar[Mapping[type, Callable[[Any], object]]] = {}
    """Custom reducers by type: the backend's own, and those that users have registered with the backend."""

    def __init__(self) -> None:
        self._file = _Chunks()
        self._buffers: list[Buffer] = []
        self._refs: list[object] = []
        self._in_band = False
        self._traits = 0
        self._gaps: list[object] | None = None
        self._stands_for: Buffer | None = None
        """The memory for which `_stand_in` has just returned a dummy buffer."""
        self._copied = 0
        """How many bytes of small tensors have been copied into the current pickle."""
        self._slab: tuple[bytearray, tuple[object]] | None = None
        """The buffer that collects the bytes of further small tensors, and the object that stands for it in the pickle.
        """
        self._array_reducers: dict[type, Callable[[Any], object]] = {}
        self._names: dict[int, tuple[str, str]] = {}
        """The module and name of each class and function that has been pickled by name, keyed by its `id`."""
        self._ordinary: set[type] = set()
        """The importable classes whose instances pickle can handle without help."""
        self._inert: set[type] = set()
        """The ordinary classes whose instances are unpickled without running any of the class's code."""
        self.scratch: dict[Any, Any] = {}
        """Storage for a subclass, which is cleared after each value."""
        self.plain = PlainWriter(_PRELUDES[0], self._inert, self._names, self.registered, arrays.letter_of)
        super().__init__(self._file, protocol=5, buffer_callback=self._take_buffer)
        self.memo = _MEMO

    def encode(self, value: object, in_band: bool, gaps: list[object] | None = None) -> Payload:
        self._in_band, self._gaps, self._traits, self._copied = in_band, gaps, 0, 0
        _dump(self, value)
        self.memo, self._gaps, self._slab = _MEMO, None, None  # Resetting the memo releases the value.
        if self.scratch:
            self.scratch.clear()
        chunks = self._file.chunks
        first = chunks[0]
        if len(chunks) == 1 and type(first) is bytes and len(first) < LARGE and not (self._buffers or self._refs):
            del chunks[0]
            return (_PRELUDES[self._traits] + first,)
        flat = [_memory_of(chunk) if isinstance(chunk, pickle.PickleBuffer) else chunk for chunk in chunks]
        payload = BufferPayload([_PRELUDES[self._traits], *flat], self._buffers, self._refs)
        chunks.clear()
        self._buffers, self._refs = [], []
        if payload.size > MAX_VALUE:
            raise ValueError(f"it takes {payload.size:,} bytes, and the limit for one value is 8 GiB")
        return payload

    def reducer_override(self, value: Any) -> Any:
        """Pickle's hook for each object that is not of a simple builtin type. Cached cases come first, for speed."""
        kind = type(value)
        if kind in self._inert and kind not in self.registered:
            return NotImplemented
        if kind in self._array_reducers:
            return self._array_reducers[kind](value)
        if (name := self._names.get(id(value))) and getattr(sys.modules.get(name[0]), name[1], None) is value:
            return find, name
        self._traits |= _RUNS_CODE
        if kind in self._ordinary and kind not in self.registered:
            return NotImplemented
        reduction = self._reduce(kind, value)
        if reduction is not NotImplemented:
            return reduction
        if (kind is MethodType or kind is BuiltinMethodType) and (home := exporter_of(value)) and self.importable(home):
            return find, (home, value.__name__)  # A copy of `random.random` would repeat the sender's numbers.
        if kind in self.registered:
            return self.registered[kind](value)
        self._learn(kind, value)
        return NotImplemented

    def _learn(self, kind: type, value: Any) -> None:
        """Remember that pickle's default handling suited a value, so that the checks can be skipped next time."""
        if issubclass(kind, type | FunctionType | BuiltinFunctionType):
            if kind not in copyreg.dispatch_table and has_name(value):
                self._names[id(value)] = value.__module__, value.__qualname__
        elif not issubclass(kind, _NOT_ORDINARY) and kind.__module__ != "typing" and has_name(kind):
            self._ordinary.add(kind)
            if _is_inert(kind):
                self._inert.add(kind)

    def _reduce(self, kind: type, value: Any) -> object:
        """Reduce the types that need special handling, or return `NotImplemented`."""
        if arrays.is_array(kind):
            self.plain.add_array_type(kind)
            self._array_reducers[kind] = functools.partial(arrays.reduce, self._lend)
        elif tensors.is_tensor(kind):
            self._array_reducers[kind] = functools.partial(tensors.reduce, self._lend, self._copy_small)
        if kind in self._array_reducers:
            return self._array_reducers[kind](value)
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
        """A hook for a backend's subclass: reduce any other value, or return `NotImplemented`."""
        return NotImplemented

    @staticmethod
    def importable(module: str, /) -> bool:
        """Return whether other processes can import the module of this name."""
        return module != "__main__"

    def carry(self, reference: object) -> tuple[Callable[[int], object], tuple[int]]:
        """Return a reduction that leaves a reference out of the pickle, for the backend to carry beside it."""
        self._refs.append(reference)
        return _carried, (len(self._refs) - 1,)

    def leave_gap(self, node: object, what: str) -> tuple[Callable[[int], object], tuple[int]]:
        """Return a reduction that leaves a gap for a node's result. Raise `SymbolicValue` if gaps are not allowed."""
        if self._gaps is None:
            raise SymbolicValue(f"it holds {what}, which only .bind() accepts")
        self._gaps.append(node)
        return _filling, (len(self._gaps) - 1,)

    def _lend(self, memory: memoryview) -> object:
        """Return what to pickle so that the receiver gets a writable copy of this memory."""
        if self._in_band or len(memory) < LARGE:
            return bytearray(memory)
        return self._stand_in(memory)

    def _copy_small(self, memory: Any) -> object:
        """Return what to pickle for a small tensor's bytes.

        The first `LARGE` bytes go into the pickle. Later tensors are appended to the slab, a single out-of-band buffer,
        which saves copying their bytes twice more into newly allocated memory.
        """
        if self._in_band or self._copied < LARGE:
            self._copied += len(memory)
            return bytes(memory)
        if self._slab is None:
            # Wrap the stand-in in a tuple, because pickle memoizes a tuple but not a buffer.
            self._slab = (slab := bytearray()), (self._stand_in(slab),)
        slab, stand_in = self._slab
        start = len(slab)
        slab += memory
        return stand_in, start, len(slab)

    def _stand_in(self, memory: Buffer) -> pickle.PickleBuffer:
        """Return an empty, writable dummy buffer, which must be the next buffer to be pickled.

        `_take_buffer` substitutes `memory` for the dummy. So `memory` travels out of band, and arrives writable even if
        it is read-only here.
        """
        self._stands_for = memory
        return pickle.PickleBuffer(bytearray())

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Pickle's `buffer_callback`. Return `True` to keep the buffer in the pickle, or else send it out of band."""
        memory, self._stands_for = self._stands_for, None
        if memory is None:
            memory = _memory_of(buffer)
            if self._in_band or len(memory) < LARGE:
                return True
        self._buffers.append(memory)
        return False


def _memory_of(buffer: pickle.PickleBuffer) -> memoryview:
    """Return the bytes of a buffer, as a view that is safe for a payload to keep.

    If the buffer wraps a `memoryview`, `raw()` holds an export of that view. Before Python 3.12.7, the garbage
    collector crashes the process when it frees such a pair. A view that is cast from the wrapped one holds no export.
    """
    memory = buffer.raw()
    if not isinstance(wrapped := memory.obj, memoryview):
        return memory
    return wrapped.cast("B") if wrapped.c_contiguous and memory else memoryview(bytearray(memory))


def _is_inert(kind: type) -> bool:
    """Return whether instances of a class are unpickled without running any of the class's code."""
    hooks = ["__new__", "__reduce__", "__reduce_ex__", "__setstate__"]
    if hasattr(kind, "__slots__"):  # Slots are restored with `setattr`, not straight into a dict.
        hooks.append("__setattr__")
    plain = all(getattr(kind, hook, None) is getattr(object, hook, None) for hook in hooks)
    return plain and kind not in copyreg.dispatch_table


def _carried(index: int) -> object:
    return _refs.get()[index]


def _filling(index: int) -> object:
    return _fillings.get()[index]


class Picklers:
    """A session's pool of idle picklers, which are instances of the backend's subclass of `ValuePickler`."""

    def __init__(self, make: Callable[[], ValuePickler]) -> None:
        self.make = make
        self.idle: list[ValuePickler] = []
        self.variable_key = functools.cache(capture)
        """Returns the payload that identifies a context variable in other processes."""


def encode(value: Any, in_band: bool = False, gaps: list[object] | None = None) -> Payload:
    """Return the payload of a value. Large buffers are not copied: see `BufferPayload`.

    With `in_band`, the buffers are copied into the pickle, so the payload can be decoded many times.

    If `gaps` is a list, each placeholder in the value leaves a gap and is appended to the list. Otherwise a placeholder
    raises `SymbolicValue`.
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
    try:
        pickled = pickler.plain.write(value)
        payload = pickler.encode(value, in_band, gaps) if pickled is None else (pickled,)
    except BaseException:
        # The pickler is part of the way through a value, so it is not reused. Reset it to break the reference cycle
        # through its buffer callback.
        pickle.Pickler.__init__(pickler, io.BytesIO())
        raise
    picklers.idle.append(pickler)
    return payload


def decode(payload: Payload) -> Any:
    """Return the value of a payload. The value takes over the payload's buffers, without copying them."""
    if type(payload) not in _WRAPPED:
        return payload
    if type(payload) is tuple:
        return _read(payload[0])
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
    """Return whether a payload's value contains a `Marked` object, without decoding the payload."""
    return bool(_traits(payload) & _MARKED)


def is_inert(payload: Payload) -> bool:
    """Return whether a payload is small, and decoding it runs no user code apart from importing modules."""
    return type(payload) not in _WRAPPED or (type(payload) is tuple and not payload[0][_TRAITS_AT])


def decode_with_gaps(payload: Payload, fillings: Sequence[object]) -> Any:
    """Decode a payload that has gaps, and put `fillings` in the gaps, in order."""
    token = _fillings.set(fillings)
    try:
        return decode(payload)
    finally:
        _fillings.reset(token)


def capture(value: object) -> Payload:
    """Encode a snapshot of a value. The payload is safe to keep, as later changes to the value do not affect it."""
    return own(encode(value))


def restore(payload: Payload) -> Any:
    """Return a new copy of a captured value. The payload stays usable."""
    return decode(own(payload))
