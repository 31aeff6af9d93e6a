"""Before Python 3.13, a `TaskGroup` whose child fails at the end of its block leaves `Task.cancelling()` at 1."""

import asyncio
import contextlib

import pytest
from support import Boom, cancel, collect, start

import asyncdag


async def fail_in_a_group():
    async def fail():
        raise Boom

    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


async def survive_a_group():
    with contextlib.suppress(ExceptionGroup):
        await fail_in_a_group()


async def survive_a_group_in_a_generator():
    async def items():
        await survive_a_group()
        yield

    async with contextlib.aclosing(items()) as generator:
        await anext(generator, None)


def finish(value):
    raise asyncdag.Return(value)


@pytest.mark.parametrize("survives", [False, True])
async def test_a_map_raises_the_error_of_inputs_that_have_used_a_task_group(a, survives):
    async def inputs():
        yield 0
        yield 1
        await (survive_a_group if survives else fail_in_a_group)()
        raise OSError

    results = []
    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        with pytest.raises(OSError if survives else ExceptionGroup):
            async for result in graph.map(inputs()):
                results.append(result)
    assert results == [0, 1]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_map_gives_the_error_of_a_function_that_uses_a_task_group(a, ordered):
    async def function(x):
        if x == 1:
            await fail_in_a_group()
        return await a.echo.bind(x)

    async with asyncdag.compile(function) as graph:
        results = await collect(graph.map(range(3), ordered=ordered, return_exceptions=True))
        with pytest.raises(ExceptionGroup):
            await collect(graph.map(range(3), ordered=ordered))
    assert sorted(type(result).__name__ for result in results) == ["ExceptionGroup", "int", "int"]


async def test_a_map_closes_though_its_inputs_swallow_their_cancellation(a):
    waiting, taken = asyncio.Event(), []

    async def inputs():
        yield 0
        with contextlib.suppress(asyncio.CancelledError):
            waiting.set()
            await asyncio.Future()
        for number in range(1, 100):
            taken.append(number)
            yield number

    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph, graph.map(inputs(), concurrency=4) as results:
        assert await anext(results) == 0
        await waiting.wait()
    assert taken == [1]


async def test_a_map_does_not_end_quietly_when_other_code_cancels_its_inputs(a):
    async def inputs():
        yield 0
        asyncio.current_task().cancel()
        await asyncio.Future()

    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        with pytest.raises(asyncio.CancelledError):
            await collect(graph.map(inputs()))


@pytest.mark.parametrize("survive", [survive_a_group, survive_a_group_in_a_generator])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("streams", [False, True], ids=["value", "stream"])
async def test_a_return_is_the_result_of_a_function_that_survives_a_task_group(a, survive, when, streams):
    async def function():
        if when == "before":
            await survive()
        try:
            await a.apply.bind(finish, "early")
        finally:
            if when == "after":
                await survive()

    async def generator():
        yield await function()

    async with asyncdag.compile(generator if streams else function) as graph:
        assert await collect(graph.stream()) == ["early"] if streams else await graph.execute() == "early"
    assert asyncio.current_task().cancelling() == 0


async def test_closing_the_graph_fails_a_function_that_has_survived_a_task_group(a, key):
    async def function():
        await survive_a_group()
        await a.hold.bind(key)

    async with asyncdag.compile(function) as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
    with pytest.raises(asyncdag.GraphClosedError):
        await execution


async def test_a_timeout_expires_around_a_function_that_has_survived_a_task_group(a, key):
    async def function():
        await survive_a_group()
        timeout.reschedule(0)
        await a.hold.bind(key)

    async with asyncdag.compile(function) as graph:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await graph.execute()


async def test_the_callers_cancellation_outlasts_a_task_group_that_a_return_is_aborting(a):
    cleaning, cleaned = asyncio.Event(), asyncio.Event()

    async def child():
        try:
            await asyncio.Future()
        finally:
            cleaning.set()
            await cleaned.wait()

    async def function():
        await survive_a_group()
        async with asyncio.TaskGroup() as group:
            group.create_task(child())
            a.apply.bind(finish, "early")

    async with asyncdag.compile(function) as graph:
        execution = start(graph.execute())
        await cleaning.wait()
        asyncio.get_running_loop().call_soon(cleaned.set)
        await cancel(execution)


async def test_a_task_whose_count_is_already_high_gets_results_and_errors(a):
    async def function(x):
        return await a.apply.bind(finish, x)

    async def caller():
        await survive_a_group()
        async with asyncdag.compile(function) as graph:
            with pytest.raises(Boom):
                await a.fail()
            return await graph.execute(1), await collect(graph.map(range(2)))

    assert await start(caller()) == (1, [0, 1])


async def test_a_method_that_has_survived_a_task_group_can_return_early_or_be_left(a, b, key):
    async def returns():
        await survive_a_group()
        finish("early")

    async def items(self):
        await survive_a_group()
        yield 1
        await self.hold(key)

    async def first(stream):
        item = await anext(stream)
        await a.until(key, "start")
        await stream.aclose()
        await a.until(key, "cancelled")
        return item

    assert await a.apply(returns) == "early"
    async with asyncdag.compile(lambda: b.apply.bind(first, a.generate.bind(items))) as graph:
        assert await graph.execute() == 1
