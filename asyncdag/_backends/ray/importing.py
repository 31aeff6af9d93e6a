"""Which modules a Ray worker can import. The classes and functions of any other are pickled by value."""

from __future__ import annotations

import functools
import os
import site
import subprocess
import sys
import sysconfig

from ..._parts import parts
from . import private
from .sources import Sources, driver_folders

_FIND = """
import importlib.util, sys
sys.path[:0] = sys.argv[2:]
print(getattr(importlib.util.find_spec(sys.argv[1]), "origin", ""))
"""

_INSTALLED = tuple(os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages()))


def importable(name: str, /) -> bool:
    module = sys.modules.get(name)
    if module is None or name == "__main__":
        return False
    package = name.partition(".")[0]
    if package == "asyncdag" or private.in_worker():
        return True
    parts[Sources].offer(name)
    file = getattr(module, "__file__", None)
    if file is None or file.startswith(_INSTALLED):
        return True
    last = name.rpartition(".")[2]
    if last.startswith("test_") or last.endswith("_test") or last == "conftest":
        return False
    return _worker_finds(package, getattr(sys.modules.get(package), "__file__", None))


@functools.cache
def _worker_finds(package: str, file: str | None) -> bool:
    """Ask a new interpreter with a worker's path, as this one's may have been added to."""
    command = [sys.executable, "-P", "-c", _FIND, package, *driver_folders()]
    found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return found == "None" if file is None else os.path.realpath(found) == os.path.realpath(file)
