"""The pool of segments between processes of one node, as the kernel shows it."""

import asyncio
import os
import pathlib

import numpy as np
import psutil
import pytest
from backends.watching import is_alive, until
from shared_memory import MIB, filled, home, inodes, needed, segments

import asyncdag

from .nodes import on

GIB = 2**30

pytestmark = needed


async def test_a_segment_is_used_again_once_its_value_is_dropped_and_not_before(near):
    kept = await near.apply(filled, 255)
    homes = set()
    for number in range(100):
        array = await near.apply(filled, number)
        assert (array == number).all()
        homes.add(home(array))
    assert len(homes) <= 3
    assert None not in homes and home(kept) not in homes
    assert (kept == 255).all()


async def test_a_view_keeps_its_segment(near):
    view = (await near.apply(filled, 255))[10:20]
    for number in range(10):
        await near.apply(filled, number)
    assert (view == 255).all()


async def test_values_from_another_node_take_no_segment(left):
    assert home(await left.apply(filled, 1)) is None


async def test_past_the_cap_values_take_the_socket_and_kill_9_leaves_only_what_is_kept(cluster, monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SHM_BYTES", str(4 * MIB))
    worker = on("head").remote()
    process = psutil.Process(await worker.apply(os.getpid))
    arrays = [await worker.apply(filled, number) for number in range(10)]
    assert [home(array) is not None for array in arrays] == [True] * 4 + [False] * 6
    assert all((array == number).all() for number, array in enumerate(arrays))

    # Free segments of one size make way for another.
    del arrays[1:]
    assert home(await worker.apply(filled, 1, 2 * MIB)) is not None
    assert sum((segment.end - segment.start) // MIB for segment in segments(process.pid)) <= 4

    made = inodes(process.pid)
    process.kill()
    await until(lambda: not is_alive(process) and inodes() & made == {home(arrays[0])})
    assert (arrays.pop() == 0).all()
    assert not inodes() & made
    assert not [file for file in pathlib.Path("/proc/self/fd").iterdir() if "memfd:asyncdag" in str(file.resolve())]


async def test_an_idle_pool_shrinks_at_both_ends_to_what_is_kept(near):
    pid = await near.apply(os.getpid)
    kept, *dropped = [await near.echo(filled(number)) for number in range(8)]
    assert len(inodes() & inodes(pid)) > len(dropped)
    del dropped
    await until(lambda: inodes() == inodes(pid) == {home(kept)})
    assert (await near.echo(kept) == 0).all()


async def test_memory_that_was_passed_on_outlives_its_maker_and_those_between(near, key):
    maker, middle = on("head").remote(), on("head").remote()

    def make():
        array = asyncdag.empty(MIB, "u1")
        array[:] = 7
        return array, home(array)

    async def keep(self, both):
        self.kept[key] = both

    async with asyncdag.compile(lambda: near.run.bind(keep, middle.echo.bind(maker.apply.bind(make)))) as graph:
        await graph.execute()
    for worker in (maker, middle):
        process = psutil.Process(await worker.apply(os.getpid))
        process.kill()
        await until(lambda process=process: not is_alive(process))
    array, made_in = await near.run(lambda self: self.kept.pop(key))
    assert home(array) == made_in and (array == 7).all()
    pid = await near.apply(os.getpid)
    del array
    await until(lambda: made_in not in inodes() | inodes(pid))


async def test_a_holder_that_dies_takes_none_of_its_makers_cap_with_it(near, monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SHM_BYTES", str(MIB))
    maker, holder = on("head").remote(), on("head").remote()

    def keep(self, array):
        self.kept[0] = array

    async with asyncdag.compile(lambda: holder.run.bind(keep, near.echo.bind(maker.apply.bind(filled, 1)))) as graph:
        await graph.execute()
    assert home(await maker.apply(filled, 2)) is None
    asyncdag.kill(holder)
    async with asyncio.timeout(20):
        while home(await maker.apply(filled, 3)) is None:
            pass


async def test_a_value_past_2_gib_arrives(near, monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SHM_BYTES", str(8 * GIB))
    array = np.zeros(2 * GIB + MIB, "u1")  # pages that are only read take no memory
    places = [0, 2 * GIB - 1, 2 * GIB, len(array) - 1]
    array[places] = [1, 2, 3, 4]
    size, found, shared = await near.apply(lambda got: (len(got), got[places].tolist(), home(got)), array)
    assert (size, found) == (len(array), [1, 2, 3, 4])
    assert shared is not None


async def test_a_value_past_8_gib_is_refused_by_name_in_either_direction(near):
    def huge():
        return [np.zeros(GIB, "u1") for _ in range(9)]  # never touched

    with pytest.raises(asyncdag.Error, match=r"Worker\.echo.*8 GiB"):
        await near.echo(huge())
    with pytest.raises(asyncdag.Error, match=r"Worker\.apply.*8 GiB"):
        await near.apply(huge)
    assert await near.echo(1) == 1
