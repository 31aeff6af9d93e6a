"""The modules of a driver's own folders, for the workers that lack those folders.

Ray puts the script's folder and the current one on its workers' path, but not if there is a `working_dir`, and another
node may not have them. So an actor looks for the script's folder in the `working_dir`. And the driver leaves its
modules' sources with the job, where an actor that cannot find one gets a copy. By value, their classes would be cut off
from their modules, and fail on a global such as a lock.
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
"""The file's path and its source. A namespace package has no file."""

_INDEX = "."
_START_FOLDER = os.getcwd()


def driver_folders() -> list[str]:
    script_folder = os.path.dirname(os.path.realpath(sys.argv[0]))
    return [*([script_folder] if script_folder in sys.path else []), _START_FOLDER]


class Sources(ProcessPart, importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._packages: set[str] = set()
        """The top-level names in the driver's folders. No other import that fails costs a question to Ray."""
        self._seen: set[str] = set()

    def join(self) -> None:
        """Begin with the job that this process is connected to."""
        if not private.in_worker():
            folders = driver_folders()
            self._packages, self._seen = _names_in(folders) - {"asyncdag", "__main__"}, set()
            private.put_for_job(_INDEX, marshal.dumps((self._packages, folders[0], folders[-1])))
            self._publish()
        elif self not in sys.meta_path and (index := private.get_for_job(_INDEX)):
            self._packages, script_folder, start_folder = marshal.loads(index)
            sys.meta_path.insert(0, self)
            # It comes first, as in the driver. A `working_dir` is the worker's current folder.
            shipped = os.path.abspath(os.path.relpath(script_folder, start_folder))
            folder = script_folder if script_folder in sys.path else shipped
            if script_folder != start_folder and os.path.isdir(folder):
                sys.path.insert(0, folder)

    def offer(self, name: str) -> None:
        """In the driver: see that workers can import a module, which may have been loaded only since the last time."""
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
        """In a worker: find a module that every other finder misses, or takes a folder of data for."""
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
    names: set[str] = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            names.update(entry.removesuffix(".py") for entry in os.listdir(folder))
    return set(filter(str.isidentifier, names))


def _copy(name: str, file: str | None, folders: list[str]) -> _Copy:
    """Raises `OSError` unless the module is one that these folders hold, as Python source."""
    for folder in folders:
        stem = pathlib.Path(folder, *name.split("."))
        if file is None and stem.is_dir():
            return None
        for candidate in (stem / "__init__.py", stem.with_suffix(".py")):
            if file is not None and candidate.is_file() and candidate.samefile(file):
                return str(candidate), candidate.read_bytes()
    raise FileNotFoundError(name)


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, file: str, source: bytes) -> None:
        self._file = file
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._source if path == self._file else pathlib.Path(path).read_bytes()
