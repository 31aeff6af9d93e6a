"""A loop that shuts down closes its async generators all at once, in the order of a set. So each test repeats."""

import asyncio
import contextlib
import sys

import pytest
import uvloop
from support import collect

import asyncdag

REPEATS = 8


@pytest.fixture(params=[asyncio.SelectorEventLoop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    """Run a coroutine on a new loop and shut that down. The loop must have nothing to report."""

    def run(coroutine):
        reports = []
        with asyncio.Runner(loop_factory=request.param) as runner:
            runner.get_loop().set_exception_handler(lambda loop, context: reports.append(context))
            result = runner.run(coroutine)
        assert reports == []
        return result

    return run


async def leave_open(function):
    """Return a stream that has given one item, so that it is still open when the loop shuts down."""
    stream = (await asyncdag.compile(function)).stream()
    await anext(stream)
    return stream


def nested(worker, released):
    """Return a function that is suspended in a context manager and two generators, and binds as it leaves each."""

    @contextlib.asynccontextmanager
    async def lease(name):
        try:
            yield
        finally:
            released.append(await worker.echo.bind(name))

    async def helper(name):
        async with lease(name):
            yield name

    async def function():
        try:
            async with lease("lease"), contextlib.aclosing(helper("closed helper")) as items:
                async for _ in items:
                    yield 1
        finally:
            released.append(await worker.echo.bind("function"))

    async def dropping():
        async for item in helper("dropped helper"):
            yield item

    async def returning():
        return helper("returned helper")

    return {"function": function, "dropping": dropping, "returning": returning}


RELEASES = {
    "function": ["closed helper", "lease", "function"],
    "dropping": ["dropped helper"],
    "returning": ["returned helper"],
}


@pytest.mark.parametrize("kind", RELEASES)
def test_the_generators_of_an_open_stream_can_bind_as_the_loop_shuts_down(a, run, kind):
    released = []
    for _ in range(REPEATS):
        run(leave_open(nested(a, released)[kind]))
    assert released == RELEASES[kind] * REPEATS


@pytest.mark.parametrize("kind", RELEASES)
async def test_the_generators_of_a_stream_can_bind_as_it_is_closed(a, kind):
    released, hooks = [], sys.get_asyncgen_hooks()
    await (await leave_open(nested(a, released)[kind])).aclose()
    assert released == RELEASES[kind]
    assert sys.get_asyncgen_hooks() == hooks


def test_a_stream_inside_a_stream_can_bind_as_the_loop_shuts_down(a, run):
    released = []

    async def outer():
        inner = await asyncdag.compile(nested(a, released)["function"])
        async for item in inner.stream():
            yield item

    for _ in range(REPEATS):
        run(leave_open(outer))
    assert released == RELEASES["function"] * REPEATS


@pytest.mark.parametrize("ends", [False, True], ids=["open", "ended"])
def test_a_generator_that_outlives_the_function_is_left_for_the_loop_to_close(run, ends):
    events = []

    async def numbers():
        try:
            yield 1
            yield 2
            yield 3
        finally:
            await asyncio.sleep(0)
            events.append("closed")

    async def main():
        shared = numbers()

        async def function():
            yield await anext(shared)

        stream = await leave_open(function)
        if ends:
            await collect(stream)
        events.append(await anext(shared))
        return stream, shared

    run(main())
    assert events == [2, "closed"]


def test_a_stream_that_was_entered_and_never_read_closes_quietly(a, run):
    released = []

    async def main():
        return await (await asyncdag.compile(nested(a, released)["function"])).stream().__aenter__()

    run(main())
    assert released == []
