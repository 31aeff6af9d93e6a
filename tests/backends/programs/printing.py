"""Ends straight after its actors have printed. Its arguments are how it starts Ray, and the resource of a node."""

import collections
import contextlib
import os
import sys
import threading
import time

import ray

import asyncdag

START, *NODES = sys.argv[1:]


class Speaker(asyncdag.Actor, num_cpus=0, resources=dict.fromkeys(NODES, 1)):
    def __init__(self, name):
        self.name = name

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        self.chatter(20_000 if self.name == "kept" else 0)
        self.say("leaves")

    def say(self, words):
        print(self.name, words)
        print(self.name, words, "on stderr", file=sys.stderr)

    def chatter(self, count):
        print("".join(f"line {number}\n" for number in range(count)), end="")

    def crash(self):
        self.say("crashes")
        os._exit(1)


class SlowTerminal:
    """Takes a second over the chatter, so that the actors are sure to have ended before all of it has been shown.

    It writes only whole lines. Ray reports the crash from a second thread, and `print` writes its newline separately,
    so that report could otherwise land at the end of an actor's line.
    """

    def __init__(self):
        self._unwritten = collections.defaultdict(str)  # By thread.

    def write(self, text):
        if text.endswith("000"):
            time.sleep(0.05)
        self._unwritten[threading.get_ident()] += text
        if text.endswith("\n"):
            sys.__stdout__.write(self._unwritten.pop(threading.get_ident()))
        return len(text)

    def __getattr__(self, name):
        return getattr(sys.__stdout__, name)


async def main():
    kept, crashing, mesh = Speaker.remote("kept"), Speaker.remote("crashing"), asyncdag.mesh(Speaker, 2).remote("rank")
    async with Speaker.remote("stopped") as stopped:
        for actor in (kept, crashing, mesh, stopped):
            await actor.chatter(0)
    await kept.say("speaks")
    with contextlib.suppress(asyncdag.ActorDiedError):
        await crashing.crash()


sys.stdout = SlowTerminal()
if START == "ray.init":
    ray.init()
asyncdag.run(main())
print("returned", flush=True)
ray.shutdown()
