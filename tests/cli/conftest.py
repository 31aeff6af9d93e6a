"""One hung program for each kind of Ray, which all the tests look at."""

import dataclasses
import os
import pathlib
import subprocess
import sys

import pytest

TESTS = pathlib.Path(__file__).parents[1]


@dataclasses.dataclass
class Program:
    process: subprocess.Popen
    kind: str
    lines: list[str] = dataclasses.field(default_factory=list)

    def line_with(self, text):
        """Return the first line of the program's output that has this text, waiting for one if need be."""
        while not (found := [line for line in self.lines if text in line]):
            self.lines.append(self.process.stdout.readline())
            assert self.lines[-1], "".join(self.lines)
        return found[0]

    @property
    def address(self):
        return self.line_with("hung at ").split()[-1]


@pytest.fixture(scope="package", params=["embedded", "cluster"])
def hung(request):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    environment["ASYNCDAG_SILENCE_S"] = "86400"  # A test suspends an actor, whose links must outlast that.
    command = [sys.executable, TESTS / "cli" / "hung.py", request.param]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        program = Program(process, request.param)
        assert program.address
        yield program
        process.communicate()


@pytest.fixture
def once(hung):
    """The hung program, for a test to which the kind of Ray makes no difference."""
    if hung.kind != "embedded":
        pytest.skip("is the same as on the embedded Ray")
    return hung
