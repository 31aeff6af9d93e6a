"""Runs the examples in the package's docstrings.

An example is a fenced `python` block, with its own imports. It may `await` at its top level, as in a notebook, and it
runs on the local backend. A `text` block that follows it is what it must print. There `...` stands for any text.
"""

import ast
import inspect
import sys
import types

import pytest

import asyncdag

from .pages import ROOT, assert_prints, blocks_in, forgetting_propagation


def examples():
    for path in sorted((ROOT / "asyncdag").rglob("*.py")):
        if "```python" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Expr) and isinstance(text := getattr(node.value, "value", None), str):
                    yield from blocks_in(inspect.cleandoc(text), path, node.lineno - 1)


@pytest.mark.parametrize("example", list(examples()), ids=str)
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


@pytest.mark.parametrize("name", [name for name in asyncdag.__all__ if callable(getattr(asyncdag, name))])
def test_a_public_name_has_an_example(name):
    assert "```py" in getattr(asyncdag, name).__doc__
