"""Checks which of a script's names an actor imports. It joins `RAY_ADDRESS`, and runs with `python -c` too."""

import os
from random import random

import lab
from lab import *  # noqa: F403
from lab import LOCK, ON_DRIVER, REBOUND, SEEN
from lab import PID as LAB_PID
from numpy.random import random as numpy_random

import asyncdag

try:
    from no_such_module import FALLBACK
except ImportError:
    FALLBACK = ["the script's"]

REBOUND = [*REBOUND, "the script's"]
ON_DRIVER = bool(ON_DRIVER)  # the very same object, but by the script's own assignment
SEEN.append("the script's")
lab.PATCHED = ["the script's"]

from lab import PATCHED  # noqa: E402


class Probe(asyncdag.Actor):
    def imported(self):
        with LOCK:
            return LAB_PID == STARRED == os.getpid(), SEEN is lab.SEEN, SEEN  # noqa: F405

    def copied(self):
        return REBOUND, FALLBACK, PATCHED, ON_DRIVER, lab.ON_DRIVER

    def draw(self):
        return random(), numpy_random()


async def main():
    async with asyncdag.pool([Probe.remote(), Probe.remote()]) as probes:
        assert await probes.imported() == (True, True, [])
        assert await probes.copied() == (["lab's", "the script's"], ["the script's"], ["the script's"], True, False)
        assert len({number for pair in await probes.draw.broadcast() for number in pair}) == 4
    print("checked")


asyncdag.run(main())
