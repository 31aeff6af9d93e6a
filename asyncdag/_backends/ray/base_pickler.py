"""`BasePickler`, the base of the Ray backend's picklers, which reduces everything but a by-value class."""

from __future__ import annotations

import copyreg
import importlib
import pickle
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
import ray.cloudpickle
from ray.actor import ActorHandle
from ray.dag import DAGNode

from ..._parts import parts
from ..._wire.names import CachedFunction, has_name
from ..._wire.values import ValuePickler
from . import origins, private, reducers
from .importable import goes_by_value, importable, workers_lack
from .main_module import MainModule, reduce_instance

ARRIVALS: ContextVar[list[Callable[[], None]]] = ContextVar("asyncdag.arrivals")
"""Callbacks that register each class of the definition being decoded. They run once its functions are all complete."""


class BasePickler(ValuePickler, ray.cloudpickle.Pickler):  # type: ignore[misc]
    """Base class of the picklers. Subclasses implement `_reduce_class`, which handles classes that go by value."""

    # Bypass cloudpickle's dispatch table, a `ChainMap` in which every miss runs Python code. Pickle consults
    # `copyreg`'s table by itself, and `ValuePickler` consults `registered`.
    dispatch_table = pickle.Pickler.dispatch_table
    registered = ray.cloudpickle.Pickler.dispatch_table.maps[0]
    importable = staticmethod(importable)

    def __init__(self) -> None:
        super().__init__()
        self.scratch = self.globals_ref
        self.imported: origins.Aliases = {}
        """The objects that the class or function being pickled has imported.

        Any other reference to one of these objects is also sent as an import, so that the receiver gets no second copy.
        """

    def reduce_other(self, value: Any) -> object:
        kind = type(value)
        if kind is ray.ObjectRef or kind is ActorHandle:
            return self.carry(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if self.imported and id(value) in self.imported:
            return self.imported[id(value)].__reduce__()
        if (reduce := reducers.REDUCERS.get(kind)) is not None:
            return reduce(value)
        if kind is CachedFunction and not (importable(value.__module__) and has_name(value)):
            return reducers.reduce_cached_function(value)
        if kind is types.ModuleType and workers_lack(value.__name__):
            return private.module_by_value(value)
        if kind is not types.ModuleType and issubclass(kind, types.ModuleType) and _is_imported_module(value):
            return importlib.import_module, (value.__name__,)
        if kind is TypeVar and not reducers.can_evaluate(value, "__bound__", "__constraints__", "__default__"):
            return TypeVar, (value.__name__,)
        if kind is reducers.TypeAliasType and not (importable(value.__module__) and has_name(value)):
            return reducers.reduce_alias(value)
        if kind is TypeVar and workers_lack(value.__module__):
            return private.type_variable_by_value(value)
        if issubclass(kind, DAGNode):
            return self.leave_gap(value, "a node of a Ray DAG")
        if copyreg.dispatch_table.get(kind) is reduce_instance and kind not in self.registered:
            # Bypass `reduce_instance`, which is meant for picklers that send a script's class by name.
            return value.__reduce_ex__(5)
        return NotImplemented

    def _reduce_definition(self, value: Any) -> object:
        """Reduce a function or a class: by name or as an import if workers can import it, and otherwise by value."""
        if type(value) is types.FunctionType and goes_by_value(value):
            return self._reduce_function(value)
        reduction = self._reduce_with_cloudpickle(value)
        if not private.is_class_reduction(reduction):
            return reduction
        origin = origins.origin_of_extension(value)
        return origin.__reduce__() if origin else self._reduce_class(value)

    def _reduce_function(self, function: types.FunctionType) -> object:
        """Reduce a function by value, sending each of its imported variables as an `ImportOrigin`."""
        make, arguments, state, *rest = private.function_by_value(self, reducers.with_readable_annotations(function))
        aliases = origins.import_variables(function, private.function_fields(state), self.imported)
        is_named = function.__module__ == "__main__" and parts[MainModule].has(function)
        end = self._begin_aliasing(aliases) if len(aliases) > len(self.imported) else None
        if is_named or end:
            return make, arguments, (state, is_named, end), None, None, _fill_function
        return make, arguments, state, *rest

    def _begin_aliasing(self, aliases: origins.Aliases) -> _RunWhenPickled:
        """Send the objects in `aliases` as imports wherever they occur, until the returned marker is pickled.

        The caller puts the marker at the end of a function's state. So the same object is still copied if it occurs
        elsewhere in the value, for example as an argument.
        """
        before = self.imported, self._inert, self._ordinary
        self.imported, self._inert, self._ordinary = aliases, _AlwaysEmptySet(), _AlwaysEmptySet()

        def end() -> None:
            self.imported, self._inert, self._ordinary = before

        return _RunWhenPickled(end)

    def _reduce_with_cloudpickle(self, value: Any) -> Any:
        """Return cloudpickle's reduction of a class or a function. A class goes by value if workers lack its module."""
        if workers_lack(value.__module__):
            return private.class_by_value(value)
        return ray.cloudpickle.Pickler.reducer_override(self, value)

    def _reduce_class(self, cls: type) -> object:
        """Reduce a class that workers cannot import."""
        raise NotImplementedError


class _AlwaysEmptySet(set[type]):
    """A set that ignores `add`.

    It replaces `ValuePickler`'s caches of ordinary types, whose instances would otherwise bypass `reduce_other`.
    """

    def add(self, kind: type) -> None:
        pass


@dataclass(slots=True)
class _RunWhenPickled:
    """A marker that runs `action` when the pickler reaches it. It unpickles as an empty tuple."""

    action: Callable[[], None]

    def __reduce__(self) -> tuple[object, ...]:
        self.action()
        return tuple, ()


def _is_imported_module(module: types.ModuleType) -> bool:
    """Return whether workers can import a module whose class is a subclass of `ModuleType`.

    `torch.backends.cudnn` is one such module. Cloudpickle recognises only instances of `ModuleType` itself as modules.
    """
    return sys.modules.get(module.__name__) is module and importable(module.__name__)


def _fill_function(function: types.FunctionType, contents: tuple[object, bool, object]) -> None:
    """Set the state of an unpickled function. If the script defines it by name, add it to the worker's `__main__`."""
    state, is_named, _ = contents
    private.fill_function(function, state)
    # Do not prefer a function that arrives within a class's definition. The class is usually here already, and then
    # this copy of the function becomes garbage at once.
    if is_named:
        parts[MainModule].add(function, preferred=ARRIVALS.get(None) is None)
