"""Builds the extension modules. Everything else about the package is in pyproject.toml.

A module is compiled if it has a `.pxd`, which gives C types to its `.py`, or a `.pyx`, which takes that file's place.
With `ASYNCDAG_INTERPRETED=1` nothing is compiled, and with `ASYNCDAG_INTERPRETED=0` a failure to compile is an error.
"""

import os
import shutil
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

WORK = Path("build", sys.implementation.cache_tag)
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # The annotations are mypy's. Cython would take `list` to rule out its subclasses.
    "auto_pickle": False,
    "binding": False,
    "nonecheck": True,
    "overflowcheck": True,
}
FLAGS = ["-O2", "-g0", "-fno-plt", "-Wno-array-bounds"]  # GCC sees overruns in branches that Cython never takes.
FLAGS += os.environ.get("ASYNCDAG_CFLAGS", "").split()


def extensions() -> list[Extension]:
    if os.environ.get("ASYNCDAG_INTERPRETED", "0") not in ("", "0"):
        return []
    sources = {path.with_suffix(""): path.with_suffix(".py") for path in Path("asyncdag").rglob("*.pxd")}
    sources |= {path.with_suffix(""): path for path in Path("asyncdag").rglob("*.pyx")}
    return [Extension(".".join(stem.parts), [str(sources[stem])], extra_compile_args=FLAGS) for stem in sorted(sources)]


def _forget_other_settings() -> None:
    """Throw away what was built with other flags. Cython and setuptools compare only the times of files."""
    stamp, settings = WORK / "settings", repr((DIRECTIVES, FLAGS))
    if not (stamp.exists() and stamp.read_text() == settings):
        shutil.rmtree(WORK, ignore_errors=True)
        WORK.mkdir(parents=True)
        stamp.write_text(settings)


class BuildAllOrNone(build_ext):
    """The modules use each other's C structures, so none of them can run without the rest."""

    def run(self) -> None:
        _forget_other_settings()
        in_place = self.inplace
        if in_place:  # An editable install's own folder is new each time, so it would compile everything again.
            self.build_lib = str(WORK / "lib")
        self.build_temp, self.parallel = str(WORK / "objects"), os.cpu_count()
        translated = cythonize(
            self.extensions, build_dir=str(WORK / "c"), compiler_directives=DIRECTIVES, nthreads=self.parallel
        )
        for extension, translation in zip(self.extensions, translated, strict=True):
            extension.sources = translation.sources
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError) as error:
            self.extensions = []
            if os.environ.get("ASYNCDAG_INTERPRETED") == "0":
                raise
            self.warn(f"asyncdag will run interpreted, as its extensions could not be compiled: {error}")
        finally:
            self._remove_strays(Path(self.build_lib))
            if in_place:
                self._remove_strays(Path())

    def _remove_strays(self, root: Path) -> None:
        """Delete the extensions of a failed build, and those of modules that are no longer compiled."""
        wanted = {root / self.get_ext_filename(extension.name) for extension in self.extensions}
        for path in set(root.glob(f"asyncdag/**/*{EXTENSION_SUFFIXES[0]}")) - wanted:
            path.unlink()


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildAllOrNone})
