"""`digest`, a hash of a value that is the same in every process and every release.

A pickle's bytes would not do. They depend on the order of sets, which changes with the process's hash seed, and on
which equal objects happen to be the same object. The encoding here is a part of the stored format.
"""

from __future__ import annotations

import copyreg
import hashlib
import pickle
import struct
import sys
import types
from collections.abc import Iterable
from typing import Any

from .._plan.foreign import is_node
from .._wire import arrays, tensors
from .values import belongs_to_a_process

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_pack_float = struct.Struct(">d").pack


def digest(value: object) -> str:
    """Return 32 hexadecimal digits. This raises what pickling would, for an object that cannot be taken apart."""
    return _hash(_encode(value, {})).hex()


def _hash(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _join(tag: bytes, parts: Iterable[bytes]) -> bytes:
    return b"%b%b." % (tag, b"".join(parts))


def _encode(value: Any, enclosing: dict[int, int]) -> bytes:
    """Return a tag and a value's contents, such that no encoding is the start of another.

    `enclosing` has the depth of each object that the value is inside, by `id`.
    """
    kind = type(value)
    if kind is str:
        data = value.encode(errors="surrogatepass")
        return b"s%d:%b" % (len(data), data)
    if kind is int:
        return b"i%x;" % value
    if kind is float:
        return b"f" + _pack_float(value)
    if value is None or kind is bool:
        return b"n" if value is None else b"T" if value else b"F"
    if kind is bytes or kind is bytearray or kind is pickle.PickleBuffer:
        return b"b" + _hash(pickle.PickleBuffer(value).raw())
    if id(value) in enclosing:
        return b"r%d;" % enclosing[id(value)]
    enclosing[id(value)] = len(enclosing)
    if kind is tuple or kind is list:
        encoded = _join(b"t" if kind is tuple else b"l", [_encode(item, enclosing) for item in value])
    elif kind is dict:
        encoded = _join(b"d", sorted([_encode(key, enclosing) + _encode(value[key], enclosing) for key in value]))
    elif issubclass(kind, set | frozenset):
        encoded = _join(b"e", sorted([_encode(item, enclosing) for item in value]))
    else:
        encoded = _join(b"o", [_encode(part, enclosing) for part in _parts(value)])
    del enclosing[id(value)]
    return encoded


def _parts(value: Any) -> Iterable[object]:
    """Take an object apart. Modules are left out of names, since a script's is `__main__` in one process only."""
    kind = type(value)
    if is_node(value):
        return ["node"]
    if belongs_to_a_process(kind):
        return ["reference"]
    if issubclass(kind, _NAMED):
        return ["name", value.__qualname__]
    if kind is types.ModuleType:
        return ["name", value.__name__]
    if arrays.is_array(kind):
        return ["array", str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if tensors.is_tensor(kind):
        flat = value.detach().cpu().to_dense().resolve_conj().contiguous().reshape(-1)
        data = flat.view(sys.modules["torch"].uint8).numpy().tobytes()
        return ["tensor", str(value.dtype), tuple(value.shape), data]
    reducer = copyreg.dispatch_table.get(kind)
    reduction: Any = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduction, str):
        return ["name", reduction]
    make, args, state, items, pairs = (*reduction, None, None, None)[:5]
    return ["object", make, args, state, items and list(items), pairs and list(pairs)]
