"""Ray's cloudpickle, with references carried apart and with each by-value class pickled only once."""

from __future__ import annotations

import contextlib
import pickle
import secrets
import sys
import threading
import types
import weakref
from typing import Any, TypeVar

import ray
import ray.cloudpickle
from ray.actor import ActorHandle
from ray.dag import DAGNode

from ..._codec.exceptions import set_attributes
from ..._codec.names import CachedFunction, has_name
from ..._codec.payloads import Payload
from ..._codec.values import ValuePickler, capture, decode, restore
from ..._parts import ProcessPart, parts
from . import definitions, private
from .importing import importable


class _Classes(ProcessPart):
    """What this process knows of the classes and functions that it has sent or received."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.definitions: weakref.WeakKeyDictionary[type, tuple[str, Payload]] = weakref.WeakKeyDictionary()
        self.by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self.complete: weakref.WeakSet[type] = weakref.WeakSet()
        self.any_only_here = False


def _is_only_here(module: object) -> bool:
    """Return whether workers lack a module that cloudpickle takes them to have.

    Telling cloudpickle so, by `register_pickle_by_value`, would change the user's own Ray calls too.
    """
    if not isinstance(module, str) or module == "__main__" or module not in sys.modules or importable(module):
        return False
    parts[_Classes].any_only_here = True
    return True


class Encoded:
    """Turns into the value that its payload holds when Ray unpickles it."""

    def __init__(self, payload: Payload) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (self._payload,)


class Stored:
    """Turns into the value whose payload is in Ray's object store, when it is unpickled. That blocks."""

    def __init__(self, ref: ray.ObjectRef) -> None:
        self._ref = ref

    def __reduce__(self) -> tuple[object, ...]:
        return _fetch, (self._ref,)


def _fetch(ref: ray.ObjectRef) -> Any:
    return restore(ref.future().result())


def for_plain_actor(argument: object) -> object:
    """Return what to give Ray, which would send by name even what is from a module that workers lack."""
    if parts[_Classes].any_only_here and type(argument) is not ray.ObjectRef:
        return Encoded(capture(argument))
    return argument


def encode_in_place(error: Exception) -> None:
    """Have Ray pickle this one exception as we do. Its own way calls `__init__` with the `args`, which may not fit."""
    with contextlib.suppress(Exception):
        reduction = Encoded(capture(error)).__reduce__()
        set_attributes(error, {"__reduce_ex__": lambda protocol: reduction})


class _Definer(ValuePickler, ray.cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles in full every class that cannot be imported."""

    # Cloudpickle's table is a `ChainMap`, in which each miss runs Python. Pickle looks in `copyreg`'s by itself.
    dispatch_table = pickle.Pickler.dispatch_table
    registered = ray.cloudpickle.Pickler.dispatch_table.maps[0]
    importable = staticmethod(importable)

    def __init__(self) -> None:
        super().__init__()
        self.scratch = self.globals_ref

    def reduce_other(self, value: Any) -> object:
        kind = type(value)
        if kind is ray.ObjectRef or kind is ActorHandle:
            return self.carry(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if (reduce := definitions.REDUCERS.get(kind)) is not None:
            return reduce(value)
        if kind is CachedFunction and not (importable(value.__module__) and has_name(value)):
            return definitions.reduce_cached_function(value)
        if kind is types.ModuleType and _is_only_here(value.__name__):
            return private.module_by_value(value)
        if kind is TypeVar and not definitions.can_evaluate(value, "__bound__", "__constraints__", "__default__"):
            return TypeVar, (value.__name__,)
        if kind is definitions.Alias and not (importable(value.__module__) and has_name(value)):
            return definitions.reduce_alias(value)
        if kind is TypeVar and _is_only_here(value.__module__):
            return private.type_variable_by_value(value)
        if issubclass(kind, DAGNode):
            return self.leave_gap(value, "a node of a Ray DAG")
        return NotImplemented

    def _reduce_definition(self, value: Any) -> object:
        only_here = _is_only_here(value.__module__)
        if type(value) is types.FunctionType and (only_here or not private.goes_by_name(value)):
            return private.function_by_value(self, definitions.with_readable_annotations(value))
        reduction: Any = (
            private.class_by_value(value) if only_here else ray.cloudpickle.Pickler.reducer_override(self, value)
        )
        if private.is_class_reduction(reduction):
            parts[_Classes].complete.add(value)
            return self._reduce_class(value, (*reduction[:-1], _fill_once))
        return reduction

    def _reduce_class(self, cls: type, reduction: tuple[object, ...]) -> object:
        return reduction


class Pickler(_Definer):
    def _reduce_definition(self, value: Any) -> object:
        if isinstance(value, type) and (definition := parts[_Classes].definitions.get(value)):
            return _define, definition
        return super()._reduce_definition(value)

    def _reduce_class(self, cls: type, reduction: tuple[object, ...]) -> object:
        token, payload = secrets.token_hex(8), _Definer().encode(cls, True)
        parts[_Classes].by_token[token] = cls
        # An actor's class takes the globals that it uses as they are at each start. References must not be pinned.
        if not hasattr(cls, "__asyncdag_options__") and not getattr(payload, "refs", None):
            parts[_Classes].definitions[cls] = token, payload
        return _define, (token, payload)


def _define(token: str, payload: Payload) -> type:
    with parts[_Classes].lock:
        cls = parts[_Classes].by_token.get(token)
        if cls is None:
            cls = parts[_Classes].by_token[token] = decode(payload)
        return cls


def _fill_once(cls: type, state: object) -> None:
    # Cloudpickle would overwrite a class that came back with copies of its methods, cut off from their globals.
    if cls not in parts[_Classes].complete:
        parts[_Classes].complete.add(cls)
        private.fill_class(cls, state)
