"""Runs the code in README.md, CONTRIBUTING.md and the pages under docs/.

For writers:

- Each fenced `python` block is a whole program, with its own imports. It runs as `__main__`, in an empty directory.
- A `text` block that follows it, with only blank lines between, is what it must print. There `...` stands for any text.
  Print in the driver, since what Ray's actors print is not collected.
- It runs in this process, where `asyncdag.init` has been called already: with `local=True`, or on one shared Ray if the
  block has an `import ray` or `from ray` line or is in the README. So it starts with `asyncdag.run(main())`, calls
  neither `ray.init` nor `asyncdag.shutdown`, and gives `asyncdag.init` no other options. Warnings are errors.
- A block that defines `test_` functions is run by pytest instead, with `--asyncdag=local -o asyncio_mode=auto`.
- Fence as `py` what cannot run here: a signature, or a line that joins a cluster. Keep those few and short.
- `ruff format` covers these blocks too.

To run one page's blocks: `pytest tests/docs -k streams.md`.
"""

import runpy
import sys

import pytest

import asyncdag

from .pages import PAGES, ROOT, assert_passes, assert_prints, blocks, forgetting_propagation

BLOCKS = [block for page in PAGES if page.exists() for block in blocks(page)]
PROGRAMS = [block for block in BLOCKS if not block.is_suite]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def check(block):
        path = tmp_path / "program.py"
        path.write_text("\n" * block.line + block.source)  # so that tracebacks give the page's line numbers
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [path.name])
        capsys.readouterr()
        runpy.run_path(str(path), run_name="__main__")
        assert_prints(block, capsys.readouterr().out)

    with forgetting_propagation():
        yield check


@pytest.mark.parametrize("block", [block for block in PROGRAMS if not block.needs_ray], ids=str)
def test_a_program_prints_what_its_page_shows(block, check):
    asyncdag.init(local=True)
    try:
        check(block)
    finally:
        asyncdag.shutdown()


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.is_suite], ids=str)
def test_a_suite_passes(block, pytester):
    assert_passes(block, pytester)


class TestOnRay:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def shared_ray(cls):
        asyncdag.init(num_cpus=8, log_to_driver=False)
        yield
        asyncdag.shutdown()

    @pytest.mark.parametrize("block", [block for block in PROGRAMS if block.needs_ray], ids=str)
    def test_a_program_prints_what_its_page_shows(self, block, check, asyncdag_runtime):
        check(block)


def test_the_readme_opens_with_the_demo():
    assert BLOCKS[0].source in (ROOT / "examples" / "hello.py").read_text()
