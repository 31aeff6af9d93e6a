"""What `compile` refuses."""

import contextvars
import threading
import types

import pytest
from support import Boom

import asyncdag

MISUSES = {
    "truth": lambda x: 1 if x else 0,
    "len": len,
    "addition": lambda x: x + 1,
    "reflected multiplication": lambda x: 2 * x,
    "negation": lambda x: -x,
    "comparison": lambda x: x < 1,
    "equality": lambda x: 1 if x == 1 else 0,
    "membership": lambda x: 1 in x,
    "iteration": list,
    "unpacking": lambda x: [*x],
    "int": int,
    "f-string": lambda x: f"{x}",
    "call": lambda x: x.upper(),
    "in an object": lambda x: types.SimpleNamespace(hidden=x),
    "in a closure": lambda x: lambda: x,
    "in a set": lambda x: {x},
    "as a key": lambda x: {x: 1},
    "identity": lambda x: x is None,
    "type": lambda x: isinstance(x, int),
    "repr": lambda x: f"{x!r}",
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
async def test_a_placeholder_used_as_a_value_is_refused(a, misuse):
    with pytest.raises(asyncdag.CompileError):
        await asyncdag.compile(lambda x: a.echo.bind(misuse(x)))
    with pytest.raises(asyncdag.CompileError):
        await asyncdag.compile(lambda x: misuse(a.echo.bind(x)))


async def test_none_may_stand_for_no_node_even_if_a_node_returns_none(a, b):
    def chain(x):
        node = None
        for actor in (a, b, a):
            node = actor.echo.bind(x) if node is None else actor.echo.bind(node)
        return node

    async with asyncdag.compile(chain) as graph:
        assert await graph.execute(0) == 0
        assert await graph.execute(None) is None


async def test_nodes_that_return_none_may_be_tested_ordered_and_returned(a):
    def steps():
        nodes, last = [], None
        for _ in range(3):
            nodes.append(last := (a.echo if last is None else a.echo.options(after=last)).bind(None))
        return nodes

    async with asyncdag.compile(steps) as graph:
        assert await graph.execute() == [None] * 3


async def test_a_node_that_only_orders_another_may_be_tested_and_return_none(a):
    def steps():
        last = None
        for _ in range(3):
            last = (a.echo if last is None else a.echo.options(after=last)).bind(None)

    async with asyncdag.compile(steps) as graph:
        assert await graph.execute() is None


async def test_changing_a_propagated_variable_is_refused(a):
    request, other = asyncdag.propagate(contextvars.ContextVar("request")), contextvars.ContextVar("other")

    def sets(variable):
        variable.set("alice")
        return a.echo.bind(1)

    def sets_and_resets():
        token = request.set("alice")
        a.echo.bind(1)
        request.reset(token)

    def changes():
        request.get()["user"] = "alice"
        return a.echo.bind(1)

    request.set(before := {"user": "anonymous"})
    for function in (lambda: sets(request), sets_and_resets, changes):
        with pytest.raises(asyncdag.CompileError, match=r"'request'.*async def"):
            await asyncdag.compile(function)
        assert request.get() is before
    async with asyncdag.compile(lambda: sets(other)) as graph:
        assert await graph.execute() == 1


async def test_a_wrong_signature_is_refused(a):
    with pytest.raises(asyncdag.CompileError, match="add") as caught:
        await asyncdag.compile(lambda x: a.add.bind(x, wrong=1))
    assert isinstance(caught.value, TypeError)


async def test_a_node_or_input_of_another_graph_is_refused(a):
    leaked = []

    def first(x):
        leaked.extend([x, a.add.bind(x)])
        return leaked[1]

    async with asyncdag.compile(first) as graph:
        for stranger in leaked:
            with pytest.raises(asyncdag.CompileError):
                await asyncdag.compile(lambda x: a.add.bind(x, stranger))  # noqa: B023
        with pytest.raises(asyncdag.CompileError):
            await asyncdag.compile(lambda: leaked[1])
        with pytest.raises(asyncdag.CompileError):
            await asyncdag.compile(lambda: a.echo.options(after=leaked[1]).bind())
        assert await graph.execute(1) == 2


async def test_a_constant_that_does_not_pickle_is_refused(a):
    with pytest.raises(asyncdag.CompileError, match=r"Worker\.echo"):
        await asyncdag.compile(lambda: a.echo.bind(threading.Lock()))


async def test_after_takes_only_nodes(a):
    with pytest.raises((TypeError, ValueError), match="after"):
        await asyncdag.compile(lambda: a.echo.options(after="first").bind())


async def test_nesting_around_a_placeholder_is_limited(a):
    def nest(value, levels):
        for _ in range(levels):
            value = [value]
        return value

    async with asyncdag.compile(lambda x: a.echo.bind(nest(x, 90))) as graph:
        assert await graph.execute(1) == nest(1, 90)
    with pytest.raises(asyncdag.CompileError, match="100"):
        await asyncdag.compile(lambda x: a.echo.bind(nest(x, 110)))
    async with asyncdag.compile(lambda: a.echo.bind(nest(1, 110))) as graph:
        assert await graph.execute() == nest(1, 110)


async def test_a_list_that_contains_itself_and_a_placeholder_is_refused(a):
    def pipeline(x):
        cycle = [x]
        cycle.append(cycle)
        return a.echo.bind(cycle)

    with pytest.raises(asyncdag.CompileError):
        await asyncdag.compile(pipeline)


async def test_the_number_of_nodes_is_limited(a):
    def too_many():
        echo = a.echo
        for _ in range(100_001):
            echo.bind()

    with pytest.raises(asyncdag.CompileError, match=r"100[,_]?000"):
        await asyncdag.compile(too_many)


@pytest.mark.parametrize(
    "options", [{"max_in_flight": 0}, {"retries": -1}, {"retry_on": ("Flaky",)}, {"sequental": True}], ids=str
)
async def test_a_bad_option_is_refused_by_name(a, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        await asyncdag.compile(lambda: a.echo.bind(), **options)


async def test_only_a_function_or_a_dag_compiles(a):
    with pytest.raises((TypeError, asyncdag.CompileError)):
        await asyncdag.compile(42)


async def test_an_exception_in_the_function_comes_out_and_leaves_no_trace(a, key):
    def broken(x):
        a.record.bind(key, x)
        raise Boom("while tracing")

    with pytest.raises(Boom, match="while tracing"):
        await asyncdag.compile(broken)
    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        assert await graph.execute(1) == 1
    assert await a.log(key) == []
