"""Pickling context variables, so that each stays one variable in every process."""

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
    """A variable that can be imported goes by its name. Any other gets a token, and a twin in each process."""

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
    """Find the variable in a module, or in a class of a module. The one imported first is likeliest to define it."""
    for name, module in list(sys.modules.items()):
        for attribute, value in list(getattr(module, "__dict__", {}).items()):
            path: tuple[str, ...] = ()
            if value is variable:
                path = (attribute,)
            elif issubclass(type(value), type) and vars(value).get("__module__") == name:
                path = next(((attribute, inner) for inner, held in vars(value).items() if held is variable), ())
            if path and module is not sys.modules["__main__"] and importable(name):  # multiprocessing gives it an alias
                return name, *path
    return None


def _imported(module: str, *path: str) -> Any:
    value: Any = importlib.import_module(module)
    for attribute in path:
        value = getattr(value, attribute)
    return value


def _twin(token: str, name: str, default: dict[str, Any]) -> ContextVar[Any]:
    return parts[Variables].twin(token, name, default)
