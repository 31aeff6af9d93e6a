"""The check that a plain `def` does not change a context variable that travels with its nodes.

Such a function runs only once, in `compile`, while its nodes get their variables from each execution's caller. So the
change would silently have no effect.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from types import SimpleNamespace
from typing import Any, TypeAlias

from .._errors import CompileError

Travelling: TypeAlias = Callable[[], Iterable[ContextVar[Any]]]
"""Returns the context variables that travel with a node. Their number may grow while the function is traced."""

_UNSET = object()


class VariableSnapshot:
    """The values of the travelling variables before a function is traced."""

    def __init__(self, travelling: Travelling, before: Context) -> None:
        self._travelling = travelling
        self._before = before
        self._contents = {variable: _contents(before.get(variable)) for variable in travelling()}

    def check(self, name: str, contexts: Iterable[Context]) -> None:
        """Raise if a variable has another value in one of these contexts, or if its value was mutated in place."""
        variables = list(self._travelling())
        for context in contexts:
            for variable in variables:
                if context.get(variable, _UNSET) is not self._before.get(variable, _UNSET):
                    raise _error(name, "sets", variable)
        for variable, contents in self._contents.items():
            if list(map(id, contents)) != list(map(id, _contents(self._before.get(variable)))):
                raise _error(name, "changes the value of", variable)


def _contents(value: object) -> list[object]:
    """Return the items of a dict, list, set, dataclass or `SimpleNamespace`, without going deeper.

    Other objects count as empty, because they may change by themselves, as a cache does.
    """
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | set) else []


def _error(name: str, verb: str, variable: ContextVar[Any]) -> CompileError:
    return CompileError(
        f"{name} {verb} the context variable {variable.name!r}, but a plain def runs only once, in compile, and its "
        "nodes get the variables of each execution's caller. Set it around graph.execute, or make the graph's "
        "function an async def."
    )
