"""`holds_a_node`, which looks for a node inside arbitrary objects by following the garbage collector's references."""

from __future__ import annotations

import gc
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from .._wire.values import Symbolic

_CONTAINERS = frozenset([list, tuple, dict, set])
_PROGRAM = (type, ModuleType, CodeType, FrameType, TracebackType)
"""Types that belong to the program, not to its data. The walk does not enter them."""
_MACHINERY = frozenset(
    [
        *("asyncdag", "ray", "asyncio", "_asyncio", "anyio", "uvloop"),
        *("concurrent", "threading", "_thread", "_contextvars", "logging"),
    ]
)
"""Packages whose objects the walk does not enter. They lead to the whole process, and so to other executions' nodes."""


def holds_a_node(level: list[Any]) -> bool:
    """Return whether a node or a placeholder can be reached from these objects.

    The walk is breadth first, so that builtins can process a whole level at once. Numbers, strings and arrays are
    filtered out without running any Python code for each.
    """
    seen: dict[int, object] = {}
    # An object that the collector does not track, such as a tuple of numbers, cannot contain a node.
    while level := list(filter(gc.is_tracked, level)):
        kinds = set(map(type, level))
        ends = set()
        for kind in kinds - _CONTAINERS:
            if issubclass(kind, Symbolic):
                return True
            if _stops_the_walk(kind):
                ends.add(kind)
        if ends == kinds:
            break
        fresh = {id(item): item for item in level if type(item) not in ends and id(item) not in seen}
        seen |= fresh
        if FunctionType in kinds:
            level = [part for item in fresh.values() for part in _referents(item)]
        else:
            level = gc.get_referents(*fresh.values())
    return False


def _referents(item: object) -> list[object]:
    if type(item) is FunctionType:  # Leave out its globals, which lead to the whole program.
        return [item.__closure__, item.__defaults__, item.__kwdefaults__]
    return gc.get_referents(item)


def _stops_the_walk(kind: type) -> bool:
    if issubclass(kind, _PROGRAM):
        return True
    for base in kind.__mro__[:-1]:
        if str(base.__module__).partition(".")[0] in _MACHINERY:
            return not issubclass(kind, BaseException)  # An exception's arguments are data, whoever defines it.
    return False
