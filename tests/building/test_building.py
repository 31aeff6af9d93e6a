"""What users install: an sdist with all that the compiler needs, and a wheel that works without one."""

import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PROGRAM = """
import asyncdag

class Echo(asyncdag.Actor):
    async def echo(self, value):
        return value

async def main():
    print(asyncdag.__file__, asyncdag.compiled, await Echo.remote().echo([1]))

asyncdag.init(local=True)
asyncdag.run(main())
"""


def python(*args, cwd, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "ASYNCDAG_INTERPRETED"}
    return subprocess.run([sys.executable, *args], cwd=cwd, env=inherited | env, capture_output=True, text=True)


def build(kind, source, **env):
    return python("-c", f"import setuptools.build_meta as backend; backend.build_{kind}('dist')", cwd=source, **env)


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "asyncdag", folder / "asyncdag")
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    built = build("sdist", folder)
    assert built.returncode == 0, built.stderr
    with tarfile.open(next(folder.glob("dist/*"))) as sdist:
        sdist.extractall(folder / "unpacked", filter="data")
    return next(folder.glob("unpacked/*"))


def test_the_sdist_has_every_source_and_no_extension(unpacked_sdist):
    def files(root):
        return {path.relative_to(root) for path in root.glob("asyncdag/**/*") if path.is_file()}

    assert files(unpacked_sdist) == {path for path in files(ROOT) if path.suffix not in (".so", ".pyc")}


def test_without_a_compiler_the_wheel_is_built_and_runs_interpreted(unpacked_sdist, tmp_path):
    assert "no-compiler" in build("wheel", unpacked_sdist, CC="no-compiler", ASYNCDAG_INTERPRETED="0").stderr
    assert not list(unpacked_sdist.glob("dist/*.whl"))
    built = build("wheel", unpacked_sdist, CC="no-compiler")
    assert built.returncode == 0 and "will run interpreted" in built.stderr, built.stderr
    with zipfile.ZipFile(next(unpacked_sdist.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    run = python("-c", PROGRAM, cwd=tmp_path)
    assert run.stdout == f"{tmp_path / 'asyncdag' / '__init__.py'} False [1]\n", run.stderr
