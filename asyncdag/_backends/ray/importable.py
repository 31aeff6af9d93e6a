"""Decides which modules a Ray worker can import. The classes and functions of other modules are pickled by value."""

from __future__ import annotations

import functools
import os
import site
import subprocess
import sys
import sysconfig

from ..._parts import parts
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


@functools.cache
def _worker_finds(package: str, file: str | None) -> bool:
    """Return whether a worker would import `package` from `file`, which is `None` for a namespace package.

    The check runs in a new interpreter that has a worker's `sys.path`, because this process may have extended its own.
    """
    command = [sys.executable, "-P", "-c", _FIND, package, *driver_folders()]
    found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return found == "None" if file is None else os.path.realpath(found) == os.path.realpath(file)
