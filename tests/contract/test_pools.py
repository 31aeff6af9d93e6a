import asyncio

import pytest
from support import Worker, collect, crash, start

import asyncdag


async def occupy(self, witness, key):
    await witness.hold(key)
    return self.name


async def test_a_pool_is_a_handle(a, b, c, key):
    replicas = asyncdag.pool([a, b])
    assert await replicas.add(1) == await replicas.add.remote(1) == 2
    assert (await replicas.where.options(concurrency_group="wide")())[0] == "wide"
    assert await collect(replicas.count(key, 3)) == [0, 1, 2]
    assert await c.apply(lambda passed: passed.whoami(), replicas) in {"a", "b"}
    with pytest.raises(AttributeError, match="ecko"):
        replicas.ecko()
    with pytest.raises(TypeError):
        replicas.add()


async def test_an_execution_uses_one_replica_for_all_of_a_pools_nodes(a, b, c, key):
    replicas = asyncdag.pool([a, b])

    def pipeline():
        first = replicas.whoami.bind()
        return first, replicas.whoami.options(concurrency_group="wide").bind(c.hold.bind(key, first))

    async with asyncdag.compile(pipeline) as graph:
        executions = [start(graph.execute()) for _ in range(10)]
        await c.until(key, "start", 10)
        await c.open(key)
        assert sorted(await asyncio.gather(*executions)) == [("a", "a")] * 5 + [("b", "b")] * 5


async def test_a_call_goes_to_the_least_busy_replica(a, b, c, key):
    replicas = asyncdag.pool([a, b])
    busy = start(replicas.run(occupy, c, key))
    await c.until(key, "start")
    idle = {await replicas.whoami() for _ in range(6)}
    await c.open(key)
    assert idle == {"a", "b"} - {await busy}


async def test_two_pools_in_one_graph_choose_for_themselves(a, b, c):
    first, second = asyncdag.pool([a, b]), asyncdag.pool([b, c])
    async with asyncdag.compile(lambda x: second.add.bind(first.whoami.bind(x), second.whoami.bind())) as graph:
        assert set(await asyncio.gather(*map(graph.execute, range(40)))) <= {"ab", "ac", "bb", "bc"}


def test_a_pool_needs_handles():
    with pytest.raises(ValueError):
        asyncdag.pool([])
    with pytest.raises((TypeError, ValueError)):
        asyncdag.pool(["not a handle"])


async def test_a_pool_passes_over_a_dead_replica(a, c, key):
    victim = Worker.remote("victim")
    replicas = asyncdag.pool([victim, a])
    async with asyncdag.compile(lambda: replicas.run.bind(occupy, c, key)) as graph:
        executions = [start(graph.execute()) for _ in range(2)]
        await c.until(key, "start", 2)
        await crash(victim, restart=False)
        await c.open(key)
        results = await asyncio.gather(*executions, return_exceptions=True)
        assert {type(result) for result in results} == {str, asyncdag.ActorDiedError}
        assert await asyncio.gather(*(graph.execute() for _ in range(6))) == ["a"] * 6
    assert await asyncio.gather(*(replicas.whoami() for _ in range(6))) == ["a"] * 6
    async with asyncdag.compile(lambda: replicas.whoami.bind()) as graph:
        assert await graph.execute() == "a"


async def test_a_retry_runs_all_of_a_dead_replicas_nodes_on_another(a, c, key):
    victim = Worker.remote("victim")
    replicas = asyncdag.pool([victim, a])

    def pipeline():
        first = replicas.whoami.bind()
        return first, replicas.run.options(after=first).bind(occupy, c, key)

    async with asyncdag.compile(pipeline, retries=1) as graph:
        executions = [start(graph.execute()) for _ in range(2)]
        await c.until(key, "start", 2)
        await crash(victim, restart=False)
        await c.open(key)
        assert await asyncio.gather(*executions) == [("a", "a")] * 2


async def test_a_wholly_dead_pool_raises_whatever_the_retries():
    workers = [Worker.remote(), Worker.remote()]
    replicas = asyncdag.pool(workers)
    async with asyncdag.compile(lambda: replicas.whoami.bind(), retries=3) as graph:
        for worker in workers:
            await crash(worker, restart=False)
        for call in (graph.execute, replicas.whoami):
            with pytest.raises(asyncdag.ActorDiedError):
                await call()


async def test_a_pool_is_refused_as_a_replica(a, b):
    inner = asyncdag.pool([a])
    with pytest.raises(TypeError, match=r"is a pool.*asyncdag\.replicas"):
        asyncdag.pool([b, inner])
    with pytest.raises(TypeError, match="is a pool"):
        await asyncdag.replicas(asyncdag.pool([b])).add(inner)
    assert await asyncdag.pool(asyncdag.replicas(inner)).whoami() == "a"
