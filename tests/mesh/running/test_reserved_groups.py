"""Meshes in a placement group that the user has reserved."""

import logging
import os
import signal

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import start

import asyncdag

from .actors import Rank, eventually, group_id, groups, has_ended, own_gpu

pytestmark = pytest.mark.usefixtures("on_ray")


@pytest.fixture
def reserve(on_ray):
    made = []
    yield lambda *bundles: made.append(ray.util.placement_group(list(bundles))) or made[-1]
    for group in made:
        ray.util.remove_placement_group(group)


def inside(group, first=-1, **options):
    return Rank.options(
        **{"num_cpus": 0, **options}, scheduling_strategy=PlacementGroupSchedulingStrategy(group, first)
    )


def bundle():
    """Return the index of this rank's bundle, which Ray puts in the names of the resources that it gives."""
    names = ray._private.worker.global_worker.core_worker.resource_ids()
    return next(int(parts[2]) for name in names if len(parts := name.split("_")) == 4)


async def test_two_meshes_share_a_groups_gpus_rank_by_rank_and_leave_the_group_to_its_owner(reserve):
    def pipeline(x):
        return critic.echo.bind(asyncdag.scatter(policy.echo.bind(x)))

    group = reserve({"GPU": 1}, {"GPU": 1})
    before, halves = groups(), asyncdag.mesh(inside(group, num_gpus=0.5), 2)
    async with halves.remote() as policy, halves.remote() as critic, asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) == [1, 1]
        assert [*await policy.apply(group_id), *await critic.apply(group_id)] == [group.id.hex()] * 4
        assert await policy.apply(bundle) == await critic.apply(bundle) == [0, 1]
        gpus = await policy.apply(own_gpu)
        assert await critic.apply(own_gpu) == gpus
        assert len(set(gpus)) == 2
        assert groups() <= before
    async with asyncdag.mesh(inside(group, num_gpus=1), 2).remote() as whole:
        assert await whole.apply(own_gpu) == gpus


async def test_ranks_take_the_bundles_that_they_fit_from_the_given_index_on(reserve):
    group = reserve({"GPU": 1}, {"CPU": 1}, {"GPU": 2}, {"GPU": 1})
    async with asyncdag.mesh(inside(group, 1, num_gpus=1), 3).remote() as mesh:
        assert await mesh.apply(bundle) == [2, 2, 3]


async def test_a_mesh_restarts_in_its_bundles_and_dies_with_the_group(reserve):
    group = reserve({"CPU": 1}, {"CPU": 1})
    mesh = asyncdag.mesh(inside(group, num_cpus=1, max_restarts=-1), 2).remote()
    pids = await mesh.pid()
    os.kill(pids[1], signal.SIGKILL)
    await eventually(lambda: all(map(has_ended, pids)))
    async with asyncdag.compile(lambda: mesh.apply.bind(bundle), retries=1) as graph:
        assert await graph.execute() == [0, 1]
    pids = await mesh.pid()
    ray.util.remove_placement_group(group)
    await eventually(lambda: all(map(has_ended, pids)))
    with pytest.raises(asyncdag.ActorDiedError):
        await mesh.echo()


async def test_killing_a_detached_mesh_frees_its_bundles_and_keeps_the_group(reserve, key):
    group = reserve({"CPU": 1}, {"CPU": 1})
    launcher = asyncdag.mesh(inside(group, num_cpus=1), 2)
    named = launcher.options(name=key, lifetime="detached", get_if_exists=True)
    pids = await named.remote().pid()
    assert await named.remote().pid() == pids
    waiting = start(launcher.remote().apply(bundle))
    asyncdag.kill(asyncdag.get_actor(key))
    assert await waiting == [0, 1]


async def test_a_group_that_is_too_small_is_refused_and_so_is_a_second_strategy(reserve):
    group = reserve({"GPU": 1}, {"GPU": 1})
    for options, text in [
        (inside(group, num_gpus=1), "3 ranks, of 1 GPU each, but from bundle 0 on .* has room for 2"),
        (inside(group, 1, num_gpus=0.5), "from bundle 1 on .* has room for 2"),
        (inside(group, 2), "of no resources each, but from bundle 2 on .* has room for 0"),
        (inside(group, num_gpus=0.5, num_cpus=None), "of 0.5 GPU and 1 CPU each"),
        (inside(group, num_gpus=-1), "cannot be negative"),
    ]:
        with pytest.raises(ValueError, match=text):
            asyncdag.mesh(options, 3).remote()
    with pytest.raises(ValueError, match="'SPREAD' is for a placement group that the mesh makes"):
        asyncdag.mesh(inside(group), 2, strategy="SPREAD")


async def test_nccl_refuses_ranks_that_were_placed_on_one_gpu(reserve):
    ranks = inside(reserve({"GPU": 1}), num_gpus=0.5, runtime_env={"env_vars": {}})
    with pytest.raises(asyncdag.ActorDiedError, match="a different GPU for each rank, but ranks 0 and 1 share GPU"):
        await asyncdag.mesh(ranks, 2, process_group="nccl").remote().echo()


async def test_a_mesh_whose_group_has_no_room_says_so(reserve, caplog):
    mesh = asyncdag.mesh(inside(reserve({"CPU": 100}), num_cpus=1), 2).remote()
    with caplog.at_level(logging.WARNING):
        await eventually(lambda: "cannot place its placement group, of the bundles [{'CPU': 100.0}]" in caplog.text)
    asyncdag.kill(mesh)
