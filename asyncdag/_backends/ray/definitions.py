"""What a function or class that goes by value may hold, and cloudpickle cannot pickle."""

from __future__ import annotations

import functools
import sys
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from typing import Any

Alias: Any = getattr(typing, "TypeAliasType", None)
"""What a `type` statement makes, from Python 3.12."""


def reduce_cached_function(function: Any) -> object:
    """The receiver's cache starts empty."""
    state = {name: value for name, value in vars(function).items() if name not in ("cache_parameters", "__annotate__")}
    return _cached_function, (function.__wrapped__, function.cache_parameters()), state


def _cached_function(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def can_evaluate(value: object, *attributes: str) -> bool:
    """Type parameters and aliases are evaluated at first use, and may name what only a type checker imports."""
    try:
        for attribute in attributes:
            getattr(value, attribute, None)
    except NameError:
        return False
    return True


def reduce_alias(alias: Any) -> object:
    meaning = alias.__value__ if can_evaluate(alias, "__value__") else Any
    return functools.partial(Alias, type_params=alias.__type_params__), (alias.__name__, meaning)


def _reduce_cached_property(member: functools.cached_property[object]) -> object:
    return type(member), (member.func,), {"attrname": member.attrname}  # before Python 3.12 it holds a lock


def _reduce_partial_method(member: functools.partialmethod[object]) -> object:
    return type(member), (member.func,), vars(member)  # from Python 3.14 its `__new__` needs the function


def _reduce_weak_keys(table: weakref.WeakKeyDictionary[object, object]) -> object:
    return type(table), (), None, None, iter(list(table.items()))  # `singledispatch` keeps one


def _reduce_forward_reference(reference: typing.ForwardRef) -> object:
    # From Python 3.14 it holds all of its module's globals.
    return functools.partial(typing.ForwardRef, module=reference.__forward_module__), (reference.__forward_arg__,)


REDUCERS: Mapping[type, Callable[[Any], object]] = {
    functools.cached_property: _reduce_cached_property,
    functools.partialmethod: _reduce_partial_method,
    weakref.WeakKeyDictionary: _reduce_weak_keys,
    typing.ForwardRef: _reduce_forward_reference,
}

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def with_readable_annotations(function: types.FunctionType) -> types.FunctionType:
        """Return a copy whose annotations cloudpickle can read, even if they name what only a type checker imports."""
        copy = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        for name in ("__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
            setattr(copy, name, getattr(function, name))
        copy.__annotations__ = get_annotations(function, format=Format.FORWARDREF)
        return copy

else:

    def with_readable_annotations(function: types.FunctionType) -> types.FunctionType:
        return function
