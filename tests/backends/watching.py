"""Running programs, and watching processes from outside."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import time

import psutil

from asyncdag._transport.hub import current_hub
from asyncdag._wire.addresses import LOOP_PORT


def _polls(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"this did not come true in {seconds} s"
        yield


def wait_until(condition, seconds=30):
    """Wait for what no event announces, such as the end of another process's child."""
    for _ in _polls(condition, seconds):
        time.sleep(0.02)


async def until(condition, seconds=30):
    for _ in _polls(condition, seconds):
        await asyncio.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def holdings():
    """In a call: how many links its loop has, and how many graphs' partitions. Each method called directly is one."""
    hub = current_hub()
    return len(hub.links()), len(hub.ports[LOOP_PORT].partitions)


async def until_holding(worker, expected):
    deadline = time.monotonic() + 30
    while (held := await worker.apply(holdings)) != expected:
        assert time.monotonic() < deadline, f"it holds {held}, not {expected}"


@contextlib.contextmanager
def no_collector():
    """What is dropped in this block must be freed by its reference count alone."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Program:
    """A Python program in a session of its own. Its stderr goes to a file, which no straggler can hold open for us."""

    def __init__(self, path, folder, *args, **variables):
        self._stderr = folder / "stderr"
        self.family = []
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        with self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-u", str(path), *map(str, args)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                cwd=folder,
                env={**environment, **variables},
                start_new_session=True,
            )

    @property
    def stderr(self):
        """Without Ray's notice, once for each user, of where it has put its token."""
        lines = self._stderr.read_text().splitlines(keepends=True)
        return "".join(line for line in lines if "Generated new authentication token" not in line)

    def expect(self, text):
        """Read the output up to a line with this text, and note the processes that the program has by then."""
        for line in self.process.stdout:
            if text in line:
                self.family = psutil.Process(self.process.pid).children(recursive=True)
                return line
        raise AssertionError(f"The program ended without printing {text!r}:\n{self.stderr}")

    def finish(self):
        """Close its input, wait for it to succeed, and give the rest of its output."""
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert self.process.wait() == 0, self.stderr
        return output

    def survivors(self):
        return [process for process in self.family if is_alive(process)]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with self.process:
            self.process.kill()
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
