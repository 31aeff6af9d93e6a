"""After a fork, parent and child each have their own copy of an array that lies in shared memory."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import uvloop
from shared_memory import MIB, filled, home, needed

import asyncdag
from asyncdag._transport.shm import mappings, segments

pytestmark = [needed, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


class Child:
    """A forked process that waits to be asked, and then exits with what its function returns."""

    def __init__(self, function):
        wait, self._go = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)  # A failed test must not leave it behind.
                os.read(wait, 1)
                os._exit(int(function()))
            finally:
                os._exit(255)
        self._pid = pid
        os.close(wait)

    def answer(self):
        with contextlib.suppress(BrokenPipeError):
            os.write(self._go, b"!")
        os.close(self._go)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def level(array):
    """The value of every element, or 200 if they differ."""
    return int(array[0]) if (array == array[0]).all() else 200


def add(array, amount):
    array += amount
    return level(array)


def write_on_both_sides(array):
    """Return whether the array is in a segment, and what the child and then the parent have in the end."""
    child = Child(lambda: add(array, 10))
    array += 1
    return home(array) is not None, child.answer(), level(array)


def made_empty(value):
    array = asyncdag.empty(MIB, "u1")
    array[:] = value
    return array


async def test_each_side_has_its_own_argument(worker):
    assert await worker.apply(write_on_both_sides, filled(1)) == (True, 11, 2)


async def test_each_side_has_its_own_result(worker):
    assert write_on_both_sides(await worker.echo(filled(1))) == (True, 11, 2)


async def test_each_side_has_its_own_array_from_empty(worker):
    assert write_on_both_sides(made_empty(1)) == (True, 11, 2)
    assert await worker.apply(lambda: write_on_both_sides(made_empty(1))) == (True, 11, 2)


async def test_each_side_has_its_own_read_only_argument(worker):
    reader = worker.apply.options(readonly=True)
    async with asyncdag.compile(lambda x: [reader.bind(write_on_both_sides, x) for _ in range(2)]) as graph:
        assert await graph.execute(filled(1)) == [(True, 11, 2)] * 2


async def test_a_second_fork_and_a_grandchild_keep_the_writes_before_them(worker):
    array = await worker.echo(filled(1))
    assert write_on_both_sides(array) == (True, 11, 2)
    assert write_on_both_sides(array) == (True, 12, 3)
    assert Child(lambda: add(array, 1) and write_on_both_sides(array) == (True, 14, 5)).answer() == 1


async def test_each_side_has_its_own_arrays_when_their_descriptors_are_closed(worker):
    arrays = [await worker.echo(filled(1, 2**16)) for _ in range(2 * segments._MAX_DESCRIPTORS)]
    assert home(arrays[0])
    child = Child(lambda: {add(array, 10) for array in arrays} == {11})
    for array in arrays:
        array += 1
    assert child.answer() == 1
    assert set(map(level, arrays)) == {2}


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("dropper", ["parent", "child"])
async def test_a_segment_is_not_filled_again_while_either_side_has_it(worker, key, dropper, readonly):
    def keep(self, array):
        self.kept[key] = array

    def fork_and_drop(self):
        if dropper == "child":
            assert Child(lambda: level(self.kept.pop(key))).answer() == 1
        else:
            self.kept[key, "child"] = Child(lambda: level(self.kept[key]))
            del self.kept[key]

    def look(self):
        return level(self.kept.pop(key)) if dropper == "child" else self.kept.pop((key, "child")).answer()

    run = worker.run.options(readonly=readonly)
    async with asyncdag.compile(lambda function, array: run.bind(function, array)) as graph:
        await graph.execute(keep, filled(1))
        await worker.run(fork_and_drop)
        for value in range(2, 10):
            assert await graph.execute(lambda self, array: level(array), filled(value)) == value
        assert await worker.run(look) == 1


async def test_a_result_has_the_writes_after_a_fork_and_its_reader_does_not_reach_the_child(worker, key):
    def fork_and_return(self, array):
        held = [array]
        self.kept[key] = Child(lambda: level(held[0]))
        held.clear()
        array += 1
        return array

    result = await worker.run(fork_and_return, filled(1))
    assert add(result, 10) == 12
    assert await worker.run(lambda self: self.kept.pop(key).answer()) == 1


def passed_on(array):
    return home(array), array


async def test_an_array_that_arrives_after_a_fork_is_passed_on_without_a_copy(worker):
    await worker.apply(write_on_both_sides, filled(1))
    segment, array = await worker.apply(passed_on, filled(1))
    assert segment is not None and home(array) == segment


@pytest.mark.parametrize("way", ["subprocess", "uvloop", "uvloop's shell"])
def test_starting_a_program_leaves_an_array_free_to_be_passed_on(worker, way):
    async def start_a_program(array):
        if way == "subprocess":
            subprocess.run(["true"], check=True)
        else:
            start = asyncio.create_subprocess_exec if way == "uvloop" else asyncio.create_subprocess_shell
            assert await (await start("true")).wait() == 0
        return passed_on(array)

    segment, array = uvloop.run(worker.apply(start_a_program, filled(1)))
    assert segment is not None and home(array) == segment


async def test_a_preexec_function_writes_to_its_own_copy(worker):
    async def start_a_program(array):
        process = await asyncio.create_subprocess_exec("true", preexec_fn=lambda: add(array, 10))
        return await process.wait(), level(array)

    assert await worker.apply(start_a_program, filled(1)) == (0, 1)


async def test_a_multiprocessing_child_writes_to_its_own_copy(worker):
    def run_a_process(array):
        process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(add(array, 10)))
        process.start()
        process.join()
        return process.exitcode, level(array)

    assert await worker.apply(run_a_process, filled(1)) == (11, 1)


async def test_a_data_loaders_worker_writes_to_its_own_copy(on_ray, worker):
    pytest.importorskip("torch")

    def epochs(data):
        from torch.utils.data import DataLoader, Dataset

        class Doubled(Dataset):
            def __len__(self):
                return len(data)

            def __getitem__(self, index):
                data[index] *= 2
                return data[index]

        loader = DataLoader(Doubled(), len(data), num_workers=1, multiprocessing_context="fork")
        return [float(batch.mean()) for _ in range(3) for batch in loader]

    assert await worker.apply(epochs, np.ones((64, 1024))) == [2, 2, 2]


def test_no_write_of_another_thread_is_lost_in_a_fork(on_local):
    for _ in range(10):
        array, rounds, started, done = made_empty(0), [], threading.Event(), threading.Event()

        def write(array=array, rounds=rounds, started=started, done=done):
            while not done.is_set():
                rounds.append(np.add(array, 1, out=array).size)
                started.set()

        writer = threading.Thread(target=write)
        writer.start()
        started.wait()
        Child(lambda: 0).answer()
        done.set()
        writer.join()
        assert (array == len(rounds) % 256).all()


ARRIVING_DURING_A_FORK = """
import os, threading

arrays = []

def arrive():
    thread = threading.Thread(target=lambda: arrays.append(asyncdag.empty(2**20, "u1")))
    thread.start()
    thread.join()
    arrays[0][:] = 1

os.register_at_fork(before=arrive)  # Hooks that are registered earlier run later.
import asyncdag

if (child := os.fork()) == 0:
    arrays[0][:] = 2
    os._exit(0)
os.waitpid(child, 0)
print(arrays[0].base is not None, arrays[0].max())
"""


def test_an_array_that_another_thread_gets_during_the_fork_is_not_shared(on_local):
    assert subprocess.check_output([sys.executable, "-c", ARRIVING_DURING_A_FORK], text=True) == "True 1\n"


def test_a_child_that_cannot_have_its_own_copy_exits_and_says_why(on_local, monkeypatch, capfd):
    def refuse(self, other):
        raise OSError(12, "no mappings left")

    array, ignored = made_empty(1), []
    with monkeypatch.context() as patch:
        patch.setattr(mappings.Mapping, "overlay", refuse)
        patch.setattr(sys, "unraisablehook", lambda event: ignored.append(event.exc_type))
        assert Child(lambda: add(array, 10)).answer() == 1
    assert ignored == [OSError]
    assert "could not give this forked process its own copy" in capfd.readouterr().err
    assert write_on_both_sides(array) == (True, 11, 2)
