import asyncio
import pickle

import pytest
from support import SEED, Counter, Worker, collect, crash, start

import asyncdag


async def test_a_death_fails_what_needs_the_actor_and_nothing_else(a, b, key):
    victim = Worker.options(max_restarts=1).remote()
    graph = await asyncdag.compile(lambda: (a.echo.bind(victim.hold.bind(key)), b.hold.bind(key)))
    stream = victim.count((key, "stream"))
    await anext(stream)
    doomed = [start(graph.execute()), start(victim.hold.options(concurrency_group="wide")(key))]
    bystander = start(a.hold(key, "unharmed"))
    await victim.until(key, "start", 2)
    await b.until(key, "start")
    asyncdag.kill(victim)
    for call in (*doomed, collect(stream), graph.execute(), victim.echo()):
        with pytest.raises(asyncdag.ActorDiedError, match="Worker") as caught:
            await call
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(asyncdag.ActorDiedError):
        await asyncdag.compile(lambda: victim.echo.bind())
    await b.until(key, "cancelled")
    await a.open(key)
    assert await bystander == "unharmed"
    await graph.aclose()
    asyncdag.kill(victim)


async def test_a_death_fails_an_execution_that_has_yet_to_reach_the_actor(a, key):
    victim = Worker.remote()
    async with asyncdag.compile(lambda: a.echo.bind(victim.echo.bind(a.hold.bind(key))), retries=2) as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
        # With no restarts left, asking for one changes nothing.
        asyncdag.kill(victim, restart=True)
        with pytest.raises(asyncdag.ActorDiedError):
            await execution


async def test_graphs_and_handles_attach_to_a_restarted_actor(a, b, key):
    victim = Worker.options(max_restarts=2).remote("phoenix", seed=7)

    def pipeline(x):
        return b.add.bind(victim.add.options(concurrency_group="pair").bind(victim.add.bind(a.add.bind(x))))

    async with asyncdag.compile(pipeline) as graph, asyncdag.compile(pipeline, sequential=True) as in_order:
        for _ in range(2):
            await victim.record(key, "forgotten")
            assert await graph.execute(0) == await in_order.execute(0) == 4
            await crash(victim, restart=True)
            assert await victim.log(key) == []
            assert await asyncio.gather(graph.execute(1), in_order.execute(1)) == [5, 5]
            assert await victim.apply(lambda: SEED.get()) == 7
            assert await a.apply(lambda other: other.whoami(), victim) == "phoenix"
        await crash(victim, restart=True)
        with pytest.raises(asyncdag.ActorDiedError):
            await graph.execute(2)


async def test_without_retries_a_node_runs_at_most_once(a, key):
    victim = Worker.options(max_restarts=1).remote()
    async with asyncdag.compile(lambda: victim.hold.bind(key, a.record.bind(key, "ran"))) as graph:
        execution = start(graph.execute())
        await victim.until(key, "start")
        await crash(victim, restart=True)
        with pytest.raises(asyncdag.ActorDiedError):
            await execution
        assert await victim.log(key) == []
    assert await a.log(key) == ["ran"]


async def test_a_retry_after_a_death_spares_finished_nodes_on_survivors(a, b, key):
    victim = Worker.options(max_restarts=1).remote()

    def pipeline(x):
        held = victim.hold.bind(key, a.record.bind(key, x))
        return b.record.bind(key, held), victim.apply.bind(lambda _: asyncdag.current().attempt, held)

    async with asyncdag.compile(pipeline, retries=1) as graph:
        execution = start(graph.execute("x"))
        await victim.until(key, "start")
        await crash(victim, restart=True)
        await victim.open(key)
        assert await execution == ("x", 1)
    assert await a.log(key) == await b.log(key) == ["x"]


async def test_a_state_call_takes_effect_once_across_a_death(key):
    victim = Worker.options(max_restarts=1).remote()

    async def add_and_hold(self):
        counter = await asyncdag.current_state().create("counter", Counter)
        return await self.hold(key, await counter.add(5))

    async with asyncdag.compile(lambda: victim.run.bind(add_and_hold), retries=1) as graph, asyncdag.open_state() as s:
        execution = start(graph.execute())
        await victim.until(key, "start")
        await crash(victim, restart=True)
        await victim.open(key)
        assert await execution == await (await s.get("counter")).read() == 5


async def test_a_reduced_stream_starts_over_when_its_producer_dies(a, key):
    victim = Worker.options(max_restarts=1).remote()

    async def two(self):
        yield 1
        yield await self.hold(key, 2)

    async with asyncdag.compile(lambda: a.collect.bind(victim.generate.bind(two)), retries=1) as graph:
        execution = start(graph.execute())
        await victim.until(key, "start")
        await crash(victim, restart=True)
        await victim.open(key)
        assert await execution == [1, 2]


async def test_a_callers_death_cancels_its_calls(a, key):
    victim = Worker.remote()
    call = start(victim.apply(lambda other: other.hold(key), a))
    await a.until(key, "start")
    asyncdag.kill(victim)
    with pytest.raises(asyncdag.ActorDiedError):
        await call
    await a.until(key, "cancelled")
