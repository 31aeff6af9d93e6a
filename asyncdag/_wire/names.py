"""Functions for pickling classes and functions by reference, which is to say by module and name."""

from __future__ import annotations

import functools
import importlib
import sys
from types import BuiltinMethodType, MethodType
from typing import Any

CachedFunction = type(functools.cache(abs))
"""The type of an `lru_cache` wrapper. It always pickles by name, even if looking the name up would not find it."""


def has_name(value: Any) -> bool:
    """Return whether looking up the module and qualified name of a class or function finds that very object."""
    found = sys.modules.get(value.__module__)
    path = (getattr(value, "__qualname__", "") or getattr(value, "__name__", "")).split(".")
    if value.__module__ == "__main__":
        # Bypass `getattr`: in a worker, `__main__` has a `__getattr__` for classes that are only passing through.
        found = vars(found).get(path.pop(0))
    for part in path:
        found = getattr(found, part, None)
    return found is value


def exporter_of(value: Any) -> str | None:
    """Return the name of the module that exports a bound method as a function, as `random` does `random.random`."""
    if type(value) is not MethodType and type(value) is not BuiltinMethodType:
        return None
    module = type(value.__self__).__module__
    offered = getattr(sys.modules.get(module), "__dict__", {}).get(getattr(value, "__name__", None))
    return module if offered is value and module != "builtins" else None


def find(module: str, name: str) -> Any:
    """Look up a class or a function. Unlike pickle, skip the import system if the module is already imported."""
    try:
        return getattr(sys.modules[module], name)
    except (KeyError, AttributeError):  # It is not imported, or another thread is still importing it.
        return getattr(importlib.import_module(module), name)
