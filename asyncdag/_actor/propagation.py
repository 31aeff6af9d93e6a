"""The context variables that travel with calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from .._codec.payloads import Payload
from .._codec.values import Picklers, restore
from .._parts import ProcessPart, parts

T = TypeVar("T")

Propagated: TypeAlias = tuple[tuple[Payload, Any], ...]
"""Each variable, encoded, with its value."""

_UNSET = object()


class Propagation(ProcessPart):
    def __init__(self) -> None:
        self.variables: list[ContextVar[Any]] = []
        """Those that this process sends."""
        self._decode: Callable[[Payload], ContextVar[Any]] = functools.cache(restore)

    def gather(self, inherited: Propagated) -> Propagated:
        """Read the variables that this process propagates, and those that reached the running call."""
        variables: Iterable[ContextVar[Any]] = self.variables
        if inherited:
            variables = dict.fromkeys([*variables, *[self._decode(key) for key, _ in inherited]])
        if not variables:
            return ()
        key_of = parts[Picklers].variable_key
        return tuple(
            [(key_of(variable), value) for variable in variables if (value := variable.get(_UNSET)) is not _UNSET]
        )

    def apply(self, propagated: Propagated) -> None:
        for key, value in propagated:
            self._decode(key).set(value)

    def names(self, propagated: Propagated) -> str:
        return ", ".join(repr(self._decode(key).name) for key, _ in propagated)


def propagate(variable: ContextVar[T]) -> ContextVar[T]:
    """From now on, send this variable's value along with every call and execution that this process starts."""
    if not isinstance(variable, ContextVar):
        raise TypeError(f"propagate takes a ContextVar, not {type(variable).__name__}.")
    if variable not in (variables := parts[Propagation].variables):
        variables.append(variable)
    return variable
