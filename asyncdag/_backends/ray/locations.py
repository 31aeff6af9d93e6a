"""Lists the *locations* of a class that is pickled by value: the places that hold the class's state.

A location is an attribute of the class, or something that one of the class's functions uses: a global, a closure
variable, a default, a function attribute or the code itself. If a location holds a function that is also pickled by
value, that function's locations belong to the class too.

`class_watch.py` reads locations to detect a change, and `revisions.py` writes them to apply one.
"""

from __future__ import annotations

import dis
import enum
import functools
import logging
import re
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

from ..._plan.batch_member import BatchMember
from ..._wire.names import CachedFunction
from .origins import ImportOrigin, import_attribute, origin_of, record_origin

Key: TypeAlias = tuple[str, ...]
"""The path from a class to one of its locations. It identifies the location in every process that has the class."""
GoesByValue: TypeAlias = Callable[[types.FunctionType], bool]
"""A predicate that says whether a function is pickled by value."""


class Absent:
    """The content of an empty location, such as a deleted attribute. It is a class so that it pickles by name."""


_GLOBAL, _CELL = "<global>", "<cell> "
FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_WRAPPERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    CachedFunction: ("__wrapped__",),
    BatchMember: ("__wrapped__",),
}
"""For each type that wraps functions, the attributes that hold those functions."""
_FROZEN = frozenset(
    [type(None), bool, int, float, complex, str, bytes, range, types.CodeType, re.Pattern, ImportOrigin]
)
_FROZEN_BASES = (type, enum.Enum, types.MemberDescriptorType, types.GenericAlias, types.UnionType, logging.Logger)
"""Base classes whose instances count as immutable. A logger is among them because it is pickled by name."""


class Location(NamedTuple):
    """One place that holds part of a class's state, with methods to read and write that place."""

    key: Key
    holder: Any
    """The object that has the location: a class, a function, or a dict of globals."""
    name: str
    cell: types.CellType | None = None
    """The cell, if the location is a closure variable of `holder`."""

    def read(self) -> object:
        """Return what is to be sent: an `ImportOrigin` for an imported variable, and otherwise the content."""
        content, variable = self.content(), self._variable()
        origin = None if variable is None or content is Absent else origin_of(*variable, content)
        return content if origin is None else origin

    def _variable(self) -> tuple[dict[str, Any], str] | None:
        """For a global or a closure variable, return the globals of its code, and the variable's name."""
        if self.cell is not None:
            return self.holder.__globals__, self.name.removeprefix(_CELL)
        return (self.holder, self.name) if type(self.holder) is dict else None

    def content(self) -> object:
        """Return the object in the location, or `Absent` if the location is empty."""
        if self.cell is not None:
            try:
                return self.cell.cell_contents
            except ValueError:
                return Absent
        if type(self.holder) is dict:
            return self.holder.get(self.name, Absent)
        if self.name in FUNCTION_FIELDS and type(self.holder) is types.FunctionType:
            return getattr(self.holder, self.name)
        return vars(self.holder).get(self.name, Absent)

    def write(self, value: object) -> None:
        """Store a value that `read` returned in another process.

        For an `ImportOrigin`, import the object and store that. For `Absent`, empty the location.
        """
        origin = value if type(value) is ImportOrigin else None
        if origin is not None:
            value = import_attribute(*origin)
        if variable := self._variable():
            record_origin(*variable, origin)
        if value is Absent:
            self._empty()
        elif self.cell is not None:
            self.cell.cell_contents = value
        elif type(self.holder) is dict:
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)

    def _empty(self) -> None:
        if self.content() is Absent:
            return
        if self.cell is not None:
            del self.cell.cell_contents
        elif type(self.holder) is dict:
            del self.holder[self.name]
        else:
            delattr(self.holder, self.name)


def is_frozen(value: object) -> bool:
    """Return whether a value counts as immutable. A class does, since its own locations track its changes."""
    kind = type(value)
    return kind in _FROZEN or issubclass(kind, _FROZEN_BASES) or kind.__module__ == "typing"


def functions_in(value: object) -> list[types.FunctionType]:
    """Return `[value]` for a function, the wrapped functions for a wrapper such as a property, and otherwise `[]`."""
    if type(value) is types.FunctionType:
        return [value]
    return [function for field in _WRAPPERS.get(type(value), ()) for function in functions_in(getattr(value, field))]


def locations_of(holder: object, by_value: GoesByValue, also: Collection[Key] = ()) -> Iterator[Location]:
    """Yield the locations of `holder`, which is a class or a stand-in object that has a class's attributes.

    Attributes whose keys are in `also` are yielded even if they do not exist, so that additions and deletions can be
    applied. Each location is read after it has been yielded. So if the consumer writes a new function there, the walk
    continues into the new function.
    """
    seen: set[tuple[Key, int]] = set()
    pending: list[tuple[Location, tuple[types.FunctionType, ...]]]
    pending = [(location, ()) for location in _attributes((), holder, also)]
    while pending:
        location, parents = pending.pop()
        if (place := (location.key, id(location.holder))) in seen:
            continue
        seen.add(place)
        yield location
        for position, function in enumerate(functions_in(location.read())):
            if function not in parents and by_value(function):
                inner = _locations_of_function((*location.key, str(position)), function, also)
                pending += [(one, (*parents, function)) for one in inner]


def _attributes(prefix: Key, holder: object, also: Collection[Key]) -> list[Location]:
    names = [name for name, value in vars(holder).copy().items() if not _is_bookkeeping(holder, name, value)]
    names += [key[-1] for key in also if key[:-1] == prefix]
    return [Location((*prefix, name), holder, name) for name in names]


def _is_bookkeeping(holder: object, name: str, value: object) -> bool:
    """Return whether an attribute is maintained by Python or by a library, as `__dataclass_fields__` is."""
    if name in ("_abc_impl", "__annotate__", "__annotate_func__"):
        return True
    if not (name.startswith("_") and name.endswith("_")):
        return False
    return type(holder) is types.FunctionType or not (is_frozen(value) or functions_in(value))


def _locations_of_function(prefix: Key, function: types.FunctionType, also: Collection[Key]) -> list[Location]:
    code, names = function.__code__, function.__globals__
    locations = _attributes(prefix, function, also)
    locations += [Location((*prefix, field), function, field) for field in FUNCTION_FIELDS]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        locations.append(Location((*prefix, "<cell>", name), function, _CELL + name, cell))
    module = str(names.get("__name__"))
    return locations + [Location((_GLOBAL, module, name), names, name) for name in _globals_used_by(code)]


@functools.lru_cache(4096)
def _globals_used_by(code: types.CodeType) -> tuple[str, ...]:
    """Return the names of the globals that `code`, or any code nested in it, reads or writes."""
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _globals_used_by(constant)
    return tuple(dict.fromkeys(names))
