"""Runs every example in the package's docstrings.

An example is a fenced `python` or `py` block, with its own imports. It may `await` at its top level, as in a notebook,
and it runs on the local backend. A `text` block that follows it is what it must print. There `...` stands for any text.
An example that defines `test_` functions is run by pytest instead.
"""

import ast
import inspect
import re
import subprocess
import sys
import types

import pytest

import asyncdag

from .pages import ROOT, assert_passes, assert_prints, blocks_in, forgetting_propagation

RUN_STANDARD_INPUT = """
import ast, asyncio, sys
import asyncdag

asyncdag.init(local=True)
if running := eval(compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
    asyncio.run(running)
"""


def examples():
    for path in sorted((ROOT / "asyncdag").rglob("*.py")):
        if "```py" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Expr) and isinstance(text := getattr(node.value, "value", None), str):
                    text = inspect.cleandoc(text).replace("```py\n", "```python\n")
                    yield from blocks_in(text, path, node.lineno - 1)


def needs_a_process(example):
    """Return whether an example starts an event loop, or turns on something that cannot be turned off."""
    return re.search(r"asyncdag\.(run|enable_\w+)\(", example.source) is not None


EXAMPLES = list(examples())
PROGRAMS = [example for example in EXAMPLES if not example.is_suite]


@pytest.mark.parametrize("example", [example for example in PROGRAMS if not needs_a_process(example)], ids=str)
async def test_an_example_prints_what_its_docstring_shows(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    code = compile("\n" * example.line + example.source, example.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    asyncdag.init(local=True)
    try:
        with forgetting_propagation():
            if inspect.iscoroutine(running := eval(code, vars(main))):
                await running
    finally:
        asyncdag.shutdown()
    assert_prints(example, capsys.readouterr().out)


@pytest.mark.parametrize("example", [example for example in PROGRAMS if needs_a_process(example)], ids=str)
def test_an_example_prints_what_its_docstring_shows_in_a_process_of_its_own(example, tmp_path):
    command, source = [sys.executable, "-c", RUN_STANDARD_INPUT, example.page], "\n" * example.line + example.source
    done = subprocess.run(command, input=source, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert_prints(example, done.stdout)


@pytest.mark.parametrize("example", [example for example in EXAMPLES if example.is_suite], ids=str)
def test_an_example_of_a_test_passes(example, pytester):
    assert_passes(example, pytester)


@pytest.mark.parametrize("name", [name for name in asyncdag.__all__ if callable(getattr(asyncdag, name))])
def test_a_public_name_has_an_example(name):
    assert "```py" in getattr(asyncdag, name).__doc__
