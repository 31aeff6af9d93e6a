"""Recorded answers, where the execution with retries belongs to another process than the scope."""

import asyncio

import pytest
from chaos.probes import all_ports, cut_links, eventually, holdings, inside, kill_9, state_actor
from support import Counter, Flaky, start

import asyncdag
from asyncdag._state import retriers
from asyncdag._state.server import StateServer
from asyncdag._worker import actor_loop


async def count_answers():
    (server,) = [port for port in all_ports() if isinstance(port, StateServer)]
    return sum(len(scope.data.answers.entries) for scope in list(server._scopes.values()))


async def no_answers_are_left():
    return await inside(state_actor(), count_answers) == 0


async def set_lease(seconds):
    retriers._LEASE_SECONDS = seconds


async def set_grace(seconds):
    actor_loop._GRACE_SECONDS = seconds


async def run_a_retrying_graph(worker, counter, key):
    async def node(self):
        count = await counter.add()
        if asyncdag.current().attempt == 0:
            await self.hold(key)
            raise Flaky
        return count

    async with asyncdag.compile(lambda: worker.run.bind(node), retries=1, retry_on=Flaky) as graph:
        return await graph.execute()


@pytest.mark.parametrize("fault", [None, "death", "cut"])
async def test_answers_last_as_long_as_their_execution(a, b, key, fault):
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        call = start(a.apply(run_a_retrying_graph, b, counter, key))
        await b.until(key, "start")
        if fault == "death":
            await kill_9(state_actor())
        elif fault == "cut":
            await inside(state_actor(), cut_links)
        await b.open(key)
        assert [await call, await counter.read()] == [1, 1]
        await eventually(no_answers_are_left)


async def test_answers_and_cached_outputs_go_after_the_death_of_their_executions_process(phoenix, b, key):
    async def no_outputs_are_left():
        return "cached outputs" not in await inside(b, holdings)

    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        call = start(phoenix.apply(run_a_retrying_graph, b, counter, key))
        await b.until(key, "start")
        assert not await no_outputs_are_left()
        await inside(state_actor(), set_lease, 0.01)
        await inside(b, set_grace, 0.01)
        try:
            await kill_9(phoenix)
            with pytest.raises(asyncdag.ActorDiedError):
                await call
            await eventually(no_answers_are_left)
            await eventually(no_outputs_are_left)
        finally:
            await inside(state_actor(), set_lease, retriers._LEASE_SECONDS)
            await inside(b, set_grace, actor_loop._GRACE_SECONDS)


async def test_a_retry_is_refused_once_its_answers_have_lapsed(a, b, key):
    async def lapse():
        (server,) = [port for port in all_ports() if isinstance(port, StateServer)]
        for process in list(server._registry._retriers._links):
            server._hub.loop.call_soon_threadsafe(server._registry.lapse, process)

    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        call = start(a.apply(run_a_retrying_graph, b, counter, key))
        await b.until(key, "start")
        await inside(state_actor(), lapse)
        await eventually(no_answers_are_left)
        await counter.read()  # so that the journal has the lapse
        await kill_9(state_actor())
        await b.open(key)
        with pytest.raises(asyncdag.RecoveryFailed, match="out of reach for too long"):
            await call
        assert await counter.read() == 1


async def test_a_driver_can_retry_in_an_actors_scope(a, b, key):
    async def own_a_scope(self, handed):
        async with asyncdag.open_state() as state:
            self.kept[key] = await state.create("counter", Counter)
            await self.hold(handed)
            return await self.kept[key].read()

    owning = start(a.run(own_a_scope, f"{key} scope"))
    await asyncio.gather(a.until(f"{key} scope", "start"), b.open(key))
    assert await run_a_retrying_graph(b, await a.produced(key), key) == 1
    await a.open(f"{key} scope")
    assert await owning == 1
