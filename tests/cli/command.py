"""Running the real command."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "asyncdag"]
PATIENT = ("--timeout", "60")
"""The option that keeps a slow machine from making an actor seem not to answer."""


def run(*arguments, **environment):
    return subprocess.run([*COMMAND, *arguments], env=os.environ | environment, capture_output=True, text=True)


def output(program, *arguments, **environment):
    """Return what a subcommand prints about a program. It must succeed, and print no error."""
    done = run(arguments[0], "--address", program.address, *PATIENT, *arguments[1:], **environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def error(*arguments, **environment):
    """Return the error that the command prints. It must fail, and print that one line and nothing else."""
    done = run(*arguments, **environment)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr
