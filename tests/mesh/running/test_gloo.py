"""Real collectives, and faults while ranks are in them. Gloo's own timeout is half an hour."""

import asyncio
import os
import signal

import pytest
from support import Boom, Worker, describe

import asyncdag

from .actors import Rank, eventually, footprint, has_ended, rank, reduce_at_random

pytestmark = pytest.mark.usefixtures("torch")


def gloo(size, restarts=0, **options):
    return asyncdag.mesh(Rank.options(max_restarts=restarts), size, process_group="gloo", **options)


def barrier():
    import torch

    torch.distributed.barrier()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def test_ten_thousand_all_reduces_from_three_processes_with_cancellations(witness):
    async with gloo(3).remote(on_init=barrier, on_leaving=barrier) as mesh, Worker.remote() as second:
        gone = await footprint(mesh)
        outcomes = await asyncio.gather(
            reduce_at_random(mesh, 0, 3334),
            witness.apply(reduce_at_random, mesh, 1, 3334),
            second.apply(reduce_at_random, mesh, 2, 3334),
        )
    assert all(outcome["right"] >= 3334 and outcome["cancelled"] for outcome in outcomes)
    await gone()


async def test_faults_while_the_others_are_in_a_collective():
    def strike(victim, fault):
        fault() if rank() == victim else barrier()

    def fail():
        raise Boom("on one rank")

    mesh = gloo(3, restarts=3, grace=1).remote()
    for victim, fault, error in [(1, fail, Boom), (2, die, asyncdag.ActorDiedError), (0, die, asyncdag.ActorDiedError)]:
        pids = await mesh.pid()
        with pytest.raises(error) as caught:
            await mesh.apply(strike, victim, fault)
        assert f"rank {victim}" in describe(caught.value)
        if fault is fail:  # the caller has not had to wait for the grace to pass
            assert not any(map(has_ended, pids))
        assert await mesh.all_reduce(1) == [6, 6, 6]
        await eventually(lambda pids=pids: all(map(has_ended, pids)))
    gone = await footprint(mesh)
    with pytest.raises(Boom):
        await mesh.apply(strike, 0, fail)
    with pytest.raises(asyncdag.ActorDiedError, match="rank 0 raised"):
        await mesh.all_reduce(1)
    await gone()


async def test_a_collective_that_was_only_queued_is_never_paired_with_the_next_calls():
    def step(queues):
        import torch

        if rank() == 1:
            raise Boom
        if queues:
            torch.distributed.all_reduce(torch.tensor([1000]), async_op=True)

    async with gloo(2, restarts=1, grace=2).remote() as mesh:
        for queues in (False, True):
            pids = await mesh.pid()
            with pytest.raises(Boom):
                await mesh.apply(step, queues)
            assert await mesh.all_reduce(1) == [3, 3]
            assert (await mesh.pid() != pids) == queues


async def test_an_exception_in_the_last_stage_of_a_pipeline_costs_no_restart():
    def step():
        import torch

        if rank() > 0:
            torch.distributed.recv(torch.ones(1), rank() - 1)
        if rank() == 2:
            raise Boom
        torch.distributed.send(torch.ones(1), rank() + 1)

    async with gloo(3).remote() as mesh:
        with pytest.raises(Boom):
            await mesh.apply(step)
        assert await mesh.all_reduce(1) == [6, 6, 6]


def dying_at_start(folder, victims):
    """In each incarnation, the next of the victims dies while the others are in a collective."""

    def on_init():
        incarnation = len(list(folder.glob("died-*")))
        (folder / f"pid-{os.getpid()}").touch()
        barrier()
        if victims[incarnation : incarnation + 1] == [rank()]:
            (folder / f"died-{incarnation}").touch()
            die()
        barrier()

    return on_init


async def test_deaths_during_start_up_and_during_a_restart_count_once_each(tmp_path):
    async with gloo(2, restarts=2).remote(on_init=dying_at_start(tmp_path, [1, 0])) as mesh:
        assert await mesh.all_reduce(1) == [3, 3]
    pids = [int(path.name.removeprefix("pid-")) for path in tmp_path.glob("pid-*")]
    assert len(pids) == 6
    await eventually(lambda: all(map(has_ended, pids)))


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_death_during_start_up_with_no_restart_left_names_its_rank(tmp_path, victim):
    with pytest.raises(asyncdag.ActorDiedError, match=f"rank {victim}"):
        await gloo(2).remote(on_init=dying_at_start(tmp_path, [victim])).echo()


async def test_an_init_that_raises_while_rank_0_is_in_a_collective_is_heard():
    def on_init():
        if rank() == 1:
            raise Boom("no weights")
        barrier()

    with pytest.raises(asyncdag.ActorDiedError, match="rank 1 raised Boom: no weights"):
        await gloo(2, restarts=1).remote(on_init=on_init).echo()


async def test_ranks_can_start_a_process_group_themselves_from_the_variables():
    def on_init():
        import torch

        torch.distributed.init_process_group("gloo")

    async with asyncdag.mesh(Rank, 2).remote(on_init=on_init) as mesh:
        assert await mesh.all_reduce(1) == [3, 3]
