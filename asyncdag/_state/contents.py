"""Finds the types and functions that a value holds, and classifies code for `determinism`.

Code is of three kinds: the user's own, whose bytecode is analysed; a library that is known to be deterministic; and any
other library, about which nothing can be assumed.
"""

from __future__ import annotations

import enum
import gc
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .index import IncrementalIndex

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = frozenset({list, tuple, dict})
ROUTINES = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)

_SIMPLE_DEPTH = 6
_DETERMINISTIC = frozenset(
    """builtins abc array base64 bisect cmath collections copy dataclasses datetime decimal enum fractions functools
    hashlib heapq itertools json logging math numbers numpy operator re reprlib statistics string struct textwrap types
    typing unicodedata zlib zoneinfo""".split()  # noqa: SIM905
)
"""Packages whose results depend only on their arguments, except for the names in `determinism._EXCEPTIONS`."""
_SEALED = frozenset({"Logger", "RootLogger", "UUID", "Pattern", "ZoneInfo"})
"""Classes of the standard library that are treated as opaque: the attributes of their instances are not inspected."""


def package_of(thing: Any) -> str:
    """Return the top-level package of a module, a class or a function. `_heapq` counts as `heapq`.

    `numpy.random`, and anything that names no module, count as `random`, and so are never taken to be deterministic.
    """
    name: object
    if isinstance(thing, ModuleType):
        name = thing.__name__
    elif isinstance(thing, FunctionType):
        # `functools.wraps` overwrites `__module__`, so ask the function's globals.
        name = thing.__globals__.get("__name__")
    else:
        name = getattr(thing, "__module__", None)
    if not isinstance(name, str) or name.startswith("numpy.random"):
        return "random"
    package = "collections" if name.startswith("namedtuple_") else name.partition(".")[0]
    return package[1:] if package[:1] == "_" and package[1:] in _DETERMINISTIC else package


def is_deterministic(thing: object) -> bool:
    return package_of(thing) in _DETERMINISTIC


def is_sealed(kind: type) -> bool:
    return kind.__name__ in _SEALED and package_of(kind) in sys.stdlib_module_names


def is_array(kind: type) -> bool:
    return kind.__name__ == "ndarray" and kind.__module__ == "numpy"


class UserCode:
    """Tells the user's own code from libraries, for one remote object whose class is `cls`."""

    def __init__(self, cls: type) -> None:
        self._packages = set(map(package_of, cls.__mro__))

    def includes(self, thing: object) -> bool:
        """Return whether a module, a class or a function is the user's code.

        The user's code is whatever is not installed in site-packages, plus the packages that define the remote object's
        class and its bases. `IncrementalIndex` is analysed as if it were the user's.
        """
        package = package_of(thing)
        if package in sys.stdlib_module_names or package in _DETERMINISTIC:
            return False
        if package == "asyncdag":
            name = getattr(thing, "__qualname__", "")
            return isinstance(thing, ModuleType) or name.startswith(IncrementalIndex.__name__)
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = "site-packages" in path or "dist-packages" in path
        return package in self._packages or not is_installed

    def knows(self, kind: type) -> bool:
        """Return whether a type can be analysed: it is sealed, or each of its bases is deterministic or the user's."""
        return is_sealed(kind) or all(is_deterministic(base) or self.includes(base) for base in kind.__mro__)


class Contents(NamedTuple):
    """What `contents_of` has found in some values."""

    types: frozenset[type]
    routines: tuple[Any, ...]
    """The classes, functions and modules that are held as values."""
    arrays: tuple[Any, ...]
    sentinels: tuple[object, ...]
    """The instances of `object` itself, which have nothing but their identity."""


def is_simple(values: Iterable[object]) -> bool:
    """Return whether the values are all atoms, or shallow lists, tuples and dicts of atoms.

    This is the fast path: for such values there is no need to call `contents_of`.
    """
    for _ in range(_SIMPLE_DEPTH):
        level = {id(value): value for value in values if type(value) not in ATOMS}.values()
        if not level or not CONTAINERS.issuperset(map(type, level)):
            return not level
        values = gc.get_referents(*level)
    return False


def contents_of(values: Collection[object], user_code: UserCode) -> Contents:
    """Walk breadth first over values and all that they refer to. Objects of unknown types are noted but not entered."""
    types: set[type] = set()
    routines: list[Any] = []
    arrays: list[Any] = []
    sentinels: list[object] = []
    seen: dict[int, object] = {}
    # The last level holds only atoms and is often the largest. This test disposes of it in C.
    while not ATOMS.issuperset(map(type, values)):
        level = {id(value): value for value in values if type(value) not in ATOMS and id(value) not in seen}
        seen.update(level)
        by_type: dict[type, list[Any]] = defaultdict(list)
        for value in level.values():
            by_type[type(value)].append(value)
        values = inner = list[object]()
        for kind, group in by_type.items():
            if issubclass(kind, ROUTINES):
                routines += group
                continue
            types.add(kind)
            if kind in CONTAINERS:
                inner += gc.get_referents(*group)
            elif kind is object:
                sentinels += group
            elif is_array(kind):
                arrays += group
                inner += [item for array in group if array.dtype.hasobject for item in array.ravel().tolist()]
            elif user_code.knows(kind) and not is_sealed(kind) and not issubclass(kind, enum.Enum):
                # Leave out the factory of a `defaultdict(list)`. `list(items)` can reveal the order of a set, but a
                # factory is called with no arguments.
                factory = list if kind is defaultdict else kind
                inner += [item for item in gc.get_referents(*group) if item is not kind and item is not factory]
    return Contents(frozenset(types), tuple(routines), tuple(arrays), tuple(sentinels))


def overlap(arrays: Iterable[Any]) -> bool:
    """Return whether a write to one of the arrays would show in another. Pickling would make them separate copies."""
    by_owner: dict[int, list[Any]] = defaultdict(list)
    for array in arrays:
        by_owner[id(array if array.base is None else array.base)].append(array)
    for views in by_owner.values():
        if len(views) > 1 and any(view.flags.writeable for view in views):
            views.sort(key=lambda view: view.__array_interface__["data"][0])
            if any(itertools.starmap(sys.modules["numpy"].shares_memory, itertools.pairwise(views))):
                return True
    return False
