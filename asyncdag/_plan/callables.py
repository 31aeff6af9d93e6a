"""Introspection of users' functions and methods, through their decorators.

A decorated method is a chain of *layers*: the outermost wrapper first, and the function that was written last.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default `signature` evaluates annotations, which may use names that are imported only for type checkers.
    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


class LibraryWrapper:
    """Base class of the wrappers that asyncdag puts around a method. They do not count as the user's decorators."""

    __slots__ = ("__wrapped__",)

    __wrapped__: Any


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool) -> inspect.Signature:
    """Return a signature without annotations, which could refer to something that another process cannot import."""
    parameters = _signature(function, follow_wrapped=follow_wrapped).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def is_method(member: object) -> bool:
    """Return whether an object in a class's namespace is a method. Nested classes and cached properties are not."""
    if isinstance(member, type | functools.cached_property):
        return False
    return callable(member) or inspect.ismethoddescriptor(member)


def static_attribute(layer: object, name: str, default: object = None) -> Any:
    """Return an attribute only if it really exists. A `__getattr__`, such as a mock's, may invent one for any name."""
    return default if inspect.getattr_static(layer, name, None) is None else getattr(layer, name, default)


def layers(member: object) -> list[object]:
    """Return a callable and everything that it is known to wrap, outermost first."""
    found: list[object] = []
    while member is not None and not any(member is layer for layer in found):
        found.append(member)
        member = _inner(member)
    return found


def is_async(member: object) -> bool:
    """Return whether a method is an `async def`, or is known to wrap one."""
    flags = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return any(type(layer) is types.FunctionType and layer.__code__.co_flags & flags for layer in layers(member))


def _inner(layer: object) -> object:
    """Return the callable that a layer wraps, or `None` if none is known."""
    # Test the real type, because `isinstance` takes a mock for an instance of the mock's spec.
    kind = type(layer)
    if issubclass(kind, functools.partial | functools.partialmethod | functools.singledispatchmethod):
        return layer.func  # type: ignore[attr-defined]
    if issubclass(kind, types.MethodType | classmethod | staticmethod):
        return layer.__func__  # type: ignore[attr-defined]
    call = inspect.getattr_static(kind, "__call__", None)
    return static_attribute(layer, "__wrapped__", call if inspect.isfunction(call) else None)
