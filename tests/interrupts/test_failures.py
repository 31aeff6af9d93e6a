"""Ordinary failures where a call ends, and a machine that has run out of threads, descriptors or mappings."""

import asyncio
import errno
import itertools
import os
import socket
import sys
import threading

import numpy as np
import pytest

import asyncdag
from asyncdag._parts import parts
from asyncdag._transport.shm import lender, mappings, parallel_copy, pools, segments
from asyncdag._transport.sockets import write_scheduler
from asyncdag._wire import frames
from asyncdag._worker.call import Call

from .injecting import Injector, frame_of
from .workloads import LARGE, PLACES, Direct, Mirror, ends


def is_step_of_finishing(frame, event, argument):
    """Return whether the end of `Mirror.inject` is about to call something, directly or not."""
    if event not in ("call", "c_call") or getattr(argument, "__name__", "") == "__exit__":  # unlocking cannot fail
        return False
    finishing = frame_of(Call.finish, frame.f_back if event == "call" else frame)
    return finishing is not None and finishing.f_locals["self"].node.name == "Mirror.inject"


async def fail_a_finish(workload, graph, meeting):
    kept, value = workload.new_value(), workload.new_value()
    bystander = asyncio.create_task(workload.mirror.stand_by(kept, meeting))
    await asyncio.create_task(workload.call())  # the bystander, which went first, is now on its way
    hit = await ends(asyncio.create_task(graph.execute(value)), "the call that was hit")
    if (error := hit.exception()) is None:
        workload.check(hit.result(), [value, value])
    else:
        assert "interrupted" in str(error), repr(error)
    (await ends(asyncio.create_task(workload.call(meeting)), "a later call")).result()
    workload.check([(await ends(bystander, "the bystander")).result()], [kept])
    assert graph._executor.admission.free == PLACES


@pytest.mark.interpreted
@pytest.mark.parametrize("route", ["small", "shared memory", "socket"])
async def test_a_failure_at_any_step_of_finishing_ends_the_call_and_frees_its_slot(route, monkeypatch):
    if route == "socket":
        monkeypatch.setenv("ASYNCDAG_SHM_BYTES", "0")
    monkeypatch.setattr(
        write_scheduler, "BATCH_SECONDS", -1
    )  # or it would depend on timing whether the write is a step
    workload, reader = Direct(0 if route == "small" else LARGE), Mirror.remote()

    def describe(value):
        result = workload.mirror.inject.bind(value)
        return result, reader.echo.options(after=result).bind(value)

    async with asyncdag.compile(describe, max_in_flight=PLACES) as graph:
        for step in itertools.count():
            injector = Injector(MemoryError, step, is_step_of_finishing)
            monkeypatch.setattr(Mirror, "injector", injector)
            with injector.blamed():
                await fail_a_finish(workload, graph, meeting=step)
            if injector.place is None:
                break
    assert step > 15, "the failures did not reach the library"


@pytest.mark.parametrize("startable", [0, 1])
async def test_a_large_copy_is_whole_though_its_threads_cannot_start(startable, monkeypatch):
    mirror, value = Mirror.remote(), np.random.default_rng(0).integers(2**62, size=parallel_copy.SLICE_BYTES // 2)
    await mirror.echo(0)
    tries, start = itertools.count(), threading.Thread.start

    def start_a_few(thread):
        if next(tries) >= startable:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(parallel_copy, "_THREADS", 4)
        patch.setattr(threading.Thread, "start", start_a_few)
        assert np.array_equal(await mirror.echo(value), value)
    assert next(tries) > startable
    assert np.array_equal(await mirror.echo(value + 1), value + 1)


async def test_a_value_that_its_receiver_has_no_memory_for_fails_only_its_own_call(monkeypatch):
    def allocate(size):
        if size > 2**20:
            raise MemoryError
        return bytearray(size)

    monkeypatch.setenv("ASYNCDAG_SHM_BYTES", "0")
    monkeypatch.setattr(frames, "_allocate", allocate)
    mirror = Mirror.options(max_concurrency=100).remote()
    before, hit, after = await asyncio.gather(*map(mirror.echo, [1, bytes(2**21), 2]), return_exceptions=True)
    assert (before, after) == (1, 2) and isinstance(hit, asyncdag.Error) and "no memory" in str(hit)


def refusing(code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    return refuse


def drop_descriptors(side, size):
    """Do what the kernel does for a process that has no descriptor left."""
    return side.recv(size), []


def no_mapping_in(function):
    mapping = segments.Mapping

    def make(*args):
        return (refusing(errno.ENOMEM) if frame_of(function, sys._getframe()) else mapping)(*args)

    return make


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


SHORTAGES = {
    "no descriptor at the sender": (mappings, "anonymous_file", refusing(errno.EMFILE)),
    "no mapping at the sender": (segments, "Mapping", no_mapping_in(pools.SegmentPool.take)),
    "no room for a descriptor on its way": (socket, "send_fds", refusing(errno.ETOOMANYREFS)),
    "no descriptor at the receiver": (mappings, "receive_descriptor", drop_descriptors),
    "no mapping at the receiver": (segments, "Mapping", no_mapping_in(lender.Borrower.find)),
}


@pytest.mark.skipif(not mappings.AVAILABLE, reason="there is no shared memory to run out of")
@pytest.mark.parametrize("pattern", [[True], [True, False, False]], ids=["always", "now and then"])
@pytest.mark.parametrize("shortage", SHORTAGES)
async def test_a_value_that_cannot_use_shared_memory_takes_the_socket_and_keeps_its_order(
    shortage, pattern, monkeypatch
):
    owner, name, failing = SHORTAGES[shortage]
    # The two ends are in one process, which would otherwise map a segment only once.
    monkeypatch.setattr(parts[segments.Segments], "_by_token", Forgetful())
    workload, working, fails, failures = Direct(LARGE), getattr(owner, name), itertools.cycle(pattern), []
    mirror = Mirror.options(max_concurrency=100).remote(keeps=True)
    await mirror.echo(0)

    def unreliable(*args):
        if not next(fails):
            return working(*args)
        failures.append(name)
        return failing(*args)

    values = [value for number in range(10) for value in (workload.new_value(), number)]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, unreliable)
        calls = asyncio.gather(*map(mirror.echo, values))
        workload.check((await ends(calls, "a call")).result(), values)
    assert failures
    later = [workload.new_value() for _ in range(3)]
    workload.check(await asyncio.gather(*map(mirror.echo, later)), later)
    workload.check(await mirror.received(), [0, *values, *later])
