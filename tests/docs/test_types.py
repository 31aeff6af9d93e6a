"""The programs that a newcomer copies first pass a type checker as they are."""

import subprocess
import sys

from .pages import README, ROOT, blocks


def test_the_readmes_and_the_tutorials_programs_pass_strict_mypy(tmp_path):
    paths = []
    for block in [*blocks(README), *blocks(ROOT / "docs" / "tutorial.md")]:
        paths.append(tmp_path / f"{block.page.stem}_{block.line}.py")
        paths[-1].write_text("\n" * block.line + block.source)  # so that errors give the page's line numbers
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "tests" / "typing" / "mypy.ini", *paths]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
