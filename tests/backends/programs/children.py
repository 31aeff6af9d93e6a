"""Gives a script's definitions to an actor's children. It joins `RAY_ADDRESS`."""

import concurrent.futures
import dataclasses
import multiprocessing
import os
import threading

from lab import PID

import asyncdag

SCALE = None
GUARD = None


@dataclasses.dataclass
class Job:
    number: int


def parser(scale):
    """The name is one that Ray's own `__main__` has too."""
    global SCALE
    SCALE = scale


def work(job):
    return Job(job.number * SCALE), os.getpid() == PID


def guarded():
    return GUARD


def work_in_a_grandchild(job):
    with executor("spawn", 100) as children:
        return children.submit(work, job).result()


def executor(method, scale):
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method), parser, [scale])


class Exit(multiprocessing.get_context("spawn").Process):
    def run(self):
        os._exit(7)


class Parent(asyncdag.Actor, num_cpus=0):
    def run(self, method, job):
        with executor(method, 10) as children:
            return children.submit(work, job).result()

    def run_below(self, job):
        with executor("spawn", 10) as children:
            return children.submit(work_in_a_grandchild, job).result()

    def exit_code(self, target=None):
        global GUARD
        GUARD = threading.Lock()
        child = Exit() if target is None else multiprocessing.get_context("spawn").Process(target=guarded)
        child.start()
        child.join()
        return child.exitcode


async def main():
    async with Parent.remote() as parent:
        for method in ("fork", "spawn", "forkserver"):
            assert await parent.run(method, Job(2)) == (Job(20), method != "fork"), method
        assert await parent.run_below(Job(2)) == (Job(200), True)
        assert await parent.exit_code() == 7  # Only a child that needs `guarded` fails for its lock.
        assert await parent.exit_code("guarded") == 1
        print("checked")
        input()


asyncdag.run(main())
