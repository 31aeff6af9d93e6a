"""Actors that call others, open scopes, and die."""

import asyncio

import psutil
import pytest
from chaos.probes import eventually, has_ended, holdings, inside, kill_9, pid, state_actor
from support import Counter, start

import asyncdag


async def use_state():
    counter = await asyncdag.current_state().create("counter", Counter, exist_ok=True)
    return await counter.add()


async def test_a_caller_that_dies_has_its_work_cancelled_and_its_graphs_and_scopes_freed(a, b, phoenix, key):
    async def work():
        def pipeline():
            return b.hold.bind(key, a.apply.bind(use_state)), b.collect.bind(a.generate.bind(stall))

        async with asyncdag.compile(pipeline) as graph, asyncdag.open_state():
            await graph.execute()

    async def stall(self):
        yield await self.hold(key)

    async def graphs():
        return [(await inside(worker, holdings)).get("graphs", 0) for worker in (a, b)]

    call = start(phoenix.apply(work))
    await asyncio.gather(a.until(key, "start"), b.until(key, "start"))
    owner, during = await phoenix.process(), await graphs()
    process = psutil.Process(await inside(state_actor(owner), pid))
    await kill_9(phoenix)
    with pytest.raises(asyncdag.ActorDiedError):
        await call
    await asyncio.gather(a.until(key, "cancelled"), b.until(key, "cancelled"))
    assert all(after < before for after, before in zip(await graphs(), during, strict=True))
    await eventually(lambda: has_ended(process))


async def test_a_dead_owners_proxy_raises_instead_of_waiting(a, phoenix, key):
    async def lend(self):
        async with asyncdag.open_state() as state:
            await a.record(key, await state.create("counter", Counter))
            await a.record(key, "lent")
            await self.hold(key)

    call = start(phoenix.run(lend))
    await a.until(key, "lent")
    counter, _ = await a.log(key)
    waiting = start(counter.reach(2))
    assert await counter.add() == 1
    await kill_9(phoenix)
    with pytest.raises(KeyError, match="closed"):
        await waiting
    with pytest.raises(asyncdag.ActorDiedError):
        await call


async def in_a_node(a, b):
    async with asyncdag.compile(lambda: a.apply.bind(use_state)) as graph:
        return await graph.execute()


async def in_a_nested_call(a, b):
    return await a.apply(lambda: b.apply(use_state))


async def through_ray(a, b):
    return await a.apply.remote(use_state)


async def through_a_scope_that_was_passed(a, b):
    async def use(state):
        return await (await state.create("counter", Counter)).add()

    return await a.apply(use, asyncdag.current_state())


@pytest.mark.parametrize("use", [in_a_node, in_a_nested_call, through_ray, through_a_scope_that_was_passed])
async def test_the_state_actor_starts_on_first_use(a, b, phoenix, use):
    async def own(owner):
        async with asyncdag.open_state() as state:
            async with asyncdag.compile(lambda: b.echo.bind(a.echo.bind(1)), retries=1) as graph:
                assert await graph.execute() == await a.apply(lambda: b.echo(1)) == 1
            with pytest.raises(ValueError, match="Failed to look up"):
                await asyncio.to_thread(state_actor, owner)
            answer = await use(a, b)
            await asyncio.to_thread(state_actor, owner)
            return answer, await (await state.get("counter")).read()

    assert await phoenix.apply(own, await phoenix.process()) == (1, 1)
    asyncdag.kill(phoenix, restart=True)  # its next incarnation has no state actor
