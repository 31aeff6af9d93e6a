"""Looking into users' callables, through whatever decorates them."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default annotations are evaluated, and they may name what only a type checker imports.
    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool) -> inspect.Signature:
    """Return a signature without its annotations, which could name what another process cannot import."""
    parameters = _signature(function, follow_wrapped=follow_wrapped).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def is_method(member: object) -> bool:
    """Return whether this, found in a class's namespace, is a method of its instances. A nested class is none."""
    if isinstance(member, type | functools.cached_property):
        return False
    return callable(member) or inspect.ismethoddescriptor(member)


def declared(layer: object, name: str, default: object = None) -> Any:
    """Return an attribute that is really there. A `__getattr__` may make one up for every name."""
    return default if inspect.getattr_static(layer, name, None) is None else getattr(layer, name, default)


def layers(member: object) -> list[object]:
    """Return a method and all that it is known to pass its calls on to, outermost first."""
    found: list[object] = []
    while member is not None and not any(member is layer for layer in found):
        found.append(member)
        member = _inner(member)
    return found


def _inner(layer: object) -> object:
    # By type, since a mock with a spec passes for an instance of that.
    kind = type(layer)
    if issubclass(kind, functools.partial | functools.partialmethod | functools.singledispatchmethod):
        return layer.func  # type: ignore[attr-defined]
    if issubclass(kind, types.MethodType | classmethod | staticmethod):
        return layer.__func__  # type: ignore[attr-defined]
    call = inspect.getattr_static(kind, "__call__", None)
    return declared(layer, "__wrapped__", call if inspect.isfunction(call) else None)
