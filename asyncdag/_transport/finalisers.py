"""Whether dropping a value could run code, which could change its buffers before they are sent."""

from __future__ import annotations

import gc
import weakref
from types import FunctionType, ModuleType
from typing import Any

from .segments import Claim

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_MAX_OBJECTS = 5000


def may_run_code(value: object) -> bool:
    """Return whether anything that a value refers to has a finaliser. One that is too large to search may have."""
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        one = pending.pop()
        kind = type(one)
        if kind in _ATOMS or id(one) in seen or issubclass(kind, type | ModuleType):
            continue
        if kind.__name__ == "Exporter" and type(getattr(one, "holder", None)) is Claim:
            continue
        if len(seen) == _MAX_OBJECTS or hasattr(kind, "__del__") or any(map(_has_callback, weakref.getweakrefs(one))):
            return True
        seen[id(one)] = one
        pending += _referents(one)
    return False


def _has_callback(reference: object) -> bool:
    return not issubclass(type(reference), weakref.ref) or getattr(reference, "__callback__", None) is not None


def _referents(one: object) -> list[object]:
    if type(one) is FunctionType:  # not its globals, which outlast it
        return [one.__closure__, one.__defaults__, one.__kwdefaults__]
    found = gc.get_referents(one)
    if hasattr(type(one), "__array_finalize__"):  # NumPy shows the collector nothing
        array: Any = one
        found += [array.base, *array.flat[:_MAX_OBJECTS]] if array.dtype.hasobject else [array.base]
    return found
