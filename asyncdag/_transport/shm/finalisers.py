"""`may_run_code`, which checks whether dropping a value could run a finaliser.

To pass a result's memory on, the sender drops the result before sending it. A finaliser that ran then could change the
buffers, so a result with a finaliser is copied instead.
"""

from __future__ import annotations

import gc
import weakref
from types import FunctionType, ModuleType
from typing import Any

from .segments import Claim

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_MAX_OBJECTS = 5000


def may_run_code(value: object) -> bool:
    """Return whether any object that is reachable from a value has a `__del__` or a weak reference's callback.

    Also returns `True` if the value has too many objects to search.
    """
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        one = pending.pop()
        kind = type(one)
        if kind in _ATOMS or id(one) in seen or issubclass(kind, type | ModuleType):
            continue
        # The library's own `Claim` has a finaliser, but that one does not touch the data.
        if kind.__name__ == "Exporter" and type(getattr(one, "holder", None)) is Claim:
            continue
        if len(seen) == _MAX_OBJECTS or hasattr(kind, "__del__") or any(map(_has_callback, weakref.getweakrefs(one))):
            return True
        seen[id(one)] = one
        pending += _referents(one)
    return False


def _has_callback(reference: object) -> bool:
    """Return whether a weak reference may have a callback. A weak proxy cannot be asked, so it counts as a yes."""
    return not issubclass(type(reference), weakref.ref) or getattr(reference, "__callback__", None) is not None


def _referents(one: object) -> list[object]:
    """Return the objects that dropping `one` could free."""
    if type(one) is FunctionType:  # Leave out the function's globals, which outlive it.
        return [one.__closure__, one.__defaults__, one.__kwdefaults__]
    found = gc.get_referents(one)
    if hasattr(type(one), "__array_finalize__"):  # NumPy arrays report no referents to the garbage collector.
        array: Any = one
        found += [array.base, *array.flat[:_MAX_OBJECTS]] if array.dtype.hasobject else [array.base]
    return found
