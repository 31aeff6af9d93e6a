"""Copying, reading, comparing and overwriting the data in users' objects, without pickling.

`Graph.map` uses this module to isolate its inputs, and a batch call on `self` uses it to copy its result. Both stay in
one process, so they copy only *data*, such as containers, dataclasses and arrays, and share every other object.
"""

from __future__ import annotations

import array
import copy
import dataclasses
import functools
import inspect
import operator
import sys
from collections import deque
from types import SimpleNamespace
from typing import Any, Literal

from .._plan.node_search import PLAIN

Kind = Literal["tuple", "dict", "list", "set", "record", "bytes", "array", "tensor", "table", "object", "shared"]

_BUILTINS: dict[Kind, tuple[type, ...]] = {
    "dict": (dict,),
    "list": (list, deque),
    "set": (set,),
    "record": (SimpleNamespace,),
    "bytes": (bytearray, array.array, memoryview),
}
_LIBRARIES: dict[tuple[str, str], Kind] = {
    ("numpy", "ndarray"): "array",
    ("torch", "Tensor"): "tensor",
    ("pandas", "NDFrame"): "table",
    ("pydantic", "BaseModel"): "record",
}
_LIVE_PACKAGES = frozenset(["asyncdag", "asyncio", "builtins", "concurrent", "logging", "queue", "threading"])
"""Packages whose objects, such as locks and handles, are "shared", unless their class is one of the kinds of data."""


def kind_of(value: object) -> Kind:
    """Classify a value by how it is copied.

    Two kinds are never copied. An "object" is an instance of an ordinary class, whose attributes can be watched for
    changes. A "shared" value is not watched either: it is a service (callable, or with an `async` method), a constant
    that hashes by value, or a live resource such as a lock or a handle. Every other kind is data.
    """
    cls: type = type(value)
    return _classify(cls)


@functools.lru_cache(1024)
def _classify(cls: type) -> Kind:
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return "tuple"
    for kind, bases in _BUILTINS.items():
        if issubclass(cls, bases):
            return kind
    names = [(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__[:-1]]
    if library := next(filter(_LIBRARIES.__contains__, names), None):
        return _LIBRARIES[library]
    members = {name: member for base in cls.__mro__[-2::-1] for name, member in vars(base).items()}
    is_service = "__call__" in members or any(map(inspect.iscoroutinefunction, members.values()))
    if dataclasses.is_dataclass(cls) and "__eq__" in members:  # Without `__eq__`, a copy would not equal its original.
        return "record"
    is_constant = members.get("__hash__") is not None  # An object that hashes by value, like a path, must not change.
    is_live = not names or any(package in _LIVE_PACKAGES for package, _ in names)
    return "shared" if is_service or is_constant or is_live else "object"


def shallow_copy(value: Any, kind: Kind) -> Any:
    """Return a copy that holds the same child objects, or `value` itself if a copy could not stand in for it."""
    if kind == "tensor":
        return value if value.requires_grad or str(value.layout) != "torch.strided" else value.clone()
    if isinstance(value, memoryview):
        view: Any = memoryview(bytearray(value))
        return view.cast(value.format, value.shape) if value.nbytes else value
    if isinstance(value, dict | list) and type(value).__hash__ is not None:  # A frozen subclass refuses to be filled.
        return value
    return value.copy() if kind == "table" else copy.copy(value)


def copy_data(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Return a deep copy of the data in a value, sharing all other objects. A tensor stays on its device.

    `copies` is the memo, by the id of the original, which preserves aliasing and reference cycles.
    """
    if type(value) in PLAIN or (kind := kind_of(value)) in ("object", "shared"):
        return value
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if kind == "tuple":
        items = [copy_data(item, copies) for item in value]
        return copies.setdefault(id(value), getattr(type(value), "_make", tuple)(items))
    new = copies[id(value)] = shallow_copy(value, kind)
    if new is not value and kind in ("dict", "list", "record"):
        contents = read_contents(value, kind)
        if not PLAIN.issuperset(map(type, children(contents))):
            items = [copy_data(item, copies) for item in children(contents)]
            write_contents(new, kind, items if kind == "list" else dict(zip(contents, items, strict=True)))
    return new


def identity_key(value: Any, kind: Kind) -> object:
    """Return a key that is equal for the same object, and for two views of the same memory with the same layout."""
    if kind == "array":
        return value.__array_interface__["data"], value.shape, value.strides, value.dtype
    if kind == "tensor":
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return id(value)


def read_contents(value: Any, kind: Kind) -> Any:
    """Return a shallow snapshot of a value's contents, for `same_contents` to compare.

    A snapshot that is a dict or a list holds child objects, which may need copying in their turn. Any other snapshot is
    complete in itself.
    """
    if kind == "dict":
        return dict(value.items())
    if kind in ("list", "tuple"):
        return list(value)
    if kind in ("record", "object"):
        state: Any = object.__getstate__(value)
        return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    if kind == "set":
        return frozenset(value)
    if kind == "table":
        return value.copy()
    if kind == "tensor":
        flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
        packed = flat.new_empty(flat.shape, device="cpu").copy_(flat)
        return value.shape, packed.view(sys.modules["torch"].uint8).numpy().tobytes()
    return (value.shape, value.tobytes()) if kind == "array" else bytes(value)


def children(contents: Any) -> Any:
    """Return the child objects in a snapshot. Dict keys and set members are hashable, so they count as constants."""
    return contents.values() if type(contents) is dict else contents if type(contents) is list else ()


def same_contents(one: Any, other: Any) -> bool:
    """Compare two snapshots from `read_contents`, without calling the `__eq__` of any user's object in them."""
    if type(one) not in (dict, list):
        return bool(one.equals(other) if hasattr(one, "equals") else one == other)
    if len(one) != len(other) or (type(one) is dict and list(one) != list(other)):
        return False
    return all(map(operator.is_, children(one), children(other))) or all(map(same_item, children(one), children(other)))


def same_item(one: object, other: object) -> bool:
    """Return whether two children are the same object, or are equal plain values such as numbers or strings."""
    return one is other or (type(one) is type(other) and type(one) in PLAIN and one == other)


def write_contents(target: Any, kind: Kind, contents: Any) -> None:
    """Replace the contents of `target` in place.

    For a dict, a list or a record, `contents` is a snapshot. For the other kinds, it is another value of the same type
    as `target`.
    """
    if kind == "record":
        for name in read_contents(target, kind).keys() - contents.keys():
            object.__delattr__(target, name)
        for name, item in contents.items():
            object.__setattr__(target, name, item)  # The record may be frozen.
    elif kind == "dict":
        target.clear()
        for key, item in contents.items():
            target[key] = item
    elif kind in ("list", "set"):
        target.clear()
        (target.extend if kind == "list" else target.update)(contents)
    elif kind == "table":
        target._update_inplace(contents.copy())  # pandas has no public way to replace columns and index together.
    else:
        target[slice(None) if kind == "bytes" else ...] = contents
