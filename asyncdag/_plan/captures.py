"""`Captures`, which finds the values that a function carries with it, so that a replay can check those too.

`record(lambda: greet(name))` has no arguments, but does different work for each `name`. Only immutable data counts, and
only if it may have come from the run. A client, a cache or a setting of the process may well differ at a replay.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_IMMUTABLE = enum.Enum, uuid.UUID, decimal.Decimal, pathlib.PurePath, datetime.date, datetime.time, datetime.timedelta


class Captures:
    """What the functions of one run carry."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """The variables that the run's `function` shares with the code around it belong to the process."""
        self._outside: dict[int, types.CellType] = {}
        functions: list[object] = [function]
        for each in functions:
            if isinstance(each, functools.partial):
                functions += [each.func, *each.args, *each.keywords.values()]
            elif isinstance(each, types.MethodType):
                functions.append(each.__func__)
            elif isinstance(each, types.FunctionType):
                cells = {id(cell): cell for cell in each.__closure__ or () if id(cell) not in self._outside}
                self._outside |= cells
                functions += _contents(list(cells.values()))

    def of(self, function: object) -> list[object]:
        """Return the immutable data in a closure, a `partial` or a bound method, and in the functions that it holds."""
        found, functions, seen = [], [function], {id(function)}
        for each in functions:
            for value in self._held_by(each):
                if _is_immutable(value):
                    found.append(value)
                elif id(value) not in seen:
                    seen.add(id(value))
                    functions.append(value)
        return found

    def _held_by(self, function: object) -> list[object]:
        if isinstance(function, functools.partial):
            return [function.func, *function.args, *function.keywords.values()]
        if isinstance(function, types.MethodType | types.BuiltinMethodType):
            return [] if function.__self__ is None else [function.__self__]
        if isinstance(function, types.FunctionType) and "<" in function.__qualname__:  # A lambda or a local function.
            cells = [cell for cell in function.__closure__ or () if id(cell) not in self._outside]
            return [*_contents(cells), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return []


def _contents(cells: list[types.CellType]) -> Iterator[object]:
    for cell in cells:
        with contextlib.suppress(ValueError):  # The variable has not been set yet.
            yield cell.cell_contents


def _is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind in _ATOMS or issubclass(kind, _IMMUTABLE):
        return True
    if issubclass(kind, tuple | frozenset):
        return all(map(_is_immutable, value))
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return all(_is_immutable(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return False
