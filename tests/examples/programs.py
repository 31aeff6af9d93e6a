"""Running the examples as a user does: each in a process of its own."""

import contextlib
import pathlib
import re
import signal
import subprocess
import sys
import threading

ROOT = pathlib.Path(__file__).parents[2]
PATIENCE = 150


def command(*args):
    return [sys.executable, *map(str, args)]


def run(*args, env=None):
    return subprocess.run(command(*args), cwd=ROOT, env=env, capture_output=True, text=True, timeout=PATIENCE)


def output_of(*args, env=None):
    result = run(*args, env=env)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


class Program:
    """A running example, and all that it has printed."""

    def __init__(self, process):
        self.process = process
        self.output = ""
        self.ended = False
        self.changed = threading.Condition()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self):
        for line in self.process.stdout:
            with self.changed:
                self.output += line
                self.changed.notify_all()
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    def wait_for(self, pattern, count=1):
        """Give the matches of `pattern` in the output, once there are `count` of them."""
        with self.changed:
            self.changed.wait_for(lambda: self.ended or len(re.findall(pattern, self.output)) >= count, PATIENCE)
            matches = re.findall(pattern, self.output)
        assert len(matches) >= count, f"{pattern!r} is missing from:\n{self.output}"
        return matches

    def wait(self):
        status = self.process.wait(PATIENCE)
        self.reader.join(PATIENCE)
        return status

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.wait()


@contextlib.contextmanager
def start(*args, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A shell's background job ignores Ctrl-C, and would pass that on.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command(*args), cwd=ROOT, env=env, text=True, **pipes) as process:
        signal.signal(signal.SIGINT, handler)
        program = Program(process)
        try:
            yield program
        finally:
            process.kill()
            program.wait()
