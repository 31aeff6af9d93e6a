"""What `pytest -k local` selects."""

import pathlib

import pytest

SUITE = """
import pytest

@pytest.fixture(params=["local", "ray"])
def backend(request): ...

def test_echo(backend): ...
def test_thread_local(backend): ...
def test_a_local_variable_on_a_cluster(): ...
"""


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ("local", ["echo[local]", "thread_local[local]"]),
        ("(local) and thread", ["thread_local[local]"]),
        ("not local", ["echo[ray]", "thread_local[ray]", "a_local_variable_on_a_cluster"]),
        ("thread_local", ["thread_local[local]", "thread_local[ray]"]),
    ],
)
def test_the_word_selects_the_backend_and_not_names_that_contain_it(pytester, expression, selected):
    pytester.makeconftest((pathlib.Path(__file__).parents[1] / "conftest.py").read_text())
    pytester.makepyfile(SUITE)
    _, hooks = pytester.inline_genitems("-k", expression, "-p", "no:asyncio")
    items = hooks.getcall("pytest_collection_finish").session.items
    assert [item.name.removeprefix("test_") for item in items] == selected
