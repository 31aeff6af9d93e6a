"""Faults that need real processes: a paused state actor, Ray's own shutdown, and forks."""

import asyncio
import os
import pathlib
import signal
import subprocess
import sys

import pytest
import ray
from sessions import embedded_ray
from support import Counter, Worker, start

import asyncdag

from .gauges import soon

PROGRAMS = pathlib.Path(__file__).parent / "programs"
SILENCE = 3


@pytest.fixture(scope="module", autouse=True)
def backend():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASYNCDAG_SILENCE_S", str(SILENCE))
        with embedded_ray(num_cpus=4, log_to_driver=False):
            yield


def output_of(program, *args):
    """Run a program on this Ray, and return the lines that it prints."""
    environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    command = [sys.executable, "-u", str(PROGRAMS / program), *args]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


class Located(Counter):
    def pid(self):
        return os.getpid()


async def test_calls_wait_for_a_paused_state_actor_and_take_effect_once():
    async def add(counter, amount):
        return await counter.add(amount)

    async with Worker.remote() as worker, asyncdag.open_state() as state:
        counter = await state.create("counter", Located)
        await worker.apply(add, counter, 0)
        pid, guarded = await counter.pid(), start(counter.reach(111))
        await counter.read()
        os.kill(pid, signal.SIGSTOP)
        try:
            calls = [guarded, start(counter.add(1)), start(counter.add(10)), start(worker.apply(add, counter, 100))]
            # Long enough for the links to be given up on, and then for the dialling to be.
            await asyncio.wait(calls, timeout=7 * SILENCE, return_when=asyncio.FIRST_COMPLETED)
        finally:
            os.kill(pid, signal.SIGCONT)
        reached, *_ = await soon(asyncio.gather(*calls))
        assert reached == await counter.read() == 111
        assert await counter.pid() == pid


@pytest.mark.parametrize("thread", ["loop", "other"])
def test_ray_can_be_shut_down_while_calls_to_a_remote_object_wait(thread):
    assert output_of("ray_shutdown.py", thread) == ["shut down", "failed", "failed"]


def test_a_forked_child_exits_and_its_parent_goes_on():
    assert output_of("forking.py") == [
        "os.fork gave 7, and the parent has 1 1 True",
        "multiprocessing gave 7, and the parent has 2 2 True",
        "os.fork in a loop gave 7, and the parent has 3 3 True",
    ]
