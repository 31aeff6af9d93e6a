"""What a method can do to its own process."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

import asyncdag


class Host(asyncdag.Actor, max_restarts=1):
    def keep_across_a_fork(self, array):
        self.kept = array

    def let_a_child_drop_it(self):
        if (child := os.fork()) == 0:
            del self.kept
            os._exit(0)
        os.waitpid(child, 0)

    def kept_beside(self, other):
        return set(self.kept), set(other)

    async def exit_in_a_task(self):
        async def leave():
            sys.exit(3)

        self.task = asyncio.ensure_future(leave())
        await asyncio.Event().wait()

    def pid(self):
        return os.getpid()

    def fork_a_child_that_raises(self, error):
        if (child := os.fork()) == 0:
            signal.alarm(20)  # so that a child which hangs does not outlive the test
            raise error
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def fork_a_child_that_lingers(self):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            signal.pause()
        return child

    def terminate_newborns(self, count):
        def terminate_one():
            if (child := os.fork()) == 0:
                time.sleep(20)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        return {terminate_one() for _ in range(count)}

    def map_in_a_pool(self, numbers):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, numbers)

    def load(self, count):
        from torch.utils.data import DataLoader

        return [batch.tolist() for batch in DataLoader(range(count), 2, num_workers=2, multiprocessing_context="fork")]

    def crash(self):
        os._exit(1)


async def test_a_forked_child_that_drops_an_array_leaves_the_parents_alone():
    host = Host.remote()
    await host.keep_across_a_fork(np.full(100_000, 1))
    await host.let_a_child_drop_it()
    assert await host.kept_beside(np.full(100_000, 2)) == ({1}, {2})


@pytest.mark.parametrize(("error", "code"), [(SystemExit(7), 7), (SystemExit(), 0), (ValueError(), 1)])
async def test_an_exception_that_leaves_a_method_ends_the_child_that_it_forked(error, code):
    assert await Host.remote().fork_a_child_that_raises(error) == code


@pytest.mark.parametrize("restarts", [0, 1])
async def test_a_crash_is_a_death_for_ray_too_though_a_forked_child_lives(restarts):
    host = Host.options(max_restarts=restarts).remote()
    first, child = await host.pid(), psutil.Process(await host.fork_a_child_that_lingers())
    try:
        async with asyncio.timeout(30):  # the child would last for 60 s
            with pytest.raises(asyncdag.ActorDiedError):
                await host.crash()
            if restarts:
                assert await host.pid() != first
            else:
                with pytest.raises(asyncdag.ActorDiedError, match="worker process has died"):
                    await host.pid()
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


async def test_a_child_that_is_terminated_as_it_starts_ends():
    assert await Host.remote().terminate_newborns(100) == {-signal.SIGTERM}


async def test_a_method_may_use_a_forking_pool():
    host = Host.remote()
    for _ in range(30):
        assert await host.map_in_a_pool([-1, -2, 3]) == [1, 2, 3]


async def test_a_method_may_use_a_data_loader_with_workers():
    pytest.importorskip("torch")
    host = Host.remote()
    for _ in range(3):
        assert await host.load(6) == [[0, 1], [2, 3], [4, 5]]


async def test_a_task_that_exits_kills_its_actor_and_not_only_its_loop():
    host = Host.remote()
    first = await host.pid()
    with pytest.raises(asyncdag.ActorDiedError):
        await host.exit_in_a_task()
    assert await host.pid() != first
