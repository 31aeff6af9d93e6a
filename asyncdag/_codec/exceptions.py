"""Pickling exceptions without calling their `__init__`, whose parameters need not match their `args`."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Mapping
from typing import Any

_HEAP_TYPE = 1 << 9


def _builtin_base(cls: Any) -> Any:
    while cls.__flags__ & _HEAP_TYPE:
        cls = cls.__base__
    return cls


def reduce(error: BaseException) -> object:
    cls = type(error)
    base = _builtin_base(cls)
    custom = cls.__reduce__ is not base.__reduce__ or isinstance(cls.__reduce_ex__, types.FunctionType)
    if custom or cls is base or base.__module__ != "builtins":
        return NotImplemented
    _, args, *rest = base.__reduce__(error)
    if isinstance(error, BaseExceptionGroup):
        args = error.message, list(error.exceptions)
    state = {**(rest[0] if rest else {}), "args": error.args}
    if isinstance(slots := object.__getstate__(error), tuple):
        state.update(slots[1])
    return _create, (cls, args), state, None, None, set_attributes


def _create(cls: type, args: tuple[Any, ...]) -> Any:
    base = _builtin_base(cls)
    error = base.__new__(cls, *args)
    with contextlib.suppress(TypeError):  # the subclass never called it with these, either
        base.__init__(error, *args)
    return error


def set_attributes(error: BaseException, state: Mapping[str, object]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)  # a frozen dataclass refuses setattr
