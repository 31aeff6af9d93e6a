"""Retries, deaths and pools."""

import asyncio
import collections

import pytest
from support import Counter, Flaky, Starting, Worker, crash, settle, start

import asyncdag

from .helpers import flaky, nothing_left, run

FLAKY = {"retry_on": Flaky}


@pytest.fixture
async def victim():
    worker = Worker.options(max_restarts=-1).remote("victim")
    await worker.echo()
    yield worker
    await nothing_left(worker)


async def note(witness, key, event, *after):
    await witness.record(key, event)
    return event


async def test_only_the_failed_node_runs_again(a, b, key):
    runs = []

    async def pipeline():
        runs.append(1)
        before, beside = a.record.bind(key, "before"), a.hold.bind(key, "beside")
        both = b.echo.bind([b.run.bind(flaky, key, 2, before), beside])
        del before, beside
        await b.until(key, "run", 3)
        await a.open(key)
        return both

    assert await run(pipeline, retries=2, **FLAKY) == ["before", "beside"]
    assert runs == [1]
    assert sorted(await a.log(key)) == ["before", "end", "start"]


async def test_the_budget_is_the_executions(a, key):
    async def pipeline(name):
        await a.run.bind(flaky, (key, name, 1), 1)
        try:
            return await a.run.bind(flaky, (key, name, 2), 1, "second try")
        except Flaky:
            return "spent"

    assert await run(pipeline, "one", retries=1, **FLAKY) == "spent"
    assert await run(pipeline, "two", retries=2, **FLAKY) == "second try"


async def test_a_direct_call_is_not_retried_with_the_execution(a, key):
    async def pipeline():
        await a.run(flaky, key, 1)

    with pytest.raises(Flaky):
        await run(pipeline, retries=3, **FLAKY)


async def test_one_death_spends_one_retry_and_only_what_it_took_runs_again(a, b, victim, key):
    async def pipeline():
        safe = b.apply.bind(note, a, key, "safe")
        first = victim.apply.bind(note, a, key, "first", safe)
        await a.echo.options(after=first).bind()
        second = victim.apply.bind(note, a, key, "second", first)
        del safe, first
        await a.echo.options(after=second).bind()
        unneeded = victim.apply.bind(note, a, key, "unneeded")
        await unneeded
        running = [victim.apply.bind(lambda value: a.hold(key, value), second) for _ in range(3)]
        await a.until(key, "start", 3)
        asyncdag.kill(victim, restart=True)
        await a.until(key, "start", 6)
        await a.open(key)
        return running, b.echo.bind(second), unneeded

    assert await run(pipeline, retries=1) == (["second"] * 3, "second", "unneeded")
    counts = collections.Counter(await a.log(key))
    assert [counts[name] for name in ("safe", "first", "second", "unneeded")] == [1, 2, 2, 1]


async def test_a_value_that_died_while_it_was_held_is_rebuilt_or_raises(a, victim):
    async def pipeline(deaths):
        node = victim.add.bind(victim.echo.bind(0))
        for _ in range(deaths):
            await a.echo.bind(node)
            await crash(victim, restart=True)
        try:
            return await a.add.bind(node)
        except asyncdag.ActorDiedError:
            return "lost"

    assert await run(pipeline, 1) == "lost"
    assert await run(pipeline, 1, retries=1) == 2
    assert await run(pipeline, 2, retries=1) == "lost"


async def test_a_death_that_takes_nothing_needed_fails_nothing(a, victim):
    async def pipeline():
        node = victim.echo.bind(1)
        await node
        await crash(victim, restart=True)
        return await node, victim.echo.options(after=node).bind(2)

    assert await run(pipeline) == (1, 2)


async def test_a_long_chain_is_rebuilt_without_recursion(victim):
    async def pipeline():
        node = victim.echo.bind(0)
        for _ in range(1200):
            await node
            node = victim.add.bind(node)
        await node
        await crash(victim, restart=True)
        return victim.add.bind(node)

    assert await run(pipeline, retries=1) == 1201


async def test_a_value_made_from_a_stream_is_rebuilt_from_a_new_run_of_it(a, b, victim, key):
    async def first_three(stream):
        return [await anext(stream) for _ in range(3)]

    async def pipeline():
        stream = a.count.bind(key)
        node = victim.apply.bind(first_three, stream)
        await node
        del stream
        await a.until(key, "closed")
        await crash(victim, restart=True)
        return b.echo.bind(node)

    assert await run(pipeline, retries=1) == [0, 1, 2]


async def test_calls_to_remote_objects_take_effect_once(a, key):
    async def bump(self, name):
        counter = await asyncdag.current_state().get("counter")
        return flaky(self, (key, name), 1, await counter.add())

    async def pipeline():
        counter = await asyncdag.current_state().create("counter", Counter)
        return [await a.run.bind(bump, name) for name in range(3)], await counter.read()

    assert await run(pipeline, retries=3, **FLAKY) == ([1, 2, 3], 3)


async def test_an_executions_nodes_on_a_pool_share_a_replica_even_while_it_starts(a, key):
    replicas = asyncdag.pool(Starting.remote(name, a, key) for name in "xy")

    async def pipeline():
        first, second = replicas.whoami.bind(), replicas.whoami.options(concurrency_group="wide").bind()
        return {await first, await second, await replicas.whoami.bind(first)}

    async with asyncdag.compile(pipeline) as graph:
        both = asyncio.gather(graph.execute(), graph.execute())
        await settle(a)  # both choose before either replica serves, or they would prefer that one
        await a.open(key)
        assert await both in ([{"x"}, {"y"}], [{"y"}, {"x"}])


@pytest.mark.parametrize("size", [6, 99])
@pytest.mark.parametrize("form", ["fixed", "one stretch", "late reader"])
async def test_spread_nodes_pick_their_own_replicas(a, b, c, form, size):
    whoami = asyncdag.pool([a, b, c]).whoami.options(spread=True)

    def fixed():
        return a.echo.bind([whoami.bind() for _ in range(size)])

    async def awaiting():
        if form == "one stretch":
            return fixed()
        nodes = [whoami.bind() for _ in range(size)]
        names = await asyncdag.resolve(nodes)
        assert await a.echo.bind(nodes) == names
        return names

    counts = collections.Counter(await run(fixed if form == "fixed" else awaiting))
    assert sorted(counts) == ["a", "b", "c"]
    assert max(counts.values()) - min(counts.values()) <= size // 20 * 2


async def test_spread_nodes_avoid_a_busy_replica(a, b, c, key):
    replicas = asyncdag.pool([a, b])
    whoami = replicas.whoami.options(spread=True)
    calls = [start(asyncdag.pool([a]).hold(key)) for _ in range(4)]
    await a.until(key, "start", 4)
    assert await run(lambda: [whoami.bind() for _ in range(3)]) == ["b"] * 3
    await a.open(key)
    await asyncio.gather(*calls)


async def test_the_nodes_of_a_replica_that_dies_go_to_another(a, b, key):
    doomed = Worker.remote("doomed")
    await doomed.echo()
    replicas = asyncdag.pool([doomed, b])

    async def work(self):
        await a.record(key, "start")
        await a.hold((key, self.name))
        return self.name

    async def pipeline():
        names = a.echo.bind([replicas.run.options(spread=True).bind(work) for _ in range(4)])
        # Each replica is sent two nodes, but the second moves to the other replica if its own is slow to start it.
        await a.until(key, "start", 4)
        await a.until((key, "doomed"), "start")
        asyncdag.kill(doomed)
        await a.until((key, "b"), "start", 4)
        await a.open((key, "b"))
        return names

    assert await run(pipeline, retries=1) == ["b"] * 4
    assert (await a.log((key, "b"))).count("start") == 4


async def test_an_execution_leaves_a_replica_that_has_stopped_only_by_a_retry(a):
    async def pipeline():
        workers = {name: Worker.remote(name) for name in "xy"}
        replicas = asyncdag.pool(workers.values())
        first = replicas.whoami.bind()
        await asyncdag.stop(workers[await first])
        return {await a.echo.bind(first), await replicas.whoami.bind()}

    assert await run(pipeline, retries=1) == {"x", "y"}
    with pytest.raises(asyncdag.ActorDiedError, match="stopped"):
        await run(pipeline)


@pytest.mark.parametrize("reader", ["one node", "a node beside it"])
async def test_without_retries_a_node_that_a_stopping_replica_refuses_leaves_its_readers_sound(a, b, c, key, reader):
    stopping = Worker.remote("stopping")
    replicas = asyncdag.pool([stopping, b])
    await asyncio.gather(stopping.echo(), b.echo())

    async def pipeline(refused):
        held = a.echo.bind("held ")
        await held
        name = replicas.whoami.options(spread=True).bind()
        passed = a.echo.bind(name)
        if reader == "one node":
            result = c.add.bind(held, passed)
            del held
            return await result
        beside = c.record.bind((key, refused), "held ")
        c.echo.bind(passed)
        return beside, passed

    async with asyncdag.compile(pipeline) as graph:
        for _ in range(2):
            await graph.execute(False)
        call = start(stopping.hold(key))
        await stopping.until(key, "start")
        stop = start(asyncdag.stop(stopping))
        while not await stopping._target.ref.ask(
            lambda process: asyncio.sleep(0, process.loops[None].resources.stopping)
        ):
            pass
        (outcome,) = await asyncio.gather(graph.execute(True), return_exceptions=True)
        asyncdag.kill(stopping)
        await asyncio.gather(call, stop, return_exceptions=True)
    if reader == "one node":
        assert outcome == "held b"
    else:
        assert outcome == ("held ", "b") or isinstance(outcome, asyncdag.ActorDiedError)
        assert len(await c.log((key, True))) <= 1
