"""Each package's docstring is the map of that package."""

import ast
import re

import pytest

from .pages import ROOT

PACKAGES = sorted(path.parent.relative_to(ROOT) for path in (ROOT / "asyncdag").rglob("__init__.py"))


@pytest.mark.parametrize("package", PACKAGES, ids=str)
def test_a_packages_docstring_names_all_of_its_modules(package):
    folder = ROOT / package
    words = set(re.findall(r"\w+", ast.get_docstring(ast.parse((folder / "__init__.py").read_text()))))
    modules = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}
    assert modules - words <= {"__init__", "__main__"}
