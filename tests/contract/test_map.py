import itertools

import pytest
from support import Boom, collect, settle, start

import asyncdag


async def aiterate(items):
    for item in items:
        yield item


@pytest.fixture
async def divide(a):
    async with asyncdag.compile(lambda x: a.apply.bind(lambda x: 12 // x, x)) as graph:
        yield graph


@pytest.fixture
async def gated(a, key):
    """Input `x` waits at the gate `(key, x)`."""
    async with asyncdag.compile(lambda x: a.run.bind(lambda self, x: self.hold((key, x), x), x)) as graph:
        yield graph


@pytest.mark.parametrize("kind", [list, iter, aiterate])
async def test_map_runs_over_sync_and_async_iterables(a, kind):
    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        assert await collect(graph.map(kind(range(500)))) == list(range(500))
        assert await collect(graph.map(kind([(1, 2)]))) == [(1, 2)]
        assert await collect(graph.map(kind([]))) == []


async def test_map_keeps_the_order_of_its_inputs(a, gated, key):
    results = start(collect(gated.map(range(3))))
    for x in (2, 1, 0):
        await a.open((key, x))
        await a.until((key, x), "end")
    assert await results == [0, 1, 2]


async def test_an_unordered_map_gives_results_as_they_finish(a, gated, key):
    async with gated.map(range(3), ordered=False) as results:
        for x in (2, 0, 1):
            await a.open((key, x))
            assert await anext(results) == x


@pytest.mark.parametrize("ordered", [True, False])
async def test_map_takes_inputs_only_as_results_are_read(a, ordered):
    numbers = itertools.count()
    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        async with graph.map(numbers, concurrency=4, ordered=ordered) as results:
            for _ in range(10):
                await anext(results)
            await settle(a)
        assert next(numbers) <= 10 + 4 + 1


async def test_concurrency_limits_the_executions_in_flight(a, key):
    async with asyncdag.compile(lambda x: a.hold.bind(key, x)) as graph:
        results = start(collect(graph.map(range(10), concurrency=3)))
        await a.until(key, "start", 3)
        await settle(a)
        assert await a.log(key) == ["start"] * 3
        await a.open(key)
        assert await results == list(range(10))


async def test_a_result_does_not_wait_for_the_next_input(b, divide, key):
    async def inputs():
        yield 1
        yield await b.hold(key, 2)

    async with divide.map(inputs()) as results:
        assert await anext(results) == 12
        await b.open(key)
        assert await anext(results) == 6


async def test_a_failure_is_raised_in_its_place(divide):
    async with divide.map([1, 2, 0, 3]) as results:
        assert [await anext(results), await anext(results)] == [12, 6]
        with pytest.raises(ZeroDivisionError):
            await anext(results)


async def test_return_exceptions_gives_a_failure_as_a_result(divide):
    first, error, last = await collect(divide.map([1, 0, 3], return_exceptions=True))
    assert (first, type(error), last) == (12, ZeroDivisionError, 4)


@pytest.mark.parametrize("kind", [iter, aiterate])
@pytest.mark.parametrize("options", [{}, {"ordered": False}, {"return_exceptions": True}], ids=str)
async def test_an_input_iterator_that_raises_does_so_after_the_results_before_it(divide, kind, options):
    def inputs():
        yield from (1, 2, 3)
        raise Boom("no more input")

    received = []
    with pytest.raises(Boom, match="no more input"):
        async for result in divide.map(kind(inputs()), **options):
            received.append(result)
    assert sorted(received) == [4, 6, 12]


async def test_leaving_a_map_cancels_what_is_in_flight(a, gated, key):
    await a.open((key, 0))
    async with gated.map(range(3)) as results:
        assert await anext(results) == 0
        for x in (1, 2):
            await a.until((key, x), "start")
    for x in (1, 2):
        await a.until((key, x), "cancelled")


async def test_map_refuses_bad_arguments(divide):
    with pytest.raises(ValueError, match="concurrency"):
        await collect(divide.map([1], concurrency=0))
    with pytest.raises(TypeError):
        await collect(divide.map(42))
