import collections
import types

import pytest
from support import settle, start

import asyncdag

Pair = collections.namedtuple("Pair", "left right")


async def test_compile_calls_the_function_once_and_can_be_awaited(a):
    calls = []

    def pipeline(x):
        calls.append("traced")
        return a.add.bind(x)

    graph = await asyncdag.compile(pipeline)
    assert isinstance(graph, asyncdag.Graph)
    assert [await graph.execute(1), await graph.execute(2)] == [2, 3]
    assert calls == ["traced"]
    await graph.aclose()


async def test_execute_binds_arguments_as_the_function_would(a):
    def pipeline(x, /, y=10, *, z=100):
        return a.echo.bind([x, y, z])

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) == [1, 10, 100]
        assert await graph.execute(1, 2) == [1, 2, 100]
        assert await graph.execute(1, z=3, y=2) == [1, 2, 3]
        for args, kwargs in [((), {}), ((1, 2, 3), {}), ((1,), {"w": 1}), ((), {"x": 1}), ((1, 2), {"y": 2})]:
            with pytest.raises(TypeError):
                await graph.execute(*args, **kwargs)


async def test_a_parameter_may_be_called_self(a):
    async with asyncdag.compile(lambda self: a.echo.bind(self)) as graph:
        assert await graph.execute(self=1) == 1


async def test_nodes_and_inputs_sit_at_any_depth_of_arguments_and_results(a, b):
    def pipeline(x):
        y = a.add.bind(x)
        nested = b.echo.bind(value={"deep": [(x, {"er": y}), "constant"]})
        return {"nested": nested, "rest": [(y, x), [], 7], 3: None}

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) == {
            "nested": {"deep": [(1, {"er": 2}), "constant"]},
            "rest": [(2, 1), [], 7],
            3: None,
        }


async def test_a_named_tuple_keeps_its_type(a):
    async with asyncdag.compile(lambda x: Pair(x, a.echo.bind(Pair(x, 0)))) as graph:
        result = await graph.execute(1)
    assert (result.left, result.right.left, result.right.right) == (1, 1, 0)


async def test_a_diamond_runs_each_node_once(a, b, c, key):
    def diamond(x):
        top = a.record.bind(key, x)
        return a.add.bind(b.add.bind(top, top), c.add.bind(top, 100))

    async with asyncdag.compile(diamond) as graph:
        assert await graph.execute(1) == 103
    assert await a.log(key) == [1]


async def test_constants_are_captured_when_the_graph_is_compiled(a):
    constant = [1, {"two": bytearray(b"2")}]
    async with asyncdag.compile(lambda: (a.echo.bind(constant), constant)) as graph:
        constant[1]["two"].clear()
        constant.append(3)
        assert await graph.execute() == ([1, {"two": b"2"}],) * 2


async def test_items_and_attributes_select_parts_of_nodes_and_inputs(a, b):
    def pipeline(x):
        whole = a.echo.bind(x)
        return b.add.bind(whole["point"].y, x["list"][-1]), whole["list"][1:], x["point"].y

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute({"point": types.SimpleNamespace(y=5), "list": [1, 2, 3]}) == (8, [2, 3], 5)


async def test_a_part_is_selected_where_the_value_is_produced(a, b):
    def pipeline():
        mixed = a.apply.bind(lambda: {"good": 1, "unpicklable": (number for number in ())})
        return b.add.bind(mixed["good"])

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == 2


async def test_a_node_has_no_public_attributes_of_its_own(a):
    names = ["name", "args", "kwargs", "method", "actor", "index", "id", "options", "bind", "value", "group", "path"]

    def pipeline(x):
        node = a.echo.bind(x)
        return [getattr(node, name) for name in names]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute(types.SimpleNamespace(**{name: name for name in names})) == names


async def test_a_missing_part_fails_that_execution_alone(a, b):
    async with asyncdag.compile(lambda x: b.echo.bind([a.echo.bind(x)["from node"], x["from input"]])) as graph:
        with pytest.raises(KeyError, match="from node"):
            await graph.execute({"from input": 2})
        with pytest.raises(KeyError, match="from input"):
            await graph.execute({"from node": 1})
        assert await graph.execute({"from node": 1, "from input": 2}) == [1, 2]


async def test_a_node_may_have_no_inputs_and_an_input_no_node(a):
    async with asyncdag.compile(lambda unused, passed: (a.whoami.bind(), passed)) as graph:
        assert await graph.execute(1, 2) == ("a", 2)


async def test_a_graph_may_have_no_nodes():
    async with asyncdag.compile(lambda x: [x, 1]) as graph:
        assert await graph.execute(0) == [0, 1]


async def test_execute_waits_for_a_node_that_nothing_uses(a, b, key):
    def pipeline(x):
        b.hold.bind(key)
        return a.record.bind(key, x)

    async with asyncdag.compile(pipeline) as graph:
        execution = start(graph.execute(1))
        await b.until(key, "start")
        await a.until(key, 1)
        await settle(a, b)
        assert not execution.done()
        await b.open(key)
        assert await execution == 1


async def test_a_function_that_returns_nothing_still_runs_its_nodes(a, key):
    def pipeline(x):
        a.record.bind(key, x)

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) is None
    assert await a.log(key) == [1]


@pytest.mark.parametrize("several", [False, True])
async def test_after_orders_nodes_that_share_no_data(a, b, c, key, several):
    def pipeline():
        held = b.hold.bind(key)
        return a.record.options(after=[c.echo.bind(), held] if several else held).bind(key, "later")

    async with asyncdag.compile(pipeline) as graph:
        execution = start(graph.execute())
        await b.until(key, "start")
        await settle(a, c)
        assert await a.log(key) == []
        await b.open(key)
        assert await execution == "later"


async def test_after_sends_no_value(a, b):
    def pipeline():
        return b.whoami.options(after=a.apply.bind(lambda: (number for number in ()))).bind()

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == "b"


async def test_a_chain_may_be_longer_than_the_recursion_limit(a, b):
    def chain(x):
        for step in range(3000):
            x = (a if step % 1000 < 900 else b).add.bind(x)
        return x

    async with asyncdag.compile(chain) as graph:
        assert await graph.execute(0) == 3000
