"""Makes the modules in the Ray driver's own folders importable in workers that lack those folders.

Ray puts the script's folder and the current folder on its workers' `sys.path`. But it does not do so if the job has a
`working_dir`, and another machine may not have those folders at all. This module fills both gaps:

- A worker looks for the script's folder within the `working_dir`.
- The Ray driver stores its modules' source code in the GCS, and a worker that cannot find a module imports that copy.

Pickling these modules' classes by value would be worse. The classes would get copies of their modules' globals, and a
global such as a lock cannot be pickled.
"""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.util
import marshal
import os
import pathlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeAlias

import ray

from ..._parts import ProcessPart
from . import private

_Copy: TypeAlias = tuple[str, bytes] | None
"""A module as it is stored in the GCS: its file's path and its source code, or `None` for a namespace package."""

_INDEX = "."
"""The GCS key for the Ray driver's top-level module names and its folders. Every other key is a module's name."""
_START_FOLDER = os.getcwd()


def driver_folders() -> list[str]:
    """Return the script's folder, if that is on `sys.path`, and then the current folder at the time of import."""
    script_folder = os.path.dirname(os.path.realpath(sys.argv[0]))
    return [*([script_folder] if script_folder in sys.path else []), _START_FOLDER]


class SourceSharing(ProcessPart, importlib.abc.MetaPathFinder):
    """Publishes modules' source code in the Ray driver. In a worker, it is the import finder for that code."""

    def __init__(self) -> None:
        self._packages: set[str] = set()
        """The top-level names in the Ray driver's folders. Only these imports can cost a request to the GCS."""
        self._seen: set[str] = set()
        """In the Ray driver, the modules that have been published or found not to be publishable."""

    def join(self) -> None:
        """Join the current job: publish the modules if this is the Ray driver, or else install the finder."""
        if not private.in_worker():
            folders = driver_folders()
            self._packages, self._seen = _names_in(folders) - {"asyncdag", "__main__"}, set()
            private.put_for_job(_INDEX, marshal.dumps((self._packages, folders[0], folders[-1])))
            self._publish()
        elif self not in sys.meta_path and (index := private.get_for_job(_INDEX)):
            self._packages, script_folder, start_folder = marshal.loads(index)
            sys.meta_path.insert(0, self)
            # Put the script's folder first on the path, as it is in the Ray driver. If the job has a `working_dir`,
            # that is the worker's current folder, so look for the script's folder relative to it.
            shipped = os.path.abspath(os.path.relpath(script_folder, start_folder))
            folder = script_folder if script_folder in sys.path else shipped
            if script_folder != start_folder and os.path.isdir(folder):
                sys.path.insert(0, folder)

    def offer(self, name: str) -> None:
        """In the Ray driver, make sure that a module is published, even if it was imported after `join`."""
        if self._is_new(name) and ray.is_initialized():
            self._publish()

    def _is_new(self, name: str) -> bool:
        return name not in self._seen and name.partition(".")[0] in self._packages

    def _publish(self) -> None:
        folders = driver_folders()
        for name, module in sys.modules.copy().items():
            if self._is_new(name):
                with contextlib.suppress(OSError):
                    private.put_for_job(name, marshal.dumps(_copy(name, getattr(module, "__file__", None), folders)))
                self._seen.add(name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """In a worker, fall back on the published copy of a module that the other finders cannot load.

        The copy is also used if the other finders see only a namespace package, which may be a data folder of the same
        name.
        """
        if name.partition(".")[0] not in self._packages:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in others)
        found = next(filter(None, specs), None)
        if (found is not None and found.loader is not None) or (stored := private.get_for_job(name)) is None:
            return found
        copy: _Copy = marshal.loads(stored)
        if copy is None:
            return found or ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_loader(name, _Loader(*copy))


def _names_in(folders: list[str]) -> set[str]:
    """Return the top-level module names that the entries of these folders could provide."""
    names: set[str] = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            names.update(entry.removesuffix(".py") for entry in os.listdir(folder))
    return set(filter(str.isidentifier, names))


def _copy(name: str, file: str | None, folders: list[str]) -> _Copy:
    """Return what to publish for a module. Raise `OSError` unless one of `folders` holds it as Python source."""
    for folder in folders:
        stem = pathlib.Path(folder, *name.split("."))
        if file is None and stem.is_dir():
            return None
        for candidate in (stem / "__init__.py", stem.with_suffix(".py")):
            if file is not None and candidate.is_file() and candidate.samefile(file):
                return str(candidate), candidate.read_bytes()
    raise FileNotFoundError(name)


class _Loader(importlib.abc.SourceLoader):
    """Loads a module from published source code, under the path that the file has in the Ray driver."""

    def __init__(self, file: str, source: bytes) -> None:
        self._file = file
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._source if path == self._file else pathlib.Path(path).read_bytes()
