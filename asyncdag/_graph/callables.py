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

_DESCRIPTORS = (classmethod, functools.partialmethod, functools.singledispatchmethod)
"""What cannot be called as it stands in a class, but can be on an instance."""


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool) -> inspect.Signature:
    """Return a signature without its annotations, which could name what another process cannot import."""
    parameters = _signature(function, follow_wrapped=follow_wrapped).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def is_method(member: object) -> bool:
    """Return whether this, found in a class's namespace, is a method of its instances. A nested class is none."""
    return isinstance(member, _DESCRIPTORS) or (callable(member) and not isinstance(member, type))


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
    return getattr(layer, "__wrapped__", call if inspect.isfunction(call) else None)
