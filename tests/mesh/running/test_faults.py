"""Faults with no process group. A rank that waits for a gate stands for one that is in a collective."""

import asyncio

import pytest
from support import Boom, describe, settle, start

import asyncdag
from asyncdag._runtime.context import CURRENT
from asyncdag._transport import service

from .actors import Rank, rank


def restarting(size=2, restarts=1, **options):
    return asyncdag.mesh(Rank.options(max_restarts=restarts), size, **options)


async def die():
    """End this rank, on either backend."""
    await service.blocking(CURRENT.get().resources.actor.rank.process.ref.kill, True)
    await asyncio.Event().wait()


async def is_all_new(mesh, incarnations):
    return not set(incarnations) & set(await mesh.attribute("incarnation"))


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_death_names_its_rank_and_all_restart_together_for_one_of_max_restarts(witness, key, victim):
    def step():
        return die() if rank() == victim else witness.hold(key)

    async with restarting().remote() as mesh:
        incarnations = await mesh.attribute("incarnation")
        with pytest.raises(asyncdag.ActorDiedError, match=f"rank {victim}"):
            await mesh.apply(step)
        assert await is_all_new(mesh, incarnations)
        with pytest.raises(asyncdag.ActorDiedError, match=f"rank {victim}"):
            await mesh.apply(step)
        with pytest.raises(asyncdag.ActorDiedError):
            await mesh.echo()


async def test_calls_that_wait_out_the_grace_run_after_the_restart_and_the_failed_one_does_not(witness, key):
    async def step():
        if rank() == 1:
            raise Boom
        await witness.hold(key)

    async def awaiting():
        return mesh.record.bind(key, bytearray(2**17))

    async with restarting(grace=0.5).remote() as mesh, asyncdag.compile(awaiting) as graph:
        incarnations = await mesh.attribute("incarnation")
        with pytest.raises(Boom):
            await mesh.apply(step)
        results = await asyncio.gather(graph.execute(), *[mesh.record(key, number) for number in range(3)])
        assert results == [[value] * 2 for value in (bytearray(2**17), 0, 1, 2)]
        assert [len(log) for log in await mesh.log(key)] == [4, 4]
        assert await is_all_new(mesh, incarnations)
    assert (await witness.log(key)).count("start") == 1


async def test_with_no_restart_left_the_death_says_what_led_to_it(witness, key):
    async def step():
        if rank() == 1:
            raise Boom("the cause")
        await witness.hold(key)

    mesh = restarting(restarts=0, grace=0.1).remote()
    with pytest.raises(Boom):
        await mesh.apply(step)
    for _ in range(2):
        with pytest.raises(asyncdag.ActorDiedError, match=r"rank 1 raised .*the cause, and 0\.1 s later"):
            await mesh.echo()


async def test_a_graph_with_retries_gets_past_a_death():
    async def step():
        if rank() == 1 and asyncdag.current().attempt == 0:
            await die()
        return rank()

    async with restarting().remote() as mesh, asyncdag.compile(lambda: mesh.apply.bind(step), retries=1) as graph:
        assert await graph.execute() == [0, 1]


async def test_kill_restarts_all_the_ranks_or_ends_them_all():
    mesh = restarting(restarts=5).remote()
    incarnations = await mesh.attribute("incarnation")
    asyncdag.kill(mesh, restart=True)
    assert await is_all_new(mesh, incarnations)
    asyncdag.kill(mesh)
    with pytest.raises(asyncdag.ActorDiedError, match="killed"):
        await mesh.echo()


@pytest.mark.parametrize("culprit", [0, 1])
async def test_an_init_that_raises_on_one_rank_is_final_and_names_it(culprit):
    def on_init():
        if rank() == culprit:
            raise Boom("no weights")

    mesh = restarting(restarts=5).remote(on_init=on_init)
    with pytest.raises(asyncdag.ActorDiedError, match=f"rank {culprit} raised Boom: no weights") as caught:
        await mesh.echo()
    assert isinstance(caught.value.__cause__, Boom)


@pytest.mark.parametrize("culprit", [0, 1])
async def test_stop_raises_what_leaving_a_ranks_lifespan_raised(culprit):
    def on_leaving():
        if rank() == culprit:
            raise Boom("not saved")

    mesh = restarting().remote(on_leaving=on_leaving)
    with pytest.raises(Boom, match="not saved") as caught:
        await asyncdag.stop(mesh)
    assert f"rank {culprit}" in describe(caught.value)


async def test_a_link_that_is_lost_between_calls_costs_nothing_and_in_a_call_restarts_all(witness, key):
    def cut():
        if rank() == 1:
            for link in list(CURRENT.get().resources.hub.accepted.values()):  # The service thread removes a cut link.
                link.pipe.cut()

    async def cut_later():
        await witness.hold(key)
        cut()
        await witness.record(key, "cut")

    async def begin():
        CURRENT.get().resources.loop.kept = start(cut_later())

    async with restarting().remote() as mesh:
        incarnations = await mesh.attribute("incarnation")
        await mesh.apply(begin)
        await witness.open(key)
        await witness.until(key, "cut", 2)
        await settle(witness)
        assert await mesh.attribute("incarnation") == incarnations
        with pytest.raises(asyncdag.ActorDiedError, match="a link between its ranks was lost"):
            await mesh.apply(cut)
        assert await is_all_new(mesh, incarnations)
