"""`ClassWatch`, a fast check of whether a by-value class has changed since it was pickled."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from ..._wire.names import exporter_of
from .importable import importable
from .locations import FUNCTION_FIELDS, Absent, GoesByValue, Location, functions_in, is_frozen, locations_of

_MAX_OBJECTS = 10_000
"""How many mutable objects and containers a watch looks into. Locations beyond that are compared by their pickles."""
_PICKLE_HOOKS = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__")
_NUMBERS = frozenset([bool, int, float])
_contents = attrgetter("cell_contents")


class ClassWatch:
    """A snapshot of the objects that are reachable from a class's locations, which can be compared with the live class.

    The snapshot looks inside tuples, lists, sets, dicts and plain instances, and compares what it finds by identity.
    Any other mutable object is *opaque*, and is compared by the fingerprint of its pickle.

    The check runs each time that the class is sent. So the places to read are stored as flat lists, which `map` can
    traverse without running Python code.
    """

    def __init__(self, cls: type, by_value: GoesByValue, fingerprint: Callable[[object], object]) -> None:
        self._fingerprint = fingerprint
        self._attributes = vars(cls)
        self._names = list(self._attributes)
        self._visited: set[int] = set()
        # Two pairs of parallel lists: a global is `_namespaces[i][_globals[i]]`, and a function's code or defaults are
        # `getattr(_functions[i], _fields[i])`.
        self._namespaces: list[dict[str, object]] = []
        self._globals: list[str] = []
        self._functions: list[object] = []
        self._fields: list[str] = []
        self._cells: list[types.CellType] = []
        self._collections: list[Collection[object]] = [vars(cls).values()]
        self._opaque: list[object] = []
        self._empty_cells: list[Location] = []
        for location in locations_of(cls, by_value):
            self._add(location)
        self._objects, self._sizes = self._read(), [*map(len, self._collections)]
        self._opaque_fingerprint = fingerprint(self._opaque) if self._opaque else None

    def _add(self, location: Location) -> None:
        value = location.read()
        if location.cell is not None and value is Absent:
            self._empty_cells.append(location)
        elif location.cell is not None:
            self._cells.append(location.cell)
        elif type(location.holder) is dict:
            self._namespaces.append(location.holder)
            self._globals.append(location.name)
        elif location.name in FUNCTION_FIELDS and type(location.holder) is types.FunctionType:
            self._functions.append(location.holder)
            self._fields.append(location.name)
            # Watch the function's attributes. Each function has exactly one `__code__` location.
            if location.name == "__code__":
                self._collections.append(vars(location.holder).values())
        if not functions_in(value):
            self._look_into(value)

    def _look_into(self, outermost: object) -> None:
        """Add the mutable containers and opaque objects that are reachable from a location's value to the snapshot."""
        pending: list[Any] = [outermost]
        while pending:
            value = pending.pop()
            kind = type(value)
            if is_frozen(value) or id(value) in self._visited:
                continue
            self._visited.add(id(value))
            if len(self._visited) > _MAX_OBJECTS:
                self._opaque.append(outermost)
                return
            if kind is tuple or kind is frozenset:
                pending += value
            elif kind is list or kind is set:
                self._collections.append(value)
                pending += value
            elif kind is dict:
                self._collections += value, value.values()
                pending += *value, *value.values()
            elif _is_plain_instance(value):
                pending.append(vars(value))
            elif not _is_imported(value):
                self._opaque.append(value)

    def _read(self) -> list[object]:
        """Return the objects that are in the watched places at present, in a fixed order."""
        return [
            *map(dict.get, self._namespaces, self._globals),
            *map(getattr, self._functions, self._fields),
            *map(_contents, self._cells),
            *chain.from_iterable(self._collections),
        ]

    def replaced_numbers(self) -> dict[str, object]:
        """Return the new value of each class attribute in which one number has replaced another, as in a counter."""
        now = self._attributes.copy()
        if list(now) != self._names:
            return {}
        return {
            name: new
            for (name, new), old in zip(now.items(), self._objects[self._first_attribute() :], strict=False)
            if new is not old and type(new) in _NUMBERS and type(old) in _NUMBERS
        }

    def accept(self, name: str, number: object) -> None:
        """Update the snapshot with a class attribute's new number, so that the number does not count as a change."""
        self._objects[self._first_attribute() + self._names.index(name)] = number

    def _first_attribute(self) -> int:
        """Return the index at which the class's attributes start in the list that `_read` returns."""
        return len(self._globals) + len(self._fields) + len(self._cells)

    def is_unchanged(self) -> bool:
        try:
            same = self._sizes == [*map(len, self._collections)] and all(map(is_, self._read(), self._objects))
        except (ValueError, RuntimeError):  # A cell is empty, or another thread is changing a dict.
            return False
        if not same or (self._empty_cells and any(location.content() is not Absent for location in self._empty_cells)):
            return False
        return not self._opaque or self._fingerprint(self._opaque) == self._opaque_fingerprint


def _is_plain_instance(value: object) -> bool:
    """Return whether an object's pickled state is just its `__dict__`."""
    kind = type(value)
    ordinary = all(getattr(kind, hook) is getattr(object, hook) for hook in _PICKLE_HOOKS)
    return ordinary and hasattr(value, "__dict__") and not hasattr(kind, "__slots__")


def _is_imported(value: Any) -> bool:
    """Return whether a value is a module, or a module's builtin or bound method, that a receiver imports for itself."""
    if type(value) is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType):
        return True
    module = value.__name__ if issubclass(type(value), types.ModuleType) else exporter_of(value)
    return module is not None and importable(module)
