import asyncio

import pytest
from support import Boom, cancel, settle, start

import asyncdag


async def test_an_actor_takes_its_nodes_in_bind_order_execution_by_execution(a, b, key):
    async def step(self, name, x, *after):
        self.board.note(key, (x, name, "start"))
        for _ in range(5 - x):
            await asyncio.sleep(0)
        self.board.note(key, (x, name, "end"))

    def pipeline(x):
        a.run.bind(step, "first", x, b.echo.bind(x))
        a.run.bind(step, "second", x)

    async with asyncdag.compile(pipeline, sequential=True) as graph:
        await asyncio.gather(*map(graph.execute, range(5)))
    assert await a.log(key) == [
        (x, name, event) for x in range(5) for name in ("first", "second") for event in ("start", "end")
    ]


async def test_the_order_holds_across_an_actors_loops(a, key):
    def pipeline(x):
        a.hold.options(concurrency_group="wide").bind(key)
        a.record.options(concurrency_group="pair").bind(key, x)

    async with asyncdag.compile(pipeline, sequential=True) as graph:
        executions = [start(graph.execute(x)) for x in range(2)]
        await a.until(key, "start")
        await settle(a)
        await a.open(key)
        await asyncio.gather(*executions)
    assert await a.log(key) == ["start", "end", 0, "start", "end", 1]


async def test_different_actors_work_on_different_executions_at_once(a, b, key):
    async with asyncdag.compile(lambda x: b.hold.bind(key, a.record.bind(key, x)), sequential=True) as graph:
        executions = [start(graph.execute(x)) for x in range(3)]
        await a.until(key, 2)
        await b.until(key, "start")
        assert await b.log(key) == ["start"]
        await b.open(key)
        assert await asyncio.gather(*executions) == [0, 1, 2]


async def test_cancelling_only_abandons_the_result(a, b, key):
    async with asyncdag.compile(lambda x: b.record.bind(key, a.hold.bind(key, x)), sequential=True) as graph:
        running, queued = start(graph.execute(0)), start(graph.execute(1))
        await a.until(key, "start")
        await cancel(running)
        await cancel(queued)
        await settle(a)
        await a.open(key)
        assert await graph.execute(2) == 2
    assert await a.log(key) == ["start", "end"] * 3
    assert await b.log(key) == [0, 1, 2]


async def test_a_failure_skips_only_the_nodes_that_depend_on_it(a, b, c, key):
    def check(x):
        if x == 0:
            raise Boom
        return x

    def pipeline(x):
        dependent = c.record.bind((key, "dependent"), b.echo.bind(a.apply.bind(check, x)))
        return dependent, c.record.bind(key, x), a.record.bind(key, x)

    async with asyncdag.compile(pipeline, sequential=True) as graph:
        with pytest.raises(Boom):
            await graph.execute(0)
        assert await graph.execute(1) == (1, 1, 1)
    assert await c.log((key, "dependent")) == [1]
    assert await a.log(key) == await c.log(key) == [0, 1]


async def test_an_input_that_does_not_pickle_leaves_no_gap_in_the_order(a):
    async with asyncdag.compile(lambda x: a.echo.bind(x), sequential=True) as graph:
        with pytest.raises(asyncdag.Error):
            await graph.execute(number for number in ())
        assert await graph.execute(1) == 1


async def test_retries_streams_and_pools_are_refused(a, b, key):
    replicas = asyncdag.pool([a, b])
    for pipeline, options in [
        (lambda: a.echo.bind(), {"retries": 1}),
        (lambda: b.collect.bind(a.count.bind(key, 3)), {}),
        (lambda: replicas.echo.bind(), {}),
    ]:
        with pytest.raises(asyncdag.CompileError, match="sequential"):
            await asyncdag.compile(pipeline, sequential=True, **options)
