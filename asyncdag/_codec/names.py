"""What pickle sends by its name."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

CachedFunction = type(functools.cache(abs))
"""What `lru_cache` makes. It asks to go by its name, whether or not that leads to it."""


def has_name(value: Any) -> bool:
    """Return whether a class or a function is what its module and name lead to."""
    found = sys.modules.get(value.__module__)
    for part in (getattr(value, "__qualname__", "") or getattr(value, "__name__", "")).split("."):
        found = getattr(found, part, None)
    return found is value


def find(module: str, name: str) -> Any:
    """Return a class or a function. Unlike pickle, it does not run the import system for a module that is there."""
    try:
        return getattr(sys.modules[module], name)
    except (KeyError, AttributeError):  # another thread may be in the middle of importing it
        return getattr(importlib.import_module(module), name)
