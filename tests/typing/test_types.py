"""This folder has no __init__.py, which would make it hide the standard `typing`."""

import inspect
import os
import pathlib
import subprocess
import sys

import pytest

import asyncdag

HERE = pathlib.Path(__file__).parent

CHECKERS = {
    "mypy": ["--config-file", HERE / "mypy.ini", HERE / "usage.py"],
    "pyright": ["--project", HERE, "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_checker_knows_each_type_and_flags_each_mistake(checker):
    checked = subprocess.run(
        [sys.executable, "-m", checker, *CHECKERS[checker]],
        cwd=HERE.parent.parent,
        env={**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},  # or it would ask PyPI for a newer version
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    "decorator", [asyncdag.method, asyncdag.method(concurrency_group="g"), asyncdag.batch(max_size=2, max_wait=0)]
)
def test_a_decorator_returns_the_function_itself(decorator):
    async def function(self, items): ...

    assert decorator(function) is function
    assert inspect.iscoroutinefunction(function)


def test_graph_annotations_can_be_evaluated():
    assert asyncdag.Graph[[str], int].__origin__ is asyncdag.Graph
    assert asyncdag.Graph[..., int].__origin__ is asyncdag.Graph
