"""A graph's limits and its draining refuse only new work, never the work that it has already taken on."""

import asyncio

import pytest
from support import collect, settle, start

import asyncdag

from .helpers import PATIENCE


@pytest.mark.parametrize("max_waiting", [0, 1, 5])
@pytest.mark.parametrize("maps", [2, 5])
async def test_maps_on_a_graph_with_max_waiting_do_not_shed_each_others_inputs(a, form, max_waiting, maps):
    pipeline = form(lambda item: a.echo.bind(item))
    inputs = [list(range(first, first + 40)) for first in range(0, 100 * maps, 100)]
    async with asyncio.timeout(PATIENCE), asyncdag.compile(pipeline, max_in_flight=2, max_waiting=max_waiting) as graph:
        assert await asyncio.gather(*[collect(graph.map(items, return_exceptions=True)) for items in inputs]) == inputs


async def test_a_map_waits_for_room_where_an_execution_is_refused(a, key, form):
    pipeline = form(lambda item: a.hold.bind(key, item))
    async with asyncio.timeout(PATIENCE), asyncdag.compile(pipeline, max_in_flight=1, max_waiting=0) as graph:
        first = start(graph.execute("first"))
        await a.until(key, "start")
        mapped = start(collect(graph.map(range(5))))
        await settle(a)
        with pytest.raises(asyncdag.OverloadedError):
            await graph.execute("refused")
        await a.open(key)
        assert (await first, await mapped) == ("first", list(range(5)))


@pytest.mark.parametrize("through", ["execute", "tasks", "map", "another graph"])
async def test_draining_admits_the_nested_executions_of_a_graph_that_calls_itself(a, key, through):
    async def relay(depth):
        return await graph.execute(depth)

    async def leaves(depth):
        await a.hold.bind(key)
        if depth == 0:
            return 1
        if through == "tasks":
            return sum(await asyncio.gather(graph.execute(depth - 1), graph.execute(depth - 1)))
        if through == "map":
            return sum(await collect(graph.map([depth - 1] * 2)))
        inner = graph if through == "execute" else other
        return await inner.execute(depth - 1) + await inner.execute(depth - 1)

    async with asyncio.timeout(PATIENCE), asyncdag.compile(leaves) as graph, asyncdag.compile(relay) as other:
        execution = start(graph.execute(3))
        await a.until(key, "start")
        closing = start(graph.aclose(drain=True))
        await settle(a)
        with pytest.raises(asyncdag.GraphClosedError):
            await graph.execute(0)
        await a.open(key)
        assert await execution == 8
        await closing


async def test_draining_refuses_a_task_that_has_outlived_the_execution_that_started_it(a, key):
    stragglers, is_draining = [], asyncio.Event()

    async def straggle():
        await is_draining.wait()
        return await graph.execute("late")

    async def pipeline(role):
        if role == "starter":
            stragglers.append(start(straggle()))
        elif role == "holder":
            await a.hold.bind(key)

    async with asyncio.timeout(PATIENCE), asyncdag.compile(pipeline) as graph:
        await graph.execute("starter")
        holder = start(graph.execute("holder"))
        await a.until(key, "start")
        closing = start(graph.aclose(drain=True))
        await settle(a)
        is_draining.set()
        with pytest.raises(asyncdag.GraphClosedError):
            await stragglers[0]
        await a.open(key)
        await asyncio.gather(holder, closing)
