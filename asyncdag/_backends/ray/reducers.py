"""Reducers for objects that a by-value class or function may hold, and that cloudpickle cannot pickle.

The module also defines `UnsendableClass`, the error for a class that cannot be sent by value at all.
"""

from __future__ import annotations

import functools
import pickle
import sys
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from typing import Any

TypeAliasType: Any = getattr(typing, "TypeAliasType", None)
"""The class of the objects that a `type` statement creates. It is `None` before Python 3.12."""


_C_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class UnsendableClass(pickle.PickleError):
    """A class cannot be sent: the receiver cannot import it, and it cannot be pickled by value either."""


def unsendable_class(name: str, reason: str) -> UnsendableClass:
    return UnsendableClass(
        f"The class {name} is not in a module that actors can import, and it cannot be sent by value ({reason}). "
        "Move it to a module, such as a file beside the script, and import it from there."
    )


def check_metaclass(cls: type) -> None:
    """Raise `UnsendableClass` if a class's metaclass keeps state in C fields, which pickling would lose.

    A `msgspec.Struct`, for example, would arrive with no fields.
    """
    for metaclass in type.mro(type(cls)):
        is_compiled = metaclass.__basicsize__ > type.__basicsize__
        if is_compiled and any(type(member) in _C_FIELDS for member in vars(metaclass).values()):
            raise unsendable_class(
                cls.__qualname__, f"its metaclass, {metaclass.__name__}, keeps state that does not pickle"
            )


def reduce_cached_function(function: Any) -> object:
    """Reduce an `lru_cache` wrapper by value. The receiver's copy starts with an empty cache."""
    state = {name: value for name, value in vars(function).items() if name not in ("cache_parameters", "__annotate__")}
    return _cached_function, (function.__wrapped__, function.cache_parameters()), state


def _cached_function(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def can_evaluate(value: object, *attributes: str) -> bool:
    """Return whether these lazy attributes of a type parameter or a type alias can be read without a `NameError`.

    They are evaluated at first use, and may refer to names that are imported only under `TYPE_CHECKING`.
    """
    try:
        for attribute in attributes:
            getattr(value, attribute, None)
    except NameError:
        return False
    return True


def reduce_alias(alias: Any) -> object:
    """Reduce a `type` alias by value. If its value cannot be evaluated, the copy stands for `Any`."""
    meaning = alias.__value__ if can_evaluate(alias, "__value__") else Any
    return functools.partial(TypeAliasType, type_params=alias.__type_params__), (alias.__name__, meaning)


def _reduce_cached_property(member: functools.cached_property[object]) -> object:
    # Leave out the lock that a `cached_property` holds before Python 3.12.
    return type(member), (member.func,), {"attrname": member.attrname}


def _reduce_partial_method(member: functools.partialmethod[object]) -> object:
    return type(member), (member.func,), vars(member)  # From Python 3.14, its `__new__` requires the function.


def _reduce_weak_keys(table: weakref.WeakKeyDictionary[object, object]) -> object:
    return type(table), (), None, None, iter(list(table.items()))  # `singledispatch` uses such a table.


def _reduce_forward_reference(reference: typing.ForwardRef) -> object:
    # From Python 3.14, a `ForwardRef` holds all of its module's globals. Send only its text and its module's name.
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
        """Return a copy of a function, with annotations that cloudpickle can read without a `NameError`.

        Annotations are evaluated lazily, and may refer to names that are imported only under `TYPE_CHECKING`.
        """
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
