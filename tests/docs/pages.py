"""The pages of the manual, and the programs in them."""

import contextlib
import dataclasses
import doctest
import pathlib
import re
import textwrap

import pytest

from asyncdag._parts import parts
from asyncdag._runtime.propagation import Propagation

ROOT = pathlib.Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<body>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Block:
    page: pathlib.Path
    line: int
    source: str
    output: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def is_suite(self):
        return re.search(r"^(async )?def test_", self.source, re.MULTILINE) is not None

    @property
    def needs_ray(self):
        return self.page == README or re.search(r"^(import|from) ray\b", self.source, re.MULTILINE) is not None


def blocks(page):
    return blocks_in(page.read_text(), page)


def blocks_in(text, page, lines_before=0):
    fences = list(FENCE.finditer(text))
    for fence, following in zip(fences, [*fences[1:], None], strict=False):
        if fence["language"] == "python":
            shown = following and following["language"] == "text" and text[fence.end() : following.start()].isspace()
            line = lines_before + text.count("\n", 0, fence.start()) + 1
            output = textwrap.dedent(following["body"]) if shown else None
            yield Block(page, line, textwrap.dedent(fence["body"]), output)


def assert_prints(block, printed):
    if block.output is not None and not doctest.OutputChecker().check_output(block.output, printed, doctest.ELLIPSIS):
        assert printed == block.output


def assert_passes(block, pytester):
    pytester.makepyfile(test_page=block.source)
    result = pytester.runpytest_subprocess("--asyncdag=local", "-o", "asyncio_mode=auto", timeout=60)
    assert result.ret == pytest.ExitCode.OK


@contextlib.contextmanager
def forgetting_propagation():
    """`propagate` holds for good, and later tests share this process."""
    propagated = parts[Propagation].variables
    before = list(propagated)
    try:
        yield
    finally:
        propagated[:] = before


def prose(page):
    return FENCE.sub("", page.read_text())
