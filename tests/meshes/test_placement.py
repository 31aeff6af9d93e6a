"""What Ray gives a mesh, and that all of it is given back."""

import asyncio
import gc
import logging
import os
import signal

import pytest
import ray
from support import Worker, cancel, settle, start

import asyncdag

from .actors import Rank, eventually, footprint, groups, has_ended, rank

pytestmark = pytest.mark.usefixtures("on_ray")


async def test_each_rank_has_torchruns_variables_and_its_gpu_is_at_its_local_rank():
    async with asyncdag.mesh(Rank.options(num_gpus=1, num_cpus=0), 3).remote() as mesh:
        seen = await mesh.apply(lambda: (dict(os.environ), ray.get_gpu_ids()))
    for number, (variables, (gpu,)) in enumerate(seen):
        assert [variables[name] for name in ("RANK", "LOCAL_RANK", "ROLE_RANK")] == [str(number)] * 3
        assert [variables[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")] == ["3", "3", "0"]
        assert variables["CUDA_VISIBLE_DEVICES"].split(",")[number] == str(gpu)
    assert len({(one["MASTER_ADDR"], one["MASTER_PORT"], one["CUDA_VISIBLE_DEVICES"]) for one, _ in seen}) == 1


@pytest.mark.parametrize("ending", ["stop", "kill", "drop", "death", "exit 0", "exit 1", "stop elsewhere"])
async def test_nothing_is_left(witness, ending):
    mesh = asyncdag.mesh(Rank.options(max_restarts=0 if ending == "death" else 1), 2).remote()
    gone = await footprint(mesh)
    if ending == "stop":
        await asyncdag.stop(mesh)
    elif ending == "kill":
        asyncdag.kill(mesh)
    elif ending == "drop":
        del mesh
        gc.collect()
    elif ending == "death":
        os.kill((await mesh.pid())[1], signal.SIGKILL)
    elif ending.startswith("exit"):
        with pytest.raises(asyncdag.ActorDiedError, match=f"rank {ending[-1]} has exited"):
            await mesh.apply(lambda: rank() == int(ending[-1]) and ray.actor.exit_actor())
    else:
        await witness.apply(asyncdag.stop, mesh)
    await gone()


async def test_a_caller_that_comes_after_the_death_is_told_which_rank_died(witness):
    mesh = asyncdag.mesh(Rank, 2).remote()
    pids = await witness.apply(lambda it: it.pid(), mesh)
    os.kill(pids[1], signal.SIGKILL)
    await eventually(lambda: has_ended(pids[0]))
    with pytest.raises(asyncdag.ActorDiedError, match="rank 1 is gone"):
        await mesh.echo()


async def test_nothing_is_left_when_the_actor_that_made_it_is_killed():
    def make(self):
        self.mesh = asyncdag.mesh(Rank.options(max_restarts=-1), 2).remote()
        return self.mesh, os.getpid()

    maker = Worker.remote()
    mesh, pid = await maker.run(make)
    gone = await footprint(mesh)
    os.kill(pid, signal.SIGKILL)
    await gone()
    await eventually(lambda: not [a for a in ray._private.state.actors().values() if is_live_keeper(a)])


def is_live_keeper(actor):
    return actor["ActorClassName"] == "_Keeper" and actor["State"] != "DEAD"


async def test_a_detached_mesh_outlives_its_maker(key):
    def make():
        return asyncdag.mesh(Rank.options(name=key, lifetime="detached"), 2).remote().echo(1)

    async with Worker.remote() as maker:
        assert await maker.apply(make) == [1, 1]
    mesh = asyncdag.get_actor(key)
    gone = await footprint(mesh)
    asyncdag.kill(mesh)
    await gone()


async def test_ranks_leave_their_lifespans_when_the_only_handle_is_dropped(witness, key):
    async def on_leaving():
        await settle(witness)
        await witness.record(key, "left")

    await asyncdag.mesh(Rank, 2).remote(on_leaving=on_leaving).echo()
    gc.collect()
    await witness.until(key, "left", 2)
    assert await witness.log(key) == ["left"] * 2


async def test_a_bad_option_is_refused_before_ray_is_asked_for_room():
    before = set(ray.util.placement_group_table())
    with pytest.raises(ValueError, match="cannot be negative"):
        asyncdag.mesh(Rank.options(num_cpus=-1), 2).remote()
    assert set(ray.util.placement_group_table()) == before


async def test_a_taken_name_leaves_no_placement_group(key):
    async with Worker.options(name=key).remote():
        before = groups()
        with pytest.raises(ValueError, match="already taken"):
            asyncdag.mesh(Rank.options(name=key), 2).remote()
        assert groups() <= before


async def test_a_mesh_with_no_room_says_so_and_starts_when_there_is(caplog):
    async def pipeline():
        return second.echo.bind(1)

    needy = asyncdag.mesh(Rank.options(num_cpus=0, num_gpus=2), 2)
    first = needy.remote()
    await first.echo()
    second = needy.remote()
    text = "waiting for room: the cluster cannot place its 2 ranks, of 2 GPU each"
    async with asyncdag.compile(pipeline) as graph:
        running = start(graph.execute())
        with caplog.at_level(logging.WARNING):
            await eventually(lambda: text in caplog.text)
        assert text in (await graph.pending())[0].state
        await asyncdag.stop(first)
        assert await running == [1, 1]


async def test_giving_up_on_a_mesh_with_no_room_leaves_nothing():
    before = groups()
    mesh = asyncdag.mesh(Rank.options(num_cpus=100), 2).remote()
    waiting = start(mesh.echo())
    await asyncio.sleep(0)
    await cancel(waiting)
    asyncdag.kill(mesh)
    assert groups() <= before
