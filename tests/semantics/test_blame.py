"""An input that kills its actor fails alone, and those that were in flight beside it keep their retries."""

import asyncio
import collections
import os

import pytest
from support import Flaky, collect

import asyncdag

from .helpers import counter, flaky

INNOCENT = list(range(300))
RETRIES = 3
PATIENCE = 150
WORK_SECONDS = 0.03
"""How long an innocent input takes, so that it is still in flight when a poison beside it strikes."""


class Fragile(asyncdag.Actor, max_restarts=-1):
    def __init__(self, witness, key, callers_pid):
        self.witness, self.key, self.callers_pid = witness, key, callers_pid

    async def work(self, item):
        if isinstance(item, str):
            await self._die(item)
        await asyncio.sleep(WORK_SECONDS)
        return item

    async def work_and_fail(self, item):
        """Need every retry for exceptions of this input's own."""
        await self.work(item)
        return await self.witness.run(flaky, (self.key, item), item, RETRIES)

    async def meet(self, item, count):
        """Wait for `count` innocent inputs. The poison "once" lets them be after its first strike."""
        if item != "once" or not await self.witness.log(self.key):
            await self.work(item)
        total = await counter()
        await total.add()
        await total.meet(count)
        return item

    async def _die(self, poison):
        await self.witness.record(self.key, poison)
        if os.getpid() != self.callers_pid:
            os._exit(1)
        asyncdag.kill(asyncdag.current().actor, restart=True)
        await asyncio.Event().wait()


@pytest.fixture
def fragile(a, key):
    return lambda: Fragile.remote(a, key, os.getpid())


async def execute_all(function, inputs, **options):
    async with asyncio.timeout(PATIENCE), asyncdag.compile(function, retries=RETRIES, **options) as graph:
        return await asyncio.gather(*map(graph.execute, inputs), return_exceptions=True)


async def map_all(function, inputs):
    async with asyncio.timeout(PATIENCE), asyncdag.compile(function, retries=RETRIES) as graph:
        return await collect(graph.map(inputs, concurrency=len(inputs), return_exceptions=True))


def kinds(outcomes):
    return collections.Counter(type(outcome).__name__ for outcome in outcomes)


def among_the_innocent(*poisons):
    inputs = list(INNOCENT)
    for number, poison in enumerate(poisons):
        inputs.insert((137 * (number + 1)) % len(inputs), poison)
    return inputs


def assert_only_the_poisons_failed(inputs, outcomes):
    assert kinds(outcomes) == {"int": len(INNOCENT), "ActorDiedError": len(inputs) - len(INNOCENT)}
    assert [outcome for outcome in outcomes if isinstance(outcome, int)] == INNOCENT


async def test_one_poison_among_300_fails_alone_and_is_found_with_few_restarts(a, key, fragile, form):
    workers = asyncdag.pool([fragile(), fragile()])
    await workers.work.broadcast(0)
    inputs = among_the_innocent("poison")
    assert_only_the_poisons_failed(inputs, await execute_all(form(lambda item: workers.work.bind(item)), inputs))
    assert RETRIES < len(await a.log(key)) <= RETRIES + 10  # halving the suspects would take 9


@pytest.mark.parametrize("together", [execute_all, map_all], ids=["executions", "map"])
async def test_several_poisons_fail_and_no_other_input_does(on_local, fragile, form, together):
    worker = fragile()
    inputs = among_the_innocent("arsenic", "belladonna", "cyanide", "digitalis")
    assert_only_the_poisons_failed(inputs, await together(form(lambda item: worker.work.bind(item)), inputs))


async def test_a_poison_fails_alone_in_the_middle_of_a_pipeline(on_local, b, c, fragile, form):
    workers = asyncdag.pool([fragile(), fragile()])
    inputs = among_the_innocent("poison")
    outcomes = await execute_all(form(lambda item: c.echo.bind(workers.work.bind(b.echo.bind(item)))), inputs)
    assert_only_the_poisons_failed(inputs, outcomes)


async def test_a_poison_does_not_fail_the_executions_of_another_graph(on_local, fragile, form):
    worker = fragile()
    poisoned, others = await asyncio.gather(
        execute_all(lambda item: worker.work.bind(item), ["poison"]),
        execute_all(form(lambda item: worker.work.bind(item)), INNOCENT),
    )
    assert (kinds(poisoned), others) == ({"ActorDiedError": 1}, INNOCENT)


async def test_those_beside_a_poison_keep_their_whole_budget(on_local, fragile, form):
    worker = fragile()
    inputs = among_the_innocent("poison")
    outcomes = await execute_all(form(lambda item: worker.work_and_fail.bind(item)), inputs, retry_on=Flaky)
    assert_only_the_poisons_failed(inputs, outcomes)


async def test_a_poison_that_is_alone_runs_once_and_once_more_for_each_retry(on_local, a, key, fragile, form):
    worker = fragile()
    assert kinds(await execute_all(form(lambda item: worker.work.bind(item)), ["poison"])) == {"ActorDiedError": 1}
    assert await a.log(key) == ["poison"] * (1 + RETRIES)


async def test_suspects_that_wait_for_each_other_at_a_barrier_all_finish_after_one_death(on_local, fragile, form):
    worker = fragile()
    inputs = among_the_innocent("once")
    assert await map_all(form(lambda item: worker.meet.bind(item, len(inputs))), inputs) == inputs


@pytest.mark.parametrize("needed", [False, True], ids=["the barrier can open", "the barrier needs the poison"])
async def test_a_poison_is_found_among_suspects_that_wait_at_a_barrier(on_local, fragile, form, needed):
    """Its failure breaks the barrier, so those that still wait there then get `BrokenStateError`."""
    worker = fragile()
    inputs = [*range(6), "poison", *range(6, 12)]
    async with asyncio.timeout(20):
        outcomes = await map_all(form(lambda item: worker.meet.bind(item, 12 + needed)), inputs)
    assert isinstance(outcomes.pop(inputs.index("poison")), asyncdag.ActorDiedError)
    assert set(kinds(outcomes)) <= ({"BrokenStateError"} if needed else {"BrokenStateError", "int"})


class Hesitant(Fragile):
    async def _die(self, poison):
        """At one strike, outlast the time after which a suspect is cleared."""
        if len(await self.witness.log(self.key)) == 2:
            await self.witness.record(self.key, "hesitates")
            await asyncio.sleep(2.5)
        await super()._die(poison)


async def test_a_poison_that_was_cleared_by_mistake_is_suspected_again(on_local, a, key, form):
    worker, inputs = Hesitant.remote(a, key, os.getpid()), ["poison", *range(4)]
    poisoned, *others = await map_all(form(lambda item: worker.meet.bind(item, len(inputs))), inputs)
    assert isinstance(poisoned, asyncdag.ActorDiedError)
    assert kinds(others) == {"BrokenStateError": 4}


async def test_bystanders_that_only_hold_a_value_on_the_actor_keep_their_retries(on_local, a, key, fragile):
    worker, bystanders = fragile(), range(5)
    rounds = RETRIES + 1

    async def pipeline(item):
        node = worker.work.bind(item)
        for round_ in range(rounds):
            await a.hold.bind((key, round_), node)
        return await a.echo.bind(node)

    async with asyncio.timeout(PATIENCE), asyncdag.compile(pipeline, retries=RETRIES) as graph:
        executions = asyncio.gather(*map(graph.execute, bystanders))
        for round_ in range(rounds):
            await a.until((key, round_), "start", len(bystanders))
            with pytest.raises(asyncdag.ActorDiedError):
                await graph.execute("poison")
            await a.open((key, round_))
        assert await executions == list(bystanders)


class Mortal(Fragile, max_restarts=0):
    async def _die(self, poison):
        await asyncio.sleep(WORK_SECONDS / 2)
        asyncdag.kill(asyncdag.current().actor)
        await asyncio.Event().wait()


async def test_a_poison_leaves_some_replicas_that_do_not_restart(on_local, a, key, form):
    workers = asyncdag.pool([Mortal.remote(a, key, os.getpid()) for _ in range(4)])
    async with (
        asyncio.timeout(PATIENCE),
        asyncdag.compile(form(lambda item: workers.work.bind(item)), retries=1) as graph,
    ):
        first, *rest = await asyncio.gather(*map(graph.execute, ["poison", *range(40)]), return_exceptions=True)
        assert isinstance(first, asyncdag.ActorDiedError)
        assert rest == list(range(40))
        assert await graph.execute(1) == 1
