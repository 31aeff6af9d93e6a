"""Decides which modules a Ray worker can import. The classes and functions of other modules are pickled by value."""

from __future__ import annotations

import functools
import os
import site
import subprocess
import sys
import sysconfig
import types

from ..._parts import ProcessPart, parts
from . import private
from .sources import SourceSharing, driver_folders

_FIND = """
import importlib.util, sys
sys.path[:0] = sys.argv[2:]
print(getattr(importlib.util.find_spec(sys.argv[1]), "origin", ""))
"""
"""A program that prints the file from which a package would be imported, given extra folders for `sys.path`."""

_INSTALLED = tuple(os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages()))
"""The folders of the standard library and of installed packages, which workers are assumed to have too."""


class MissingModules(ProcessPart):
    """Records whether pickling has met a module that cloudpickle takes to be importable, but that workers lack."""

    seen = False


def importable(name: str, /) -> bool:
    """Return whether workers can import the module called `name`.

    `__main__` never counts as importable, and in the Ray driver neither does a test module. As a side effect, a module
    from the Ray driver's own folders is published for workers that lack those folders (see `sources.py`).
    """
    module = sys.modules.get(name)
    if module is None or name == "__main__":
        return False
    package = name.partition(".")[0]
    if package == "asyncdag" or private.in_worker():
        return True
    parts[SourceSharing].offer(name)
    file = getattr(module, "__file__", None)
    if file is None or file.startswith(_INSTALLED):
        return True
    last = name.rpartition(".")[2]
    if last.startswith("test_") or last.endswith("_test") or last == "conftest":
        return False
    return _worker_finds(package, getattr(sys.modules.get(package), "__file__", None))


def goes_by_value(function: types.FunctionType) -> bool:
    """Return whether a function has to be sent with its code, because workers cannot import it."""
    return workers_lack(function.__module__) or not private.goes_by_name(function)


def workers_lack(module: object) -> bool:
    """Return whether workers lack the module with this name, although cloudpickle assumes that they can import it.

    Cloudpickle could be told about such a module with `register_pickle_by_value`, but that would also change how the
    user's own Ray calls are pickled.
    """
    if not isinstance(module, str) or module == "__main__" or module not in sys.modules or importable(module):
        return False
    parts[MissingModules].seen = True
    return True


@functools.cache
def _worker_finds(package: str, file: str | None) -> bool:
    """Return whether a worker would import `package` from `file`, which is `None` for a namespace package.

    The check runs in a new interpreter that has a worker's `sys.path`, because this process may have extended its own.
    """
    command = [sys.executable, "-P", "-c", _FIND, package, *driver_folders()]
    found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return found == "None" if file is None else os.path.realpath(found) == os.path.realpath(file)
