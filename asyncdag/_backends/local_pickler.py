"""`LocalPickler`, with which the local backend copies values as they would be copied to another process."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar

from .._parts import parts
from .._plan.foreign import ForeignGraphs
from .._wire.names import CachedFunction, has_name
from .._wire.values import ValuePickler


class LocalPickler(ValuePickler):
    """The pickler for values that stay within this process.

    Classes, modules and functions without a closure arrive as the very same objects. A function with a closure arrives
    as a new function, which shares the original's code and globals but has copies of the closure variables.
    """

    reference_types: ClassVar[tuple[type, ...]] = ()
    """The backend's references to actors and to results, which are never copied."""

    def reduce_other(self, value: Any) -> object:
        if parts[ForeignGraphs].is_foreign(value):
            return self.leave_gap(value, "a node of a Ray DAG")
        if isinstance(value, (*self.reference_types, _Carried, types.ModuleType)):
            return self.carry(value)
        if not isinstance(value, type | types.FunctionType | CachedFunction) or has_name(value):
            return NotImplemented
        if not isinstance(value, types.FunctionType) or not value.__closure__:
            return self.carry(value)
        contents = {}
        for index, cell in enumerate(value.__closure__):
            with contextlib.suppress(ValueError):  # The variable has not been set yet.
                contents[index] = cell.cell_contents
        # Use one `_BlankCell` for each original cell, so that functions which share a variable still share its copy.
        blanks = tuple(self.scratch.setdefault(id(cell), _BlankCell()) for cell in value.__closure__)
        return _make_function, (_Carried(value), blanks), contents, None, None, _fill_closure


class _BlankCell:
    """Unpickles as a new, empty closure cell."""

    def __reduce__(self) -> tuple[Callable[[], types.CellType], tuple[()]]:
        return _new_cell, ()


def _new_cell() -> types.CellType:
    return types.CellType()


class _Carried:
    """Wraps a function so that it is carried beside the pickle by identity, without its closure being copied again."""

    def __init__(self, value: object) -> None:
        self.value = value


def _make_function(carried: _Carried, cells: tuple[types.CellType, ...]) -> Any:
    """Return a copy of the carried function that has `cells` as its closure.

    The cells are still empty. `_fill_closure` fills them later, because their contents may refer to the function
    itself.
    """
    original: Any = carried.value
    function = types.FunctionType(original.__code__, original.__globals__, None, original.__defaults__, cells)
    for name in ("__kwdefaults__", *functools.WRAPPER_ASSIGNMENTS):
        setattr(function, name, getattr(original, name))
    vars(function).update(vars(original))
    return function


def _fill_closure(function: Any, contents: dict[int, Any]) -> None:
    for index, content in contents.items():
        function.__closure__[index].cell_contents = content
