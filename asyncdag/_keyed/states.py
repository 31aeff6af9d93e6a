"""What a keyed actor's state consists of: which parts of a class it would miss, and whether it may fail to load."""

from __future__ import annotations

import array
import collections
import copyreg
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable
from types import FrameType, MappingProxyType
from typing import Any

from .._errors import Error
from .._store import values
from .._wire.names import has_name
from .._wire.references import belongs_to_a_process

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def _annotations(cls: type) -> dict[str, Any]:
        return get_annotations(cls, format=Format.STRING)
else:
    from inspect import get_annotations as _annotations

_CONTAINERS = (dict, list, set, bytearray, collections.deque, array.array)
_LOAD_HOOKS = (
    *("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__getattr__", "__getattribute__", "__setattr__", "__hash__"),
)
_CHANCE = frozenset(
    [
        *("time", "time_ns", "localtime", "gmtime", "strftime", "ctime", "asctime"),
        *("date.today", "datetime.today", "datetime.now", "datetime.utcnow"),
        *("Random.random", "Random.getrandbits", "urandom"),
    ]
)
"""The qualified names of the builtins behind the standard library's clocks and random numbers."""

_uses_chance: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def check_class(cls: type) -> None:
    """Raise if the methods of a class could change something that looks like state, but would not be stored."""
    for container in _CONTAINERS:
        if issubclass(cls, container):
            raise TypeError(
                f"{cls.__name__} cannot be keyed: it is a {container.__name__}, and only attributes are stored. "
                "Keep the items in an attribute."
            )
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    for name, value in members.items():
        if not (name.isupper() or name.endswith("__")) and _is_mutable(value) and not _is_declared_shared(cls, name):
            raise TypeError(
                f"{cls.__name__} cannot be keyed: its class attribute {name} is a {type(value).__name__}, which all "
                f"the keys would share, and which would not be stored. Set self.{name} in __init__. If it is meant to "
                "be shared, annotate it as a ClassVar, or name it in capitals."
            )


def _is_mutable(value: object) -> bool:
    kind = type(value)
    if callable(value) or hasattr(kind, "__get__") or kind is MappingProxyType or belongs_to_a_process(kind):
        return False
    try:
        hash(value)
    except TypeError:
        return True
    return kind.__hash__ is object.__hash__ and _package_of(kind) not in sys.stdlib_module_names


def _is_declared_shared(cls: type, name: str) -> bool:
    return any(re.search(r"\b(ClassVar|Final)\b", str(_annotations(base).get(name))) for base in cls.__mro__)


def _package_of(definition: object) -> str:
    return str(definition.__module__).partition(".")[0]


def attributes_of(state: object) -> dict[str, object] | None:
    """Return a state's attributes and slots, or `None` unless it has a form that `object.__getstate__` gives."""
    halves = state if type(state) is tuple and len(state) == 2 and state[1] is not None else (state,)
    if not all(half is None or isinstance(half, dict) for half in halves):
        return None
    return {name: value for half in halves if isinstance(half, dict) for name, value in half.items()}


def stored_form(value: object, owner: object) -> bytes | None:
    """Return the stored form of a part of a state, or `None` if it has none."""
    try:
        return values.dump(value, "", owner)
    except Error:
        return None


def may_not_load(definition: Any) -> bool:
    """Return whether a pickle that names this class or function may run a user's code as it loads."""
    if (package := _package_of(definition)) == "numpy" or package in sys.stdlib_module_names:
        return False
    if not isinstance(definition, type) or definition in copyreg.dispatch_table:
        return True
    return any(getattr(definition, hook, None) not in (None, getattr(object, hook, None)) for hook in _LOAD_HOOKS)


def script_names() -> frozenset[str]:
    """Return the names in `__main__`. A host that is starting has only those that its class has brought from a
    script."""
    return frozenset(dir(sys.modules["__main__"]))


def check_script_names(definitions: Iterable[Any], known: Collection[str], what: str, cls: type) -> None:
    """Raise if a state names a part of a script that only a call has brought, and that a new host would lack."""
    for definition in definitions:
        name = definition.__qualname__.partition(".")[0]
        if definition.__module__ == "__main__" and name not in known and not has_name(definition):
            raise Error(
                f"{what} cannot be stored: it holds the script's {name}, which a new host would lack, as the code of "
                f"{cls.__name__} does not name it. Move {name} to a module, or give {cls.__name__} a line such as "
                f"`uses = ({name},)`."
            )


def uses_chance(cls: type, make: Callable[[], object]) -> bool:
    """Return whether making an object of a class reads a clock or a random number. Each class is watched once.

    Two runs of `__init__` may agree on `date.today()` or `random.choice("AB")`, so comparing them is not enough.
    """
    if (known := _uses_chance.get(cls)) is not None or sys.getprofile() is not None:
        return bool(known)
    found = False

    def watch(frame: FrameType, event: str, builtin: Any) -> None:
        nonlocal found
        if event == "c_call" and builtin.__qualname__ in _CHANCE:
            # Every log record reads the clock, perhaps in a factory or a handler from another package.
            found |= all(caller.f_globals.get("__name__") != "logging" for caller, _ in traceback.walk_stack(frame))

    sys.setprofile(watch)
    try:
        make()
    finally:
        sys.setprofile(None)
    _uses_chance[cls] = found
    return found
