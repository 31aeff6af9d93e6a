"""What Ray gives a mesh, and that all of it is given back."""

import asyncio
import gc
import logging
import os
import signal

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import Worker, cancel, settle, start

import asyncdag

from .actors import Rank, eventually, footprint, group_id, groups, has_ended, own_gpu, rank

pytestmark = pytest.mark.usefixtures("on_ray")


async def test_each_rank_has_torchruns_variables_and_its_gpu_is_at_its_local_rank():
    async with asyncdag.mesh(Rank.options(num_gpus=1, num_cpus=0), 3).remote() as mesh:
        seen = await mesh.apply(lambda: (dict(os.environ), ray.get_gpu_ids()))
    for number, (variables, (gpu,)) in enumerate(seen):
        assert [variables[name] for name in ("RANK", "LOCAL_RANK", "ROLE_RANK")] == [str(number)] * 3
        assert [variables[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")] == ["3", "3", "0"]
        assert variables["CUDA_VISIBLE_DEVICES"].split(",")[number] == str(gpu)
    assert len({(one["MASTER_ADDR"], one["MASTER_PORT"], one["CUDA_VISIBLE_DEVICES"]) for one, _ in seen}) == 1


async def test_ranks_that_share_gpus_each_have_their_own_at_their_local_rank():
    async with asyncdag.mesh(Rank.options(num_gpus=0.5, num_cpus=0), 3).remote() as mesh:
        assert len(set(await mesh.apply(own_gpu))) == 2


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


async def test_a_detached_mesh_takes_nothing_from_a_group_that_captures_its_makers_children(key):
    async def start_a_child():
        async with Worker.options(num_cpus=1).remote() as child:  # for which the mesh's own group has no room
            return await child.apply(group_id)

    def make():
        return asyncdag.mesh(Rank.options(name=key, lifetime="detached"), 1).remote().apply(start_a_child)

    group = ray.util.placement_group([{"CPU": 1}])
    capturing = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    async with Worker.options(num_cpus=1, scheduling_strategy=capturing).remote() as maker:
        assert await maker.apply(make) == [None]
    ray.util.remove_placement_group(group)
    await eventually(lambda: group.id.hex() not in groups())
    gone = await footprint(mesh := asyncdag.get_actor(key))
    await asyncdag.stop(mesh)
    await gone()


async def test_ranks_leave_their_lifespans_when_the_only_handle_is_dropped(witness, key):
    async def on_leaving():
        await settle(witness)
        await witness.record(key, "left")

    await asyncdag.mesh(Rank, 2).remote(on_leaving=on_leaving).echo()
    gc.collect()
    await witness.until(key, "left", 2)
    assert await witness.log(key) == ["left"] * 2


@pytest.mark.parametrize(("size", "maker"), [(1, "driver"), (2, "driver"), (2, "actor")])
async def test_ranks_leave_their_lifespans_when_a_handle_that_was_passed_on_is_dropped(witness, key, size, maker):
    async def on_leaving():
        await asyncio.sleep(1)  # Longer than it takes to notice rank 0's death and remove the placement group.
        await witness.record(key, "left")

    def make():
        return asyncdag.mesh(Rank, size).remote(on_leaving=on_leaving)

    mesh = make() if maker == "driver" else await witness.apply(make)
    await witness.apply(lambda it: it.echo(), mesh)
    gone = await footprint(mesh)
    del mesh
    gc.collect()
    await gone()
    assert await witness.log(key) == ["left"] * size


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
