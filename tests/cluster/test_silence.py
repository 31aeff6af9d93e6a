"""Telling a silent link from a busy actor, with the limit shortened from 30 s."""

import asyncio
import contextlib
import ctypes
import os
import signal
import time

import pytest
from backends.watching import until
from support import start

import asyncdag
from asyncdag._transport.hub import current_hub
from asyncdag._transport.sockets import silence
from asyncdag._transport.sockets.dialler import probe

from .nodes import on, relayed

SILENCE_SECONDS = 3


@pytest.fixture(scope="module")
def workers(cluster):
    """Two on this node and two on another, so that each test tries both kinds of link at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASYNCDAG_SILENCE_S", str(SILENCE_SECONDS))
        workers = [on(node).remote() for node in ("head", "left", "head", "left")]
        yield workers
    for worker in workers:
        asyncdag.kill(worker)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@contextlib.contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def test_a_frozen_actor_loses_its_link_and_serves_again_when_it_thaws(workers, key):
    async def freeze(worker):
        pid, call = await worker.apply(os.getpid), start(worker.hold(key))
        await worker.until(key, "start")
        with suspended(pid), pytest.raises(asyncdag.LinkLostError):
            await call
        await worker.until(key, "cancelled")
        assert await worker.apply(os.getpid) == pid

    await asyncio.gather(*map(freeze, workers[:2]))


async def test_a_link_that_carries_nothing_between_live_ends_is_lost_and_dialled_again(workers, key):
    worker = workers[3]
    async with relayed(worker) as relay:
        call = start(worker.hold(key))
        await worker.until(key, "start")
        relay.go_silent()
        with pytest.raises(asyncdag.LinkLostError):
            await call
        await worker.until(key, "cancelled")


async def test_a_node_that_blocks_its_loop_or_holds_the_gil_is_not_taken_for_dead(workers, tmp_path):
    async def stall(worker, how):
        started = tmp_path / repr(worker)
        call = start(worker.apply(lambda: (started.touch(), how(2 * SILENCE_SECONDS + 1))))
        await until(started.exists)
        assert await worker.echo.options(concurrency_group="wide")("dialled meanwhile") == "dialled meanwhile"
        await call

    await asyncio.gather(*map(stall, workers, [time.sleep, time.sleep, hold_the_gil, hold_the_gil]))


async def test_an_actor_that_lets_go_of_the_gil_at_the_last_moment_keeps_its_link(workers, tmp_path, monkeypatch):
    def hold_the_gil_until_opened(fifo):
        os.close(ctypes.PyDLL(None).open(bytes(fifo), os.O_RDONLY))

    async def release_and_probe(address, thorough):
        if thorough:
            os.close(os.open(tmp_path / str(address.pid), os.O_RDWR))
        return await probe(address, thorough)

    async def stall(worker):
        fifo = tmp_path / str(await worker.apply(os.getpid))
        os.mkfifo(fifo)
        # Its answer must not be what shows that the link works.
        call = start(worker.hold.options(concurrency_group="wide")("last moment"))
        await worker.until("last moment", "start")
        await worker.apply(hold_the_gil_until_opened, fifo)
        await until(lambda: not any(watch.probing for watch in current_hub()._watches.values()))
        await worker.open("last moment")
        await call

    monkeypatch.setattr(silence, "probe", release_and_probe)
    await asyncio.gather(*map(stall, workers))


async def test_a_caller_that_holds_its_own_gil_blames_nobody(workers, key):
    calls = [start(worker.hold(key, "answer")) for worker in workers]
    for worker in workers:
        await worker.until(key, "start")
    hold_the_gil(SILENCE_SECONDS + 1)
    for worker in workers:
        await worker.open(key)
    assert await asyncio.gather(*calls) == ["answer"] * len(workers)
