import pathlib
import re
import subprocess
import sys

import pytest

import asyncdag


@pytest.mark.skipif(not asyncdag.compiled, reason="only compiled parsers can crash")
def test_bad_bytes_raise_and_never_crash():
    command = [sys.executable, "-m", "tests.fuzz", "--cases", "5000"]
    run = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    counts = re.findall(r"(\d+) (?:answered|raised)", run.stdout)
    assert len(counts) == 4 and min(map(int, counts)) > 50
