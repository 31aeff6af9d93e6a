"""Listing a Ray's actors, and saying why one has no room. This also tests `private.Gcs`."""

import asyncio

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import asyncdag
from asyncdag._api.inventory import current_inventory
from asyncdag._backends.ray import private

pytestmark = pytest.mark.usefixtures("embedded")


class Worker(asyncdag.Actor):
    async def echo(self):
        pass


async def reason_for(handle, name):
    """Return why the actor with this name is unplaced, once Ray knows. Then kill the actor."""
    try:
        while not (found := [one for one in (await asyncdag.snapshot()).actors if one.name == name and one.reason]):
            await asyncio.sleep(0.05)
        return found[0].reason
    finally:
        asyncdag.kill(handle)


async def test_each_reason_for_having_no_room_is_told_apart(key):
    cpus = ray.cluster_resources()["CPU"]
    group = ray.util.placement_group([{"CPU": cpus}])
    try:
        while ray.available_resources().get("CPU"):
            await asyncio.sleep(0.05)
        late = PlacementGroupSchedulingStrategy(ray.util.placement_group([{"GPU": 1, "CPU": 1}]))
        handles = [
            Worker.options(name=f"{key}0", num_cpus=1).remote(),
            Worker.options(name=f"{key}1", label_selector={"zone": "moon"}).remote(),
            Worker.options(name=f"{key}2", num_cpus=1, scheduling_strategy=late).remote(),
            asyncdag.mesh(Worker.options(name=f"{key}3", num_cpus=0, num_gpus=1), 2).remote(),
            Worker.options(name=f"{key}4", num_cpus=1, **current_inventory().backend.nearby()).remote(),
        ]
        busy, labelled, grouped, mesh, near = [await reason_for(one, f"{key}{n}") for n, one in enumerate(handles)]
        ray.util.remove_placement_group(late.placement_group)
    finally:
        ray.util.remove_placement_group(group)
    assert busy == near == "it asks for 1 CPU, and no node has that much free"
    assert labelled.startswith("it asks for a node with the labels {'zone': 'moon'}")
    assert grouped.startswith("the cluster cannot place its placement group, of the bundles")
    assert mesh.startswith("the cluster cannot place its 2 ranks, of 1 GPU each")


async def test_an_actor_is_found_again_after_a_restart_and_leaves_no_address_when_it_is_dropped(key):
    worker = Worker.options(name=key, max_restarts=1).remote()
    await worker.echo()
    asyncdag.kill(worker, restart=True)
    await worker.echo()
    (actor,) = [one for one in (await asyncdag.snapshot(timeout=60)).actors if one.name == key]
    assert (actor.state, actor.restarts) == ("running", 1)
    assert private.get_for_job(f"address {actor.id}", actor.id)
    del worker
    while private.get_for_job(f"address {actor.id}", actor.id):
        await asyncio.sleep(0.05)


class Maker(asyncdag.Actor):
    async def make_pool(self, replica):
        self.pool = asyncdag.pool([replica])


async def test_the_pools_of_a_process_that_was_killed_are_no_longer_shown(key):
    async def until_in_pools(count):
        while True:
            actors = (await asyncdag.snapshot(address, timeout=60)).actors
            if [len(actor.pools) for actor in actors if actor.name == key] == [count]:
                return
            await asyncio.sleep(0.05)

    maker, address = Maker.remote(), ray.get_runtime_context().gcs_address  # An address, as the command has.
    async with Worker.options(name=key).remote() as replica:
        await maker.make_pool(replica)
        await until_in_pools(1)
        asyncdag.kill(maker)
        await until_in_pools(0)
