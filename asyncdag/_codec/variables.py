"""Pickling context variables, so that each stays one variable in every process."""

from __future__ import annotations

import contextvars
import importlib
import secrets
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

_lock = threading.RLock()
_homes: dict[tuple[ContextVar[Any], Callable[[str], bool]], tuple[str, ...] | None] = {}
_twins: dict[ContextVar[Any], tuple[Any, ...]] = {}
_by_token: dict[str, ContextVar[Any]] = {}


def reduce(variable: ContextVar[Any], importable: Callable[[str], bool]) -> tuple[Any, ...]:
    with _lock:
        if variable not in _twins:
            if (variable, importable) not in _homes:
                _homes[variable, importable] = _find_home(variable, importable)
            if home := _homes[variable, importable]:
                return _imported, home
            _register(secrets.token_hex(8), variable)
        return _twins[variable]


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


def _register(token: str, variable: ContextVar[Any]) -> None:
    try:
        default = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        default = {}
    _by_token[token] = variable
    _twins[variable] = _twin, (token, variable.name, default)


def _twin(token: str, name: str, default: dict[str, Any]) -> ContextVar[Any]:
    with _lock:
        if token not in _by_token:
            _register(token, ContextVar(name, **default))
        return _by_token[token]
