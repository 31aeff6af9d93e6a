"""Chooses between the compiled and the interpreted form of the package, and defines `compiled`.

A C extension lies beside its `.py` source, and Python imports the extension by preference. With
`ASYNCDAG_INTERPRETED=1`, this module installs an import hook that finds only the sources. The package's `__init__.py`
therefore imports this module before any other.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, FileFinder, SourceFileLoader
from importlib.util import find_spec

_INSIDE = os.path.dirname(__file__) + os.sep


def _find_only_sources(folder: str) -> FileFinder:
    """Return a finder that ignores extensions. This is a path hook, so `ImportError` passes a folder to the next."""
    if not folder.startswith(_INSIDE):
        raise ImportError(f"{folder} is not one of asyncdag's packages.")
    return FileFinder(folder, (SourceFileLoader, [".py"]))


if os.environ.get("ASYNCDAG_INTERPRETED", "0") not in ("", "0"):
    sys.path_hooks.insert(0, _find_only_sources)

_codec = find_spec("asyncdag._wire.plain_writer")
compiled: bool = _codec is not None and isinstance(_codec.loader, ExtensionFileLoader)
"""`True` if this process runs asyncdag's C extensions, and `False` if it runs the same code interpreted.

The interpreted form behaves the same, but is slower. The extensions are built when the package is installed, if there
is a C compiler and Python's headers. Either all of them are built or none is. Processes of both kinds work together in
one cluster.

With `ASYNCDAG_INTERPRETED=1`, a process leaves the extensions unused, and a debugger can step through all of the
library. Each process reads the variable when it imports asyncdag, so give it to actors through `runtime_env`. During an
installation, 1 builds no extensions, and 0 makes a failure to build them an error.

Example:
    ```python
    import asyncdag

    print("This process runs", "C extensions" if asyncdag.compiled else "interpreted code")
    ```

    ```text
    This process runs ...
    ```
"""
