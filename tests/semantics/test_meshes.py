"""A call that some ranks finished is not retried, unless the mesh has restarted."""

import asyncio
import collections

import pytest
from support import Flaky

import asyncdag

from .helpers import flaky, run


class Trainer(asyncdag.Actor, max_restarts=-1):
    def __init__(self):
        self.steps = collections.Counter()

    async def step(self, key, failing=(), witness=None):
        """With a witness, the ranks that do not fail finish only after the others have raised."""
        is_failing = asyncdag.current_mesh().rank in failing and asyncdag.current().attempt == 0
        if witness and is_failing:
            await witness.record(key, "raising")
        elif witness:
            await witness.until(key, "raising")
            for _ in range(10):
                await witness.echo()
        if is_failing:
            raise Flaky
        self.steps[key] += 1
        return self.steps[key]

    async def step_or_die(self, key, witness):
        if asyncdag.current().attempt == 0 and asyncdag.current_mesh().rank == 1:
            await witness.until(key, "stepped")
            asyncdag.kill(asyncdag.current().actor, restart=True)
            await asyncio.Event().wait()
        self.steps[key] += 1
        await witness.record(key, "stepped")
        return self.steps[key]

    async def count(self, key):
        return self.steps[key]


@pytest.fixture(scope="module")
def trainers(backend):
    return asyncdag.mesh(Trainer, 2).remote()


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("others", ["at once", "later"])
async def test_a_call_that_some_ranks_finish_raises_in_place_of_a_retry(a, trainers, key, form, failing, others):
    with pytest.raises(Flaky):
        await run(form(lambda: trainers.step.bind(key, [failing], a if others == "later" else None)), retries=3)
    assert await trainers.count(key) == [int(rank != failing) for rank in range(2)]


async def test_a_call_that_every_rank_failed_is_retried(trainers, key, form):
    assert await run(form(lambda: trainers.step.bind(key, [0, 1])), retries=1) == [1, 1]


async def test_a_finished_call_does_not_run_again_when_its_reader_is_retried(a, trainers, key, form):
    assert await run(form(lambda: a.run.bind(flaky, key, trainers.step.bind(key))), retries=1) == [1, 1]
    assert await trainers.count(key) == [1, 1]


async def test_a_call_that_some_ranks_finished_is_retried_once_the_mesh_has_restarted(a, trainers, key, form, on_local):
    assert await run(form(lambda: trainers.step_or_die.bind(key, a)), retries=1) == [1, 1]
