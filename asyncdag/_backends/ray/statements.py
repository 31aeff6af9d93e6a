"""Finds the `from ... import ...` statements of a script, a notebook or a module, by reading its bytecode.

`origins.py` uses them to decide which of a function's variables a receiver should import for itself.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import sys
import threading
import warnings
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..._observe.stacks import thread_frames


class ImportStatements:
    """The variables that some code binds with `from ... import ...`, and those that it binds in other ways.

    Variables of the same name in different Python scopes are not told apart.
    """

    __slots__ = ("assigned", "patched", "sources", "starred")

    def __init__(self, codes: Iterable[CodeType] = ()) -> None:
        self.sources: dict[str, list[tuple[str, str]]] = {}
        """For each variable, the `(module, attribute)` pairs that are imported as it. A module name may be relative."""
        self.starred: list[str] = []
        """The modules that are named in `from module import *` statements."""
        self.assigned: set[str] = set()
        """The globals and closure variables that are bound by anything other than a `from ... import ...` statement."""
        self.patched: dict[str, set[str]] = {}
        """For each attribute that the code assigns to, the names before the dot.

        `config.RATE = 1` gives `{"RATE": {"config"}}`.
        """
        for code in codes:
            self._read(code, ("STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"))

    def _read(self, code: CodeType, stores: tuple[str, ...]) -> None:
        """Add what `code` and its nested code bind. `stores` lists the opcodes that count as binding a variable."""
        instructions = [
            instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
        ]
        module = None
        for index, instruction in enumerate(instructions):
            previous = instructions[index - 1]
            if instruction.opname == "IMPORT_NAME":
                level, names = instructions[index - 2].argval, previous.argval
                module = "." * level + instruction.argval if names else None
                if module and names == ("*",):
                    self.starred.append(module)
            elif instruction.opname in stores and module and previous.opname == "IMPORT_FROM":
                self.sources.setdefault(instruction.argval, []).append((module, previous.argval))
            elif instruction.opname in stores:
                self.assigned.add(instruction.argval)
            elif instruction.opname == "STORE_ATTR" and isinstance(previous.argval, str):
                self.patched.setdefault(instruction.argval, set()).add(previous.argval)
        self.assigned.update(set(code.co_cellvars).intersection(code.co_varnames))  # Captured parameters are bound too.
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant, ("STORE_GLOBAL", "STORE_DEREF"))  # In a class, `STORE_NAME` sets an attribute.


_NONE = ImportStatements()


def statements_of(namespace: dict[str, Any]) -> ImportStatements:
    """Return the statements of the code whose globals are `namespace`. An unpickled function's globals have none."""
    if isinstance(cells := namespace.get("_ih"), list):  # `_ih` is IPython's input history.
        return _of_cells(tuple(cells))
    if namespace is vars(main := sys.modules["__main__"]):
        return _of_main(main)
    if "__spec__" in namespace and isinstance(file := namespace.get("__file__"), str):
        return _of_file(file, id(namespace["__spec__"]))
    return _NONE


@functools.lru_cache(1)
def _of_cells(cells: tuple[str, ...]) -> ImportStatements:
    statements = ImportStatements()
    for cell in map(_of_cell, cells):
        for name, sources in cell.sources.items():
            statements.sources.setdefault(name, []).extend(sources)
        for name, owners in cell.patched.items():
            statements.patched.setdefault(name, set()).update(owners)
        statements.starred += cell.starred
        statements.assigned |= cell.assigned
    return statements


@functools.lru_cache(4096)
def _of_cell(source: str) -> ImportStatements:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ImportStatements([compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)])
    return _NONE


@functools.lru_cache(1)
def _of_main(main: ModuleType) -> ImportStatements:
    """Return the statements of `__main__`, preferably from the code that is running.

    The file is only a fallback: `python -c` has no file, and a script may have been edited since it started.
    """
    frames = reversed(thread_frames(threading.main_thread().ident or 0))
    running = [frame.f_code for frame in frames if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"]
    return ImportStatements(running or _compiled(vars(main).get("__file__", "")))


@functools.lru_cache(1024)
def _of_file(file: str, version: int) -> ImportStatements:
    """Return the statements in a file. `version` is only a cache key, which changes when the module is reloaded."""
    return ImportStatements(_compiled(file))


def _compiled(file: str) -> list[CodeType]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if file.endswith(".py") and (code := SourceFileLoader("", file).get_code("")):
            return [code]
    return []
