"""Meshes whose ranks are on several nodes."""

import asyncio
import os
import time

import numpy as np
import pytest
import ray
from mesh.running.actors import Rank, footprint, rank, reduce_at_random
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import asyncdag

from .nodes import add_node, on


def spread(size, **options):
    return asyncdag.mesh(Rank, size, strategy="STRICT_SPREAD", **options)


@pytest.fixture
async def witness(cluster):
    async with on("head").remote() as worker:
        yield worker


def node():
    return ray.get_runtime_context().get_node_id()


async def test_ten_thousand_all_reduces_across_two_nodes_from_three_processes_with_cancellations(cluster):
    pytest.importorskip("torch")
    async with spread(2, process_group="gloo").remote() as mesh, on("left").remote() as a, on("right").remote() as b:
        gone = await footprint(mesh)
        assert len(set(await mesh.apply(node))) == 2
        places = await mesh.apply(lambda: [os.environ[name] for name in ("LOCAL_RANK", "GROUP_RANK")])
        assert places == [["0", "0"], ["0", "1"]]
        outcomes = await asyncio.gather(
            reduce_at_random(mesh, 0, 3334),
            a.apply(reduce_at_random, mesh, 1, 3334),
            b.apply(reduce_at_random, mesh, 2, 3334),
        )
    assert all(outcome["right"] >= 3334 and outcome["cancelled"] for outcome in outcomes)
    await gone()


async def test_a_nodes_ranks_are_consecutive_whatever_the_order_of_the_bundles_and_after_a_restart(cluster):
    def place():
        return [int(os.environ[name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK")], rank(), node()

    group = ray.util.placement_group([{name: 1} for name in ("left", "right", "right", "left")])
    ranks = Rank.options(max_restarts=1, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    async with asyncdag.mesh(ranks, 4).remote() as mesh:
        variables, numbers, nodes = zip(*(places := await mesh.apply(place)), strict=True)
        assert variables == ([0, 0, 0], [1, 0, 1], [2, 1, 0], [3, 1, 1])
        assert numbers == (0, 1, 2, 3)
        assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
        with pytest.raises(asyncdag.ActorDiedError, match="rank 1 is gone"):
            await mesh.apply(lambda: os._exit(1) if rank() == 1 else time.sleep(600))
        assert await mesh.apply(place) == places
    ray.util.remove_placement_group(group)


def bytes_read():
    """Return how much this rank's loop has read from other nodes' links since it first asked."""
    from asyncdag._wire.frames import FrameParser

    counted = vars(FrameParser).get("counted")
    if counted is None:
        counted, parse = [0], FrameParser.parse

        def counting(self):
            counted[0] += len(self.data) + sum(self.counts)
            parse(self)

        FrameParser.counted, FrameParser.parse = counted, counting
    return counted[0]


@pytest.mark.interpreted
async def test_large_values_are_scattered_from_rank_to_rank_and_not_by_way_of_rank_0(cluster):
    def pipeline():
        return second.apply.bind(np.sum, asyncdag.scatter(first.apply.bind(lambda: np.full(2**20, rank() + 1))))

    async with spread(3).remote() as first, spread(3).remote() as second, asyncdag.compile(pipeline) as graph:
        for mesh in (first, second):
            await mesh.apply(bytes_read)
        assert await graph.execute() == [2**20, 2**21, 3 * 2**20]
        assert max([(await mesh.apply(bytes_read))[0] for mesh in (first, second)]) < 2**20
        await first.apply(lambda: np.ones(2**20))
        assert (await first.apply(bytes_read))[0] > 2**23  # so such a detour would have been seen


async def test_the_loss_of_a_node_names_its_rank_and_costs_one_restart(cluster, witness):
    pytest.importorskip("torch")

    async def step():
        import torch

        await witness.record("node loss", "start")
        time.sleep(600) if rank() else torch.distributed.barrier()

    nodes = {one.node_id: one for one in [add_node(cluster, "mortal") for _ in range(3)]}
    ranks = Rank.options(num_cpus=0, resources={"mortal": 1}, max_restarts=1)
    try:
        async with asyncdag.mesh(ranks, 2, process_group="gloo", strategy="STRICT_SPREAD").remote() as mesh:
            _, doomed = await mesh.apply(node)
            call = asyncio.ensure_future(mesh.apply(step))
            await witness.until("node loss", "start", 2)
            await asyncio.to_thread(cluster.remove_node, nodes.pop(doomed), allow_graceful=False)
            with pytest.raises(asyncdag.ActorDiedError, match="rank 1 is gone"):
                await call
            assert await mesh.all_reduce(1) == [3, 3]
    finally:
        for one in nodes.values():
            cluster.remove_node(one)
