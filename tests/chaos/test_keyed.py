import subprocess
import sys

from .test_short_run import ROOT


def test_a_short_chaos_run_of_keyed_actors_finds_nothing_wrong():
    command = [sys.executable, "-m", "tests.chaos.keyed", "--lives", "1", "--faults", "4", "--stores", "postgresql"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = dict(line.split(": ", 1) for line in run.stdout.splitlines() if ": " in line)
    faults = "kills of a host", "resizes", "pauses of a host past its lease", "outages of the store"
    for name in (*faults, "kills of the whole cluster", "transfers checked", "calls checked"):
        assert int(figures[name]) > 0, name
