import pathlib
import subprocess
import sys

import pytest
from sessions import plain_installation

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.both_forms
@pytest.mark.timeout(250)  # The run may have to wait a minute for the leases of a worker that it killed.
def test_a_short_chaos_run_finds_nothing_wrong():
    faults = ["--kills", "5", "--cuts", "30", "--interrupts", "24", "--blocks", "10", "--changes", "10"]
    command = [sys.executable, "-m", "tests.chaos", "--executions", "3000", *faults, "--ranks", "6", "--runs", "0"]
    with plain_installation():
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = dict(line.split(": ", 1) for line in run.stdout.splitlines() if ": " in line)
    assert int(figures["succeeded"]) > 2000
    assert min(int(figures[name]) for name in ("cancelled", "interrupted", "cut links", "effects checked")) > 0
    assert (int(figures["interrupted sends"]), int(figures["blocked loops"])) == (24, 10)
    assert int(figures["changes of a pool's members"]) == 10
    assert int(figures["kills in the mesh"]) == 2
    assert int(figures["kills of a worker"]) + int(figures["kills of the state actor"]) == 5
