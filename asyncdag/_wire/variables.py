"""Pickling of context variables, such that one variable always unpickles as the same object in a given process."""

from __future__ import annotations

import contextvars
import importlib
import secrets
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from .._parts import ProcessPart, parts

_Reduction: TypeAlias = tuple[Callable[..., ContextVar[Any]], tuple[object, ...]]


class Variables(ProcessPart):
    """A process's registry of the context variables that it has pickled or unpickled.

    A variable that can be imported is pickled by its module and name, which are its *home*. Any other variable is given
    a random token. Each process that receives the token creates one variable for it, the *twin* of the original.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._homes: dict[tuple[ContextVar[Any], Callable[[str], bool]], tuple[str, ...] | None] = {}
        self._twins: dict[ContextVar[Any], _Reduction] = {}
        self._by_token: dict[str, ContextVar[Any]] = {}

    def reduce(self, variable: ContextVar[Any], importable: Callable[[str], bool]) -> _Reduction:
        with self._lock:
            if variable not in self._twins:
                if (variable, importable) not in self._homes:
                    self._homes[variable, importable] = _find_home(variable, importable)
                if home := self._homes[variable, importable]:
                    return _imported, home
                self._register(secrets.token_hex(8), variable)
            return self._twins[variable]

    def twin(self, token: str, name: str, default: dict[str, Any]) -> ContextVar[Any]:
        """Return this process's variable for a token, and create the variable if the token is new."""
        with self._lock:
            if token not in self._by_token:
                self._register(token, ContextVar(name, **default))
            return self._by_token[token]

    def _register(self, token: str, variable: ContextVar[Any]) -> None:
        try:
            default = {"default": contextvars.Context().run(variable.get)}
        except LookupError:
            default = {}
        self._by_token[token] = variable
        self._twins[variable] = _twin, (token, variable.name, default)


def _find_home(variable: ContextVar[Any], importable: Callable[[str], bool]) -> tuple[str, ...] | None:
    """Return the module and attribute path at which a variable can be imported, or `None`.

    The search covers modules' globals and the attributes of their classes. It goes in import order, because the module
    that was imported first is the likeliest to define the variable.
    """
    for name, module in list(sys.modules.items()):
        for attribute, value in list(getattr(module, "__dict__", {}).items()):
            path: tuple[str, ...] = ()
            if value is variable:
                path = (attribute,)
            elif issubclass(type(value), type) and vars(value).get("__module__") == name:
                path = next(((attribute, inner) for inner, held in vars(value).items() if held is variable), ())
            # Compare with `__main__` by identity, because multiprocessing gives that module a second name.
            if path and module is not sys.modules["__main__"] and importable(name):
                return name, *path
    return None


def _imported(module: str, *path: str) -> Any:
    value: Any = importlib.import_module(module)
    for attribute in path:
        value = getattr(value, attribute)
    return value


def _twin(token: str, name: str, default: dict[str, Any]) -> ContextVar[Any]:
    return parts[Variables].twin(token, name, default)
