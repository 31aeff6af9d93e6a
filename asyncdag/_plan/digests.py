"""`digest`, a hash of a value that is the same in every process and every release.

A pickle's bytes would not do. They depend on the order of sets, which changes with the process's hash seed, and on
which equal objects happen to be the same object. The encoding here is a part of the stored format.
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import io
import pathlib
import pickle
import struct
import sys
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any, cast

from .._wire import arrays, tensors
from .._wire.references import belongs_to_a_process
from .captures import Captures
from .foreign import is_node

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_LONGEST = 256
"""The encoding of an object that takes more bytes than this is replaced by its hash."""
_pack_float = struct.Struct(">d").pack


def digest(value: object, captured: Callable[[object], list[object]] | None = None) -> str:
    """Return 32 hexadecimal digits. This raises what pickling would, for an object that cannot be taken apart.

    A function is known by its name, and by any values that `captured` gives for it.
    """
    return _hash(_Encoder(captured).encode(value)).hex()


def digest_work(*work: object) -> str:
    """Digest the targets and arguments of a call, with the `identity` of each handle and what each function captures.

    Return an empty string if they cannot be taken apart, since sending them then raises a clearer error.
    """
    try:
        return _hash(_Encoder(Captures(digest_work).of, tells_handles_apart=True).encode(work)).hex()
    except Exception:
        return ""


def digest_work_later(*work: object) -> Callable[[], str]:
    """Return a function that gives what `digest_work` would give now. Until it is called, this costs only a pickle."""
    file = io.BytesIO()
    try:
        _Snapshotter(file).dump(work)
    except Exception:
        return str
    return functools.partial(_digest_snapshot, file.getvalue())


def _digest_snapshot(snapshot: bytes) -> str:
    return digest_work(*pickle.loads(snapshot))


class _TakenApart:
    """Stands in a snapshot for an object of any class but the builtin ones, and has the same encoding."""

    parts: list[object]


class _Snapshotter(pickle.Pickler):
    """Pickles a value such that loading it runs none of the user's code, and it holds no handle or reference."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self._encoder = _Encoder(Captures(digest_work).of, tells_handles_apart=True)

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is _TakenApart else (_TakenApart, (), {"parts": self._encoder.parts_of(value)})


def _hash(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _join(tag: bytes, parts: Iterable[bytes]) -> bytes:
    return b"%b%b." % (tag, b"".join(parts))


class _Encoder:
    """Encodes one value. It takes each object apart only once, however many paths lead to that object."""

    def __init__(self, captured: Callable[[object], list[object]] | None, tells_handles_apart: bool = False) -> None:
        self._tells_handles_apart = tells_handles_apart
        self._captured = captured
        self._enclosing: dict[int, int] = {}
        """By `id`, the depth of each object that is being encoded."""
        self._known: dict[int, tuple[bytes, object]] = {}
        """By `id`, the encodings so far. The objects are kept too, so that their ids are not used again."""
        self._cyclic: dict[int, tuple[bytes, object]] = {}
        """The same for objects that lead into a cycle, whose encodings depend on the path by which they were
        reached."""
        self._cycles = 0

    def encode(self, value: Any) -> bytes:
        """Return a tag and a value's contents, such that no encoding is the start of another."""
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
        if (kind is tuple or kind is list or kind is dict) and not value:
            return b"t." if kind is tuple else b"l." if kind is list else b"d."
        if (address := id(value)) in self._known:
            return self._known[address][0]
        if address in self._enclosing or address in self._cyclic:
            self._cycles += 1
            return b"r%d;" % self._enclosing[address] if address in self._enclosing else self._cyclic[address][0]
        encode, cycles = self.encode, self._cycles
        self._enclosing[address] = len(self._enclosing)
        if kind is tuple or kind is list:
            encoded = _join(b"t" if kind is tuple else b"l", [encode(item) for item in value])
        elif kind is dict:
            encoded = _join(b"d", sorted([encode(key) + encode(value[key]) for key in value]))
        elif kind is set or kind is frozenset:
            encoded = _join(b"e", sorted([self._encode_member(item) for item in value]))
        else:
            encoded = _join(b"o", [encode(part) for part in self.parts_of(value)])
        del self._enclosing[address]
        if len(encoded) > _LONGEST:
            encoded = b"h" + _hash(encoded)
        (self._known if cycles == self._cycles else self._cyclic)[address] = encoded, value
        return encoded

    def parts_of(self, value: Any) -> list[object]:
        """Return the values whose encodings make up that of an object."""
        kind = type(value)
        if kind is _TakenApart:
            return cast(_TakenApart, value).parts
        captured = self._captured(value) if self._captured and issubclass(kind, _NAMED) else ()
        if self._tells_handles_apart and belongs_to_a_process(kind) and not is_node(value):
            captured = [None if (target := getattr(value, "_target", None)) is None else str(target.identity)]
        return [*_parts(value), *captured]

    def _encode_member(self, item: object) -> bytes:
        """Encode an item of a set, such that the order in which the set gives its items does not matter."""
        before = len(self._cyclic)
        encoded = self.encode(item)
        while len(self._cyclic) > before:
            self._cyclic.popitem()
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
    if (contents := _public_contents(value)) is not None:
        return contents
    reducer = copyreg.dispatch_table.get(kind)
    reduction: Any = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduction, str):
        return ["name", reduction]
    make, args, state, items, pairs = (*reduction, None, None, None)[:5]
    return ["object", make, args, state, items and list(items), pairs and list(pairs)]


def _public_contents(value: Any) -> list[object] | None:
    """Take apart the common classes whose pickles differ between releases of Python, or between equal objects."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return ["enum", kind.__qualname__, value.value if isinstance(value, enum.Flag) else value.name]
    if isinstance(value, pathlib.PurePath):
        return ["path", value.as_posix()]
    if kind in (decimal.Decimal, uuid.UUID, datetime.date, datetime.time, datetime.datetime):
        return ["text", kind.__name__, str(value)]
    if isinstance(value, dict):
        items = list(value.items()) if isinstance(value, collections.OrderedDict) else dict(value.items())
        return ["container", kind.__qualname__, items, getattr(value, "__dict__", {})]
    if isinstance(value, set | frozenset):
        return ["container", kind.__qualname__, set(value), getattr(value, "__dict__", {})]
    # A dataclass that chooses how it is pickled may do so to leave a field out.
    if dataclasses.is_dataclass(kind) and not isinstance(value, list | BaseException) and _pickles_plainly(kind):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
        return ["fields", kind.__qualname__, fields]
    return None


def _pickles_plainly(kind: type) -> bool:
    methods = [getattr(kind, name) for name in ("__reduce_ex__", "__reduce__", "__getstate__")]
    return all(getattr(method, "__module__", "dataclasses") == "dataclasses" for method in methods)
