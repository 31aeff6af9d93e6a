import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]


def test_a_short_chaos_run_finds_nothing_wrong():
    command = [sys.executable, "-m", "tests.chaos", "--executions", "3000", "--kills", "5", "--cuts", "30"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = dict(line.split(": ", 1) for line in run.stdout.splitlines() if ": " in line)
    assert int(figures["succeeded"]) > 2000
    assert min(int(figures[name]) for name in ("cancelled", "cut links", "effects checked")) > 0
    assert int(figures["kills of a worker"]) + int(figures["kills of the state actor"]) == 5
