"""Compares a repeated call's arguments, or a replayed call's result, with the recorded ones.

Two values are the same if they have the same types and contents throughout. Order counts, except within a set and among
an object's attributes.

Comparing pickles is too strict, because a pickle also reflects the order of a set and which strings are shared. `==`
does not work either: it equates 1 with `True` and 0.0 with -0.0, it fails on arrays and NaNs, and each class can
redefine it. So each value is taken apart as pickle would do it, and the digests of the parts are compared.
"""

from __future__ import annotations

import copyreg
import hashlib
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .._wire import arrays, tensors
from .._wire.names import has_name
from .._wire.payloads import BufferPayload, Payload
from .._wire.values import decode, encode
from .bytecode import facts_of
from .contents import is_array


def same(first: Payload, second: Payload) -> bool:
    """Return whether two payloads encode the same value, or `False` if decoding or comparing them raises."""
    if type(first) is type(second) and type(first) is not float and first == second:
        return True
    digests = _Digests([ref for payload in (first, second) if type(payload) is BufferPayload for ref in payload.refs])
    try:
        return digests.unordered([decode(first)]) == digests.unordered([decode(second)])
    except BaseException:
        return False


class _Digests:
    """Computes structural digests of values. Only digests from the same instance can be compared."""

    def __init__(self, references: Sequence[object]) -> None:
        """`references` are the values that travel beside a pickle, such as `ObjectRef`s. They are compared by `==`."""
        self._reference_types = set(map(type, references)) - {FunctionType}
        self._references: list[object] = []
        self._done: dict[int, tuple[bytes, object]] = {}
        """The finished digests, by the value's id. The value is kept too, so that its id is not reused."""
        self._depths: dict[int, int] = {}
        """By id: the depth of each value that encloses the one being digested."""
        self._cycles = 0
        """How many reference cycles have been met."""

    def of(self, value: Any) -> bytes:
        """Return a value's digest. A reference to an enclosing value is represented by how many levels up that is."""
        if id(value) in self._done:
            return self._done[id(value)][0]
        if id(value) in self._depths:
            self._cycles += 1
            return b"%32d" % (len(self._depths) - self._depths[id(value)])
        self._depths[id(value)] = len(self._depths)
        digest = hashlib.sha256(b"%d:" % id(type(value)) + self._contents(value)).digest()
        del self._depths[id(value)]
        self._done[id(value)] = digest, value
        return digest

    def _all(self, values: Iterable[object]) -> bytes:
        return b"".join(map(self.of, values))

    def unordered(self, values: Iterable[object]) -> bytes:
        """Return a digest of some values that does not depend on their order.

        Within a reference cycle, a digest depends on where the cycle was entered. So if a value leads to a cycle, the
        digests that were cached for its parts are discarded before the next value.
        """
        digests = []
        for value in values:
            known, cycles = len(self._done), self._cycles
            digests.append(self.of(value))
            while cycles != self._cycles and len(self._done) > known:
                self._done.popitem()
        return b"".join(sorted(digests))

    def _contents(self, value: Any) -> bytes:
        kind = type(value)
        if kind is bytes or kind is bytearray:
            return bytes(value)
        if kind is str:
            return bytes(value.encode(errors="surrogatepass"))
        if kind is int:
            return b"%x" % value
        if value is None or kind in (bool, float, complex):
            return repr(value).encode()
        if kind is list or kind is tuple:
            return self._all(value)
        if kind is dict:
            return self._all(value.items())
        if isinstance(value, set | frozenset):
            return self.unordered(value) + self.of(value.__getstate__())
        if isinstance(value, type | ModuleType) or (kind is FunctionType and has_name(value)):
            return b"%d" % id(value)
        if kind in self._reference_types:
            if value not in self._references:
                self._references.append(value)
            return b"%d" % self._references.index(value)
        return self._all(self._parts(value))

    def _parts(self, value: Any) -> Sequence[object]:
        """Take apart a value that is not a builtin atom or container."""
        kind = type(value)
        if kind is FunctionType:
            used = [value.__globals__.get(name) for name in sorted(facts_of(value.__code__).globals)]
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, used
        if kind is CodeType:
            return value.co_qualname, value.co_code, value.co_consts, value.co_names, value.co_varnames
        if is_array(kind):
            # Compare a structured array field by field, as the padding between fields holds arbitrary bytes.
            if value.dtype.names:
                return value.dtype, [value[name] for name in value.dtype.names]
            return value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
        if (reduction := _reduction(value)) is None:
            payload = encode(value, True)
            return (b"".join(payload.chunks), payload.refs) if type(payload) is BufferPayload else (payload,)
        if isinstance(reduction, str):
            return (reduction,)
        make, arguments, state, items, pairs = (*reduction, None, None, None)[:5]
        if type(state) is dict and state.keys() == getattr(value, "__dict__", {}).keys():
            state = sorted(state.items())
        return make, arguments, state, list(items or ()), list(pairs or ())


def _reduction(value: Any) -> Any:
    """Return the `__reduce__` value that pickle would use, or `None` if only the backend's pickler has one."""
    kind = type(value)
    if arrays.is_array(kind):
        return arrays.reduce(bytes, value)
    if tensors.is_tensor(kind) and (reduction := tensors.reduce(bytes, bytes, value)) is not NotImplemented:
        return reduction
    try:
        return copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    except TypeError:
        return None
