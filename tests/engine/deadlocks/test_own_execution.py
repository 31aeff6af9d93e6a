"""Draining a graph, or removing a replica, from inside an execution that this would wait for."""

import pytest
from support import Worker, start

import asyncdag


@pytest.fixture(scope="module")
def workers(backend):
    return {name: Worker.remote(name) for name in "ab"}


@pytest.fixture
def pool(workers):
    return asyncdag.pool(workers.values())


async def states(pool):
    return [record.state for record in await asyncdag.replicas(pool).statistics()]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("asker", ["remove", "replace"])
async def test_removing_the_chosen_replica_raises_and_changes_nothing(pool, workers, asker, nested):
    async def change(name):
        await getattr(asyncdag.replicas(pool), asker)(workers[name] if asker == "remove" else lambda: Worker.remote())

    async def function():
        name = await pool.whoami.bind()
        await (inner.execute(name) if nested else change(name))

    async with await asyncdag.compile(change) as inner, await asyncdag.compile(function) as graph:
        with pytest.raises(asyncdag.Error, match=f"{asker} was awaited inside an execution of function that has"):
            await graph.execute()
    assert sorted(await pool.whoami.broadcast()) == ["a", "b"]


async def test_an_execution_may_remove_a_replica_that_it_has_not_chosen(pool, workers):
    async def function():
        name = await pool.whoami.bind()
        await asyncdag.replicas(pool).remove(workers["a" if name == "b" else "b"])
        return name

    async with await asyncdag.compile(function) as graph:
        name = await graph.execute()
    assert await pool.whoami.broadcast() == [name]


async def test_an_execution_may_leave_the_removal_of_its_replica_to_a_task(pool, workers):
    removals = []

    async def function():
        name = await pool.whoami.bind()
        removals.append(start(asyncdag.replicas(pool).remove(workers[name])))
        return name, await states(pool)

    async with await asyncdag.compile(function) as graph:
        name, during = await graph.execute()
    await removals[0]
    assert "draining" in during
    assert await pool.whoami.broadcast() == ["a" if name == "b" else "b"]


@pytest.mark.parametrize("nested", [False, True])
async def test_draining_a_graph_from_its_function_raises_and_leaves_it_open(nested):
    async def drain():
        await graph.aclose(drain=True)

    async def function(drains):
        if drains:
            await (inner.execute() if nested else drain())
        return "open"

    async with await asyncdag.compile(drain) as inner, await asyncdag.compile(function) as graph:
        with pytest.raises(asyncdag.Error, match=r"aclose\(drain=True\) was awaited inside an execution of function"):
            await graph.execute(True)
        assert await graph.execute(False) == "open"


async def test_draining_a_graph_from_its_node_raises(workers):
    async def call(self):
        me = asyncdag.current().actor
        async with await asyncdag.compile(lambda function: me.run.bind(function)) as self.kept["graph"]:
            await self.kept["graph"].execute(lambda self: self.kept["graph"].aclose(drain=True))

    with pytest.raises(asyncdag.Error, match="would wait for that execution to end"):
        await workers["a"].run(call)


async def test_an_execution_may_drain_another_graph_and_leave_its_own_to_a_task(workers):
    drains = []

    async def function():
        await another.aclose(drain=True)
        drains.append(start(graph.aclose(drain=True)))
        return await workers["a"].echo.bind("finished")

    another, graph = await asyncdag.compile(function), await asyncdag.compile(function)
    assert await graph.execute() == "finished"
    await drains[0]
    for closed in (another, graph):
        with pytest.raises(asyncdag.GraphClosedError):
            await closed.execute()
