"""Sends a by-value function's imported variables as *origins*, so that the receiver imports them for itself.

A function that is pickled by value takes along the globals and closure variables that it uses. Copying an imported
object would detach it from its module: `random` would repeat the sender's numbers, and a lock would not pickle at all.
So a variable is sent as an `ImportOrigin`, a module and an attribute name, if an import statement bound the variable
and the variable still holds the same object as the module does.
"""

from __future__ import annotations

import contextlib
import enum
import importlib.util
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import ray
from ray.actor import ActorHandle

from ..._wire.names import has_name
from .importable import importable
from .statements import ImportStatements, statements_of

_ORIGIN_KEY = "<import> {}".format
"""Returns the key under which an unpickled function's globals store a variable's origin.

An unpickled function has no import statements to read, so the origin is stored in case the function is sent on.
"""
_CONSTANTS = (types.NoneType, int, float, complex, str, bytes, tuple, frozenset, enum.Enum)
"""Types whose instances are often shared, so that identity does not prove that a value came from an import."""
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)
_C_MEMBERS = (types.MethodDescriptorType, types.WrapperDescriptorType)


class ImportOrigin(NamedTuple):
    """The module and the attribute name from which a variable was imported. It unpickles as that attribute's value."""

    module: str
    name: str

    def holds(self, value: object) -> bool:
        """Return whether the module's attribute is, at present, this very object."""
        with contextlib.suppress(Exception):  # A module's `__getattr__` may raise anything.
            return getattr(sys.modules[self.module], self.name) is value
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return import_attribute, tuple(self)


Aliases: TypeAlias = Mapping[int, ImportOrigin]
"""Maps the `id` of each imported object to its origin, so that other references to it are sent as imports too."""


def import_attribute(module: str, name: str) -> object:
    """Return the object that `from module import name` would bind."""
    try:
        return getattr(__import__(module, fromlist=[name]), name)
    except AttributeError:
        raise ImportError(
            f"The sender ran `from {module} import {name}`, but in this process {module} has no {name!r}. "
            "If the sender made that object after it had imported the module, pass the object as an argument."
        ) from None


def record_origin(namespace: dict[str, Any], name: str, origin: ImportOrigin | None) -> None:
    """Store or clear the origin of an unpickled function's variable, for use when the function is sent on."""
    if origin is None:
        namespace.pop(_ORIGIN_KEY(name), None)
    else:
        namespace[_ORIGIN_KEY(name)] = tuple(origin)


def origin_of(namespace: dict[str, Any], name: str, value: object) -> ImportOrigin | None:
    """Return the origin of a global or a closure variable, or `None` if the variable's value should be pickled.

    `namespace` is the globals of the function that uses the variable.
    """
    if _needs_no_origin(value):
        return None
    if (recorded := namespace.get(_ORIGIN_KEY(name))) is not None:
        return origin if (origin := ImportOrigin(*recorded)).holds(value) else None
    statements = statements_of(namespace)
    if name in statements.assigned and issubclass(type(value), _CONSTANTS):
        return None
    for origin in _candidates(statements, namespace, name):
        if origin.holds(value) and not _is_patched(origin, statements, namespace) and _can_import(origin.module):
            return origin
    return None


def _needs_no_origin(value: Any) -> bool:
    """Return whether pickling a value already gives the receiver the right object, and not a detached copy."""
    kind = type(value)
    if kind is types.ModuleType:
        return sys.modules.get(value.__name__) is value
    if issubclass(kind, _DEFINITIONS):
        return has_name(value)
    # A pickled handle still refers to the same actor, whereas importing the module that created the handle would start
    # another actor.
    return kind is ray.ObjectRef or kind is ActorHandle or str(kind.__module__).startswith("asyncdag.")


def _candidates(statements: ImportStatements, namespace: dict[str, Any], name: str) -> Iterator[ImportOrigin]:
    """Yield each origin from which an import statement may have bound the variable `name`."""
    for module, attribute in statements.sources.get(name, ()):
        yield ImportOrigin(_absolute(module, namespace), attribute)
    for starred in statements.starred:
        module = _absolute(starred, namespace)
        exported = getattr(sys.modules.get(module), "__all__", None)
        if not name.startswith("_") if exported is None else name in exported:
            yield ImportOrigin(module, name)


def _absolute(module: str, namespace: dict[str, Any]) -> str:
    try:
        return importlib.util.resolve_name(module, namespace.get("__package__"))
    except ImportError:  # The import statement itself must have failed too.
        return module


def _is_patched(origin: ImportOrigin, statements: ImportStatements, namespace: dict[str, Any]) -> bool:
    """Return whether the code assigns to the origin's attribute. If so, the receiver's import would lack that value."""
    module, last = sys.modules[origin.module], origin.module.rpartition(".")[2]
    return any(owner == last or namespace.get(owner) is module for owner in statements.patched.get(origin.name, ()))


def _can_import(module: str) -> bool:
    package = sys.modules.get(module.partition(".")[0])
    # A module that was only inserted into `sys.modules` has no spec.
    was_imported = getattr(package, "__spec__", None) is not None
    return was_imported and importable(module)


def aliases_of(value: object, origin: ImportOrigin) -> Aliases:
    """Return the `Aliases` entry for an imported object. A constant gets none, because its identity means nothing."""
    return {} if issubclass(type(value), _CONSTANTS) else {id(value): origin}


def import_variables(function: types.FunctionType, fields: dict[str, Any], known: Aliases) -> Aliases:
    """Replace imported objects with their origins in `fields`, the state with which `function` is about to be pickled.

    A default or another variable that holds one of those objects, or one of the `known` objects, is replaced too, so
    that it is still the same object in the receiver. Return `known` plus the newly found objects, for the pickler to
    replace where they are nested in other values.
    """
    variables, cells = fields["__globals__"], fields["__closure__"]
    if not (variables or cells or known):
        return known
    values = [*variables.items()]
    for name, cell in zip(function.__code__.co_freevars, cells or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append((name, cell.cell_contents))
    origins = {name: origin for name, value in values if (origin := origin_of(function.__globals__, name, value))}
    if not origins and not known:
        return known
    aliases = dict(known)
    for name, value in values:
        if name in origins:
            aliases.update(aliases_of(value, origins[name]))
    replaced = {name: origin for name, value in values if (origin := origins.get(name) or aliases.get(id(value)))}
    variables.update({name: origin for name, origin in replaced.items() if name in variables})
    for name, origin in origins.items():
        record_origin(variables, name, origin)
    if cells:
        named = zip(function.__code__.co_freevars, cells, strict=True)
        fields["__closure__"] = tuple(types.CellType(replaced[n]) if n in replaced else cell for n, cell in named)
    if defaults := fields["__defaults__"]:
        fields["__defaults__"] = tuple(aliases.get(id(value), value) for value in defaults)
    if defaults := fields["__kwdefaults__"]:
        fields["__kwdefaults__"] = {name: aliases.get(id(value), value) for name, value in defaults.items()}
    return aliases


def origin_of_extension(cls: type) -> ImportOrigin | None:
    """Find a module that exports a compiled class whose own `__module__` is wrong, or return `None`.

    For example, a PyO3 class gives `builtins` as its module by default.
    """
    members = vars(cls)
    is_compiled = getattr(members.get("__new__"), "__self__", None) is cls or any(
        type(member) in _C_MEMBERS and member.__objclass__ is cls for member in members.values()
    )
    if is_compiled:
        for name, module in sys.modules.copy().items():
            # Use `object.__getattribute__`, which does not trigger the import of a lazy module.
            held = object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
            if held.get(cls.__name__) is cls and module is not sys.modules["__main__"] and _can_import(name):
                return ImportOrigin(name, cls.__name__)
    return None
