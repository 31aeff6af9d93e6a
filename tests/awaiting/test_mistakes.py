"""Each mistake gets an error that says what to do."""

import asyncio
import threading
import types

import pytest
from support import start

import asyncdag

from .helpers import items, run

MISUSES = {
    "truth": lambda x: 1 if x else 0,
    "len": len,
    "addition": lambda x: x + 1,
    "comparison": lambda x: x < 1,
    "equality": lambda x: x == 1,
    "inequality": lambda x: x != 1,
    "iteration": list,
    "f-string": lambda x: f"{x}",
    "call": lambda x: x.upper(),
    "as a key": lambda x: x[x],
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
async def test_a_node_used_as_a_value(a, misuse):
    async def pipeline():
        return misuse(a.echo.bind(1))

    with pytest.raises(asyncdag.CompileError, match=r"Worker\.echo.*Await it first"):
        await run(pipeline)


async def test_a_node_given_to_a_direct_call(a):
    async def pipeline():
        return await a.echo(a.echo.bind(1))

    with pytest.raises(asyncdag.Error, match=r"has not been awaited, which only \.bind\(\) accepts"):
        await run(pipeline)


async def test_a_node_that_could_not_be_resolved(a):
    def cyclic(node):
        cycle = [node]
        cycle.append(cycle)
        return cycle

    def deep(node):
        for _ in range(2000):
            node = [node]
        return node

    class Slotted:
        __slots__ = ("node",)

        def __init__(self, node):
            self.node = node

    async def pipeline(hide):
        return hide(a.echo.bind(1))

    hidden = {
        "hidden inside a SimpleNamespace": lambda x: types.SimpleNamespace(x=x),
        "itself": cyclic,
        "100": deep,
        "hidden inside a Slotted": Slotted,
    }
    for message, hide in hidden.items():
        with pytest.raises(asyncdag.CompileError, match=message):
            await run(pipeline, hide)


async def test_a_node_of_another_or_an_ended_execution(a, key):
    leaked = []

    async def first():
        leaked.append(a.echo.bind(1))
        await leaked[0]
        await a.hold.bind(key)

    async def awaits():
        await leaked[0]

    async def binds():
        a.echo.bind([leaked[0]])

    async def orders():
        a.echo.options(after=leaked[0]).bind()

    async def returns():
        return [a.echo.bind(), leaked[0]]

    execution = start(run(first))
    await a.until(key, "start")
    for user in (awaits, binds, orders, returns):
        with pytest.raises(asyncdag.CompileError, match="belongs to another execution"):
            await run(user)
    with pytest.raises(asyncdag.CompileError, match="awaited outside its execution"):
        await leaked[0]
    with pytest.raises(asyncdag.CompileError, match="another graph"):
        await asyncdag.compile(lambda: a.echo.bind(leaked[0]))
    await a.open(key)
    await execution
    for use in (leaked[0], *map(run, (awaits, binds, orders, returns))):
        with pytest.raises(asyncdag.CompileError, match="execution that has ended"):
            await use


async def test_a_node_bound_outside_any_execution(a):
    placeholder = a.echo.bind(1)

    async def pipeline():
        return a.echo.bind(placeholder)

    for use in (placeholder, asyncdag.resolve([placeholder])):
        with pytest.raises(asyncdag.CompileError, match=r"outside any execution.*asyncdag\.compile"):
            await use
    with pytest.raises(asyncdag.CompileError, match="no node of this execution"):
        await run(pipeline)


async def test_binding_after_the_end_or_on_another_thread(a):
    ended, tasks = asyncio.Event(), []

    async def straggler():
        await ended.wait()
        a.echo.bind()

    async def pipeline():
        tasks.append(start(straggler()))
        await asyncio.to_thread(a.echo.bind)

    with pytest.raises(asyncdag.CompileError, match="another thread"):
        await run(pipeline)
    ended.set()
    with pytest.raises(asyncdag.CompileError, match="outlived its execution"):
        await tasks[0]


async def test_async_for_over_a_node_that_is_no_stream(a):
    async def pipeline():
        async for _ in a.echo.bind([1]):
            pass

    with pytest.raises(TypeError, match=r"Worker\.echo is no async generator\. Await"):
        await run(pipeline)


async def test_a_stream_used_as_a_value(a, key):
    async def pipeline(use):
        return [await use(a.count.bind(key, 1))]

    for use in (lambda stream: stream, lambda stream: stream[0], asyncdag.resolve):
        with pytest.raises(asyncdag.CompileError, match=r"Worker\.count is a stream.*async for"):
            await run(pipeline, use)


async def test_execute_on_a_stream_and_stream_on_a_value(a, key):
    async def generator():
        yield 1

    async def returns(streams):
        return a.count.bind(key, 1) if streams else a.echo.bind([1])

    for execution in (run(generator), run(lambda: generator()), run(returns, True)):
        with pytest.raises(TypeError, match=r"graph\.stream"):
            await execution
    with pytest.raises(TypeError, match=r"graph\.execute"):
        await items(returns, False)
    async with asyncdag.compile(generator) as graph:
        with pytest.raises(TypeError, match=r"graph\.stream"):
            graph.map([1])


async def test_too_many_live_nodes(a):
    async def pipeline():
        echo = a.echo
        return [echo.bind() for _ in range(100_001)]

    with pytest.raises(asyncdag.CompileError, match="100,000 live nodes"):
        await run(pipeline)


async def test_only_live_nodes_count(a, key, monkeypatch):
    monkeypatch.setattr("asyncdag._caller.awaiting.binding.MAX_NODES", 20)

    async def pipeline():
        for _ in range(10):
            nodes = [a.echo.bind(a.echo.bind()) for _ in range(3)]
            a.count.bind(key)
            await asyncdag.resolve(nodes)
        return "fine"

    assert await run(pipeline) == await run(pipeline, retries=1) == "fine"


async def test_wrong_arguments_are_refused_at_bind(a):
    async def pipeline():
        with pytest.raises(TypeError, match="add"):
            a.add.bind(wrong=1)
        with pytest.raises(asyncdag.CompileError, match=r"Worker\.echo cannot be pickled"):
            a.echo.bind(threading.Lock())
        return a.echo.bind("fine")

    assert await run(pipeline) == "fine"


async def test_a_sequential_graph_cannot_await():
    async def pipeline():
        pass

    with pytest.raises(asyncdag.CompileError, match="sequential"):
        await asyncdag.compile(pipeline, sequential=True)


async def test_a_node_given_to_asyncio_wait(a):
    async def pipeline():
        await asyncio.wait([a.echo.bind()])

    with pytest.raises(asyncdag.CompileError, match="ensure_future"):
        await run(pipeline)
