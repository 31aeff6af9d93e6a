"""Programs that join a running Ray."""

import asyncio

import psutil
import pytest
import ray
from support import Worker

import asyncdag
from asyncdag import _parts
from asyncdag._backends.ray.callers import Callers

from .watching import holdings, is_alive, until, until_holding, wait_until


@pytest.fixture(scope="module")
def address(embedded):
    return ray.get_runtime_context().gcs_address


def test_what_main_defines_works_in_actors_and_what_nodes_say_reaches_the_driver(launch, address):
    program = launch("main_module.py", RAY_ADDRESS=address)
    program.expect("checked")
    assert program.family == [], "it started a Ray of its own"
    assert "Mover pid=" in program.expect("printed in a node")
    wait_until(lambda: "logged in a node" in program.stderr)
    program.finish()
    assert len(program.stderr.splitlines()) == 1


def test_a_ray_that_was_initialised_keeps_its_namespace_and_is_not_ended(launch, address):
    assert launch("own_ray.py", address).finish().splitlines() == ["answered", "kept mine"]


async def test_shutdown_stops_actors_kills_those_that_take_5_s_and_spares_detached_ones(launch, address, tmp_path):
    program = launch("leaving.py", address)
    detached, tidy, stubborn = (psutil.Process(int(pid)) for pid in program.expect("pids").split()[1:])
    print(file=program.process.stdin)
    assert float(program.finish().split()[-1]) >= 4.9
    await until(lambda: not is_alive(tidy) and not is_alive(stubborn))
    assert [path.name for path in tmp_path.glob("left-*")] == ["left-tidy"]

    found = asyncdag.get_actor("detached")  # both programs are in the default namespace
    assert await found.pid() == detached.pid
    await asyncdag.stop(found)
    assert (tmp_path / "left-detached").exists()
    await until(lambda: not is_alive(detached))


async def test_a_caller_that_dies_has_its_work_cancelled_and_its_graphs_freed(launch, address):
    async with Worker.options(name="host").remote() as worker:
        program = launch("holding.py", "host", RAY_ADDRESS=address)
        await worker.until("held", "start")
        links, shares = await worker.apply(holdings)
        program.process.kill()
        await worker.until("held", "cancelled")
        await until_holding(worker, (links - 1, shares - 1))


async def test_a_caller_that_dies_leaves_no_call_waiting_for_an_earlier_one(launch, address):
    class Notebook(asyncdag.Actor):
        def __init__(self):
            self.notes = []

        def note(self, value):
            self.notes.append(value)

        def state(self):
            return self.notes, [sequencer.is_idle for sequencer in list(_parts.parts[Callers]._sequencers.values())]

    async with Notebook.options(name="notebook").remote() as notebook:
        program = launch("abandoning.py", RAY_ADDRESS=address)
        program.expect("called")
        while await notebook.state() != ([], [False]):
            await asyncio.sleep(0.02)
        program.process.kill()
        while await notebook.state() != ([], [True]):
            await asyncio.sleep(0.02)


async def test_a_caller_that_dies_leaves_no_rank_and_no_placement_group(launch, address):
    program = launch("meshing.py", RAY_ADDRESS=address)
    _, first, group, second, _ = program.expect("ranks").split()
    ranks = [psutil.Process(int(pid)) for pid in (first, second)]
    program.process.kill()
    await until(lambda: not any(map(is_alive, ranks)) and ray.util.placement_group_table()[group]["state"] == "REMOVED")
