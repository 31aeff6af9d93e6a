"""Each mistake gets an error that says what to do."""

import asyncio
import collections.abc
import dataclasses
import functools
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


@dataclasses.dataclass
class Report:
    rows: object = None


def beside_the_fields(node):
    report = Report()
    report.extra = [node]
    return report


HIDING = {
    "a list": lambda x: types.SimpleNamespace(rows=[x]),
    "objects": lambda x: [Report(types.SimpleNamespace(a={"b": (types.SimpleNamespace(c={x}),)}))],
    "a long chain": lambda x: functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(2000), x),
    "a subclass of dict": lambda x: collections.Counter(a=[x]),
    "a closure": lambda x: lambda: x,
    "a partial": lambda x: functools.partial(print, x),
    "a generator": lambda x: (node for node in [x]),
    "an exception": lambda x: ValueError([x]),
    "an attribute that is no field": beside_the_fields,
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
async def test_a_node_deep_inside_an_object_does_not_escape(a, hide):
    async def pipeline():
        return hide(a.echo.bind(1))

    with pytest.raises(asyncdag.CompileError, match="A node is hidden inside"):
        await run(pipeline)


async def test_the_search_for_nodes_stays_out_of_frames_tasks_and_the_library(a):
    async def pipeline():
        node = a.echo.bind(1)
        task = asyncio.ensure_future(node)
        try:
            raise KeyError(await task)
        except KeyError as error:
            result = types.SimpleNamespace(error=error, task=task, loop=asyncio.get_running_loop(), actor=a, run=run)
        result.itself = result
        return result, node

    result, value = await run(pipeline)
    assert result.error.args == (value,) == (1,)


async def test_a_test_of_a_node_that_was_not_awaited_is_refused_by_compile(a):
    async def by_identity(x):
        if (hit := a.echo.bind(x)) is not None:
            return hit

    async def by_type(x):
        hit = a.echo.options(copy=False).bind(x)
        yield isinstance(hit, (int, str))

    async def by_match(x):
        match a.echo.bind(x):
            case int():
                return 1

    for function in (by_identity, by_type, by_match):
        with pytest.raises(asyncdag.CompileError, match=r"test_mistakes\.py, line \d+: .* has not been awaited"):
            await asyncdag.compile(function)


async def test_tests_that_are_not_about_a_nodes_value_are_accepted(a):
    log = types.SimpleNamespace(root=types.SimpleNamespace(bind=lambda: None))

    async def pipeline():
        last = None
        for _ in range(2):
            last = a.add.bind(0 if last is None else last)
        awaited = a.echo.bind(None)
        awaited = await awaited
        node, logger = a.echo.bind(1), log.root.bind()
        return last, awaited is None, logger is None, isinstance(node, collections.abc.Awaitable)

    assert await run(pipeline) == (2, True, True, True)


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

    with pytest.raises(TypeError, match=r"Worker\.echo is no stream\. Await"):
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
    monkeypatch.setattr("asyncdag._engine.dynamic.binder.MAX_NODES", 20)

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
