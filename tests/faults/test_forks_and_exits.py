"""What a method can do to its own process."""

import asyncio
import os
import signal
import sys

import numpy as np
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


async def test_a_crash_is_a_death_though_a_forked_child_lives():
    host = Host.options(max_restarts=0).remote()
    child = await host.fork_a_child_that_lingers()
    try:
        with pytest.raises(asyncdag.ActorDiedError):
            await host.crash()
    finally:
        os.kill(child, signal.SIGKILL)


async def test_a_task_that_exits_kills_its_actor_and_not_only_its_loop():
    host = Host.remote()
    first = await host.pid()
    with pytest.raises(asyncdag.ActorDiedError):
        await host.exit_in_a_task()
    assert await host.pid() != first
