import subprocess
import sys

from .test_short_run import ROOT


def test_a_short_chaos_run_of_an_autoscaled_pool_finds_nothing_wrong():
    command = [sys.executable, "-m", "tests.chaos.pools", "--cycles", "1", "--maximum", "2"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = dict(line.split(": ", 1) for line in run.stdout.splitlines() if ": " in line)
    faults = "starts from zero", "kills of a whole pool", "restarts of a replica", "sick replicas replaced"
    for name in (*faults, "cut links of a pool", "sticky broadcasts", "pool calls older than their replica"):
        assert int(figures[name]) > 0, name
    assert int(figures["most replicas at once"]) == 2
