"""Sharing a graph, and closing it."""

import asyncio
import gc

import pytest
from support import start

import asyncdag


class Tracked:
    """A constant that notes when a copy of it is freed, on the board of a worker that it was shown to."""

    def watch(self, board, key):
        self.report = lambda: board.note(key, "freed")

    def __del__(self):
        if hasattr(self, "report"):
            self.report()


async def test_an_actor_serves_many_graphs_and_direct_calls_at_once(a):
    graphs = [await asyncdag.compile(lambda x: a.add.bind(x, step)) for step in range(10)]  # noqa: B023
    assert await asyncio.gather(*(graph.execute(100) for graph in graphs), a.add(109)) == list(range(100, 111))
    await graphs[0].aclose()
    assert await graphs[1].execute(1) == 2


async def test_a_graph_and_a_handle_work_from_several_threads_and_loops(a, b):
    async def use(base):
        return await asyncio.gather(*(graph.execute(base + x) for x in range(50)), a.echo(base + 52))

    async with asyncdag.compile(lambda x: b.add.bind(a.add.bind(x)), max_in_flight=8) as graph:
        threads = [asyncio.to_thread(lambda base=base: asyncio.run(use(base))) for base in (100, 200, 300)]
        results = await asyncio.gather(use(0), *threads)
        assert results == [list(range(base + 2, base + 53)) for base in (0, 100, 200, 300)]
        assert await graph.execute(0) == 2


def test_a_graph_outlives_the_loop_that_compiled_it(a):
    async def compile_it():
        return await asyncdag.compile(lambda x: a.add.bind(x))

    graph = asyncio.run(compile_it())
    assert [asyncio.run(graph.execute(x)) for x in range(3)] == [1, 2, 3]
    asyncio.run(graph.aclose())
    with pytest.raises(asyncdag.GraphClosedError):
        asyncio.run(graph.execute(1))


async def test_closing_a_copy_in_another_actor_leaves_the_original_open(a, b, c):
    async def use_and_close(copy):
        result = await copy.execute(1)
        await copy.aclose()
        return result

    async with asyncdag.compile(lambda x: b.add.bind(a.add.bind(x))) as graph:
        assert await c.apply(use_and_close, graph) == 3
        assert await graph.execute(2) == 4


async def test_closing_the_original_leaves_a_copy_open(a, b, c, key):
    async def keep(self, copy):
        self.kept[key] = copy
        return await copy.execute(1)

    async with asyncdag.compile(lambda x: b.add.bind(a.add.bind(x))) as graph:
        assert await c.run(keep, graph) == 3
    assert await c.run(lambda self: self.kept[key].execute(2)) == 4
    await c.run(lambda self: self.kept.pop(key).aclose())


async def test_a_node_can_compile_a_graph(a, b):
    async def nested(other, x):
        async with asyncdag.compile(lambda y: other.add.bind(y, 10)) as inner:
            return await inner.execute(x)

    assert await a.apply(nested, b, 1) == 11


async def test_closing_fails_what_is_in_flight_or_waiting_and_cancels_its_nodes(a, key):
    graph = await asyncdag.compile(lambda: a.hold.bind(key), max_in_flight=1)
    executions = [start(graph.execute()) for _ in range(2)]
    await a.until(key, "start")
    await graph.aclose()
    for execution in (*executions, graph.execute()):
        with pytest.raises(asyncdag.GraphClosedError):
            await execution
    await a.until(key, "cancelled")
    assert await a.log(key) == ["start", "cancelled"]


async def test_closing_fails_an_execution_of_another_thread(a, key):
    async with asyncdag.compile(lambda: a.hold.bind(key)) as graph:
        execution = start(asyncio.to_thread(lambda: asyncio.run(graph.execute())))
        await a.until(key, "start")
    with pytest.raises(asyncdag.GraphClosedError):
        await execution


async def test_closing_can_be_repeated_from_other_tasks_and_actors_keep_their_state(a, key):
    async with asyncdag.compile(lambda x: a.record.bind(key, x)) as graph:
        await graph.execute("kept")
        await asyncio.gather(graph.aclose(), graph.aclose())
    await graph.aclose()
    assert await a.log(key) == ["kept"]


async def test_leaving_the_block_with_an_exception_closes_the_graph(a):
    with pytest.raises(ZeroDivisionError):
        async with asyncdag.compile(lambda: a.echo.bind()) as graph:
            raise ZeroDivisionError
    with pytest.raises(asyncdag.GraphClosedError):
        await graph.execute()


async def test_closing_frees_a_value_that_waits_for_its_reader(a, b, key):
    def make(self):
        value = Tracked()
        value.watch(self.board, key)
        self.board.note(key, "made")
        return value

    def pipeline():
        return a.whoami.bind(a.run.options(copy=False).bind(make), b.hold.bind(key))

    async with asyncdag.compile(pipeline) as graph:
        execution = start(graph.execute())
        await a.until(key, "made")
        await b.until(key, "start")
        assert await a.log(key) == ["made"]
    with pytest.raises(asyncdag.GraphClosedError):
        await execution
    while "freed" not in await a.log(key):
        await a.apply(lambda: gc.collect())
