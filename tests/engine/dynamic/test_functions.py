"""Branches, loops, fan-out and composition, as plain Python."""

import asyncio
import collections
import dataclasses
import functools
import types

import pytest
from support import REQUEST, SCRATCH, Boom, Counter, Worker, cancel, collect, start

import asyncdag

from .helpers import run

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    value: object
    label: str = "box"


async def test_a_branch_takes_the_real_value(a, b):
    async def classify(number, *, limit=10):
        doubled = a.add.bind(number, number)
        return b.add.bind(doubled, 100) if await doubled > limit else "small"

    async with asyncdag.compile(classify) as graph:
        assert await asyncio.gather(graph.execute(1), graph.execute(6)) == ["small", 112]
        assert await graph.execute(1, limit=0) == 102


async def test_a_loop_and_a_fan_out_have_the_size_of_the_input(a, b, c):
    async def pipeline(size):
        total = a.echo.bind(0)
        while await total < size:
            total = a.add.bind(total)
        return c.apply.bind(sum, [b.add.bind(total, index) for index in range(size)])

    async with asyncdag.compile(pipeline) as graph:
        for size in (0, 1, 7, 3, 7, 50):
            assert await graph.execute(size) == size * size + sum(range(size))


async def test_compile_does_not_run_the_function_or_wait_for_an_actor(a, key):
    class Slow(asyncdag.Actor):
        async def echo(self, value):
            return value

        @asyncdag.method
        def unused(self):
            pass

    runs, slow = [], Slow.options(resources={"nowhere": 1}).remote()

    async def pipeline(*numbers, **named):
        runs.append((numbers, named))
        return slow.echo.bind(1) if named else a.echo.bind(numbers)

    async with asyncdag.compile(pipeline) as graph:
        assert runs == []
        assert await graph.execute(1, 2) == (1, 2)
    assert runs == [((1, 2), {})]
    asyncdag.kill(slow)


async def test_any_callable_that_awaits_compiles(a):
    async def add(left, right):
        return await a.add.bind(left, right)

    @functools.wraps(add)
    def wrapper(*args):
        return add(*args)

    class Service:
        async def __call__(self, left):
            return await add(left, 2)

    assert await run(wrapper, 1, 2) == 3
    for function in (functools.partial(add, 2), Service(), Service().__call__, lambda x: add(x, 2)):
        assert await run(function, 1) == 3


async def test_functions_compose_and_their_tasks_bind(a, b):
    async def inner(node):
        return b.add.bind(node, await node)

    async def outer(x):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(inner(a.add.bind(x, index))) for index in range(3)]
        return [task.result() for task in tasks]

    assert await run(outer, 1) == [2, 4, 6]


async def test_a_node_gives_the_same_object_each_time(a):
    async def pipeline():
        node = a.echo.bind({"list": [1]})
        part = node["list"]
        first, second = await asyncio.gather(node, asyncdag.resolve(node))
        assert first is second is await node is (await asyncdag.resolve([node]))[0]
        assert await part is await part
        first["list"].append(2)
        return a.echo.bind(node), {node: 1}[node]

    assert await run(pipeline) == ({"list": [1]}, 1)


async def test_gather_wait_for_and_task_groups_take_nodes(a, b):
    async def pipeline():
        node = a.echo.bind(1)
        async with asyncio.TaskGroup() as group:
            task = group.create_task(asyncdag.resolve(b.add.bind(node)))
        both = await asyncio.gather(node, b.echo.bind(3), node)
        return task.result(), both, await asyncio.wait_for(b.echo.bind(4), 30)

    assert await run(pipeline) == (2, [1, 3, 1], 4)


async def test_nodes_are_resolved_at_any_depth_of_a_result(a):
    def build(make):
        return {
            "plain": [1, (make(2), [make(3)])],
            "named": Pair(make(4), 5),
            "box": Box([make(6)]),
            "set": {make(7), 8},
            make(9): collections.defaultdict(list, key=make(10)),
            "queue": collections.deque([make(11)], 3),
        }

    async def pipeline():
        return build(a.echo.bind)

    result = await run(pipeline)
    assert result == build(lambda value: value)
    assert type(result["named"]) is Pair
    assert result[9].default_factory is list


async def test_what_was_one_object_is_one_when_resolved(a):
    async def pipeline():
        shared = [a.echo.bind(1)]
        return shared, shared

    first, second = await run(pipeline)
    assert first == [1]
    assert first is second


async def test_a_result_without_nodes_is_the_functions_own_object():
    cycle = [object()]
    cycle.append(cycle)

    async def pipeline(value):
        return value

    assert await run(pipeline, cycle) is cycle
    assert await asyncdag.resolve(cycle) is cycle


async def test_nodes_may_be_anywhere_in_arguments(a, b):
    async def pipeline():
        one, two = a.echo.bind(1), a.echo.bind([2])
        await one
        return b.echo.bind(value=[one, {"box": Box(two[0])}, types.SimpleNamespace(one=one)]), b.add.bind(
            right=one, left=5
        )

    assert await run(pipeline) == ([1, {"box": Box(2)}, types.SimpleNamespace(one=1)], 6)


async def test_constants_are_captured_by_bind(a):
    async def pipeline():
        values, nodes = [], []
        for number in range(3):
            values.append(number)
            nodes.append(a.echo.bind(values))
        return nodes

    assert await run(pipeline) == [[0], [0, 1], [0, 1, 2]]


async def test_a_node_starts_when_the_function_waits_for_anything(a, key):
    async def pipeline():
        node = a.record.bind(key, "ran")
        await a.until(key, "ran")
        return node

    assert await run(pipeline) == "ran"


async def test_execute_waits_for_the_nodes_that_nothing_uses(a, key):
    async def pipeline():
        a.hold.bind(key)
        return "done"

    execution = start(run(pipeline))
    await a.until(key, "start")
    assert not execution.done()
    await a.open(key)
    assert await execution == "done"
    assert await a.log(key) == ["start", "end"]


async def test_after_orders_nodes_across_waits(a, b, key):
    async def pipeline():
        first = a.hold.bind(key)
        await a.until(key, "start")
        second = a.record.options(after=first).bind(key, "second")
        await b.echo.bind()
        await a.open(key)
        await second
        return a.record.options(after=[first, second]).bind(key, "third")

    assert await run(pipeline) == "third"
    assert await a.log(key) == ["start", "end", "second", "third"]


async def test_groups_and_batches_are_as_in_a_fixed_graph(a):
    class Model(asyncdag.Actor, concurrency_groups={"compute": 1}):
        @asyncdag.batch(max_size=4, max_wait=30)
        async def size(self, items):
            return [len(items)] * len(items)

    model = Model.remote()

    async def pipeline():
        where = a.where.bind()
        sizes = [model.size.bind(where[0]) for _ in range(4)]
        return await where[0], a.where.options(concurrency_group="wide").bind(where)[0], sizes

    assert await run(pipeline, concurrency_group="compute") == ("compute", "wide", [4] * 4)


async def test_max_in_flight_counts_executions(a, key):
    entered = []

    async def pipeline(number):
        entered.append(number)
        return await asyncdag.resolve([a.hold.bind(key, number) for _ in range(3)])

    async with asyncdag.compile(pipeline, max_in_flight=2) as graph:
        executions = [start(graph.execute(number)) for number in range(3)]
        await a.until(key, "start", 6)
        assert entered == [0, 1]
        await a.open(key)
        assert await asyncio.gather(*executions) == [[0] * 3, [1] * 3, [2] * 3]


async def test_map_runs_it_on_each_input(a):
    async def pipeline(number):
        return a.fail.bind() if await a.echo.bind(number) == 2 else a.add.bind(number)

    async with asyncdag.compile(pipeline) as graph:
        results = await collect(graph.map(range(4), return_exceptions=True))
    assert [type(result) if index == 2 else result for index, result in enumerate(results)] == [1, 2, Boom, 4]


async def test_the_function_sees_its_callers_context_and_sets_propagated_variables(a, b):
    asyncdag.propagate(REQUEST)

    async def pipeline():
        assert SCRATCH.get() == "caller"
        first = a.apply.bind(lambda: REQUEST.get())
        REQUEST.set("inner")
        return b.apply.bind(lambda earlier: (earlier, REQUEST.get()), first), await a.apply(lambda: REQUEST.get())

    SCRATCH.set("caller")
    REQUEST.set("outer")
    assert await run(pipeline) == (("outer", "inner"), "inner")
    assert REQUEST.get() == "outer"


async def bump(*after):
    return await (await asyncdag.current_state().create("counter", Counter, exist_ok=True)).add()


async def test_nodes_direct_calls_executions_and_the_function_share_one_scope(a, b):
    async def inner():
        return a.apply.bind(bump)

    async with asyncdag.compile(inner) as nested, asyncdag.compile(lambda: b.apply.bind(bump)) as fixed:

        async def pipeline():
            counts = [await a.apply.bind(bump), await bump(), await b.apply(bump), await nested.execute()]
            return [*counts, await fixed.execute(), b.apply.bind(bump)]

        assert await run(pipeline) == await run(pipeline) == [1, 2, 3, 4, 5, 6]
        async with asyncdag.open_state():
            await run(pipeline)
            assert await run(pipeline) == [7, 8, 9, 10, 11, 12]


async def test_a_failure_that_the_function_catches_breaks_a_barrier_only_for_a_node_in_its_own_scope(a):
    async def pipeline(failing):
        counter = await asyncdag.current_state().create("counter", Counter)
        with pytest.raises(Boom):
            await failing()
        meeting = start(counter.meet(1))
        await counter.read()
        await a.apply.bind(bump)
        return await meeting

    assert await run(pipeline, a.fail) == 1
    with pytest.raises(asyncdag.BrokenStateError):
        await run(pipeline, a.fail.bind)
    async with asyncdag.open_state():
        assert await run(pipeline, a.fail.bind) == 1


async def test_all_of_an_executions_nodes_know_it_by_one_name(a, b):
    def name(*after):
        return asyncdag.current().execution

    async def pipeline():
        return {await a.apply.bind(name), await b.apply.bind(name)}

    first, second = await run(pipeline), await run(pipeline)
    assert len(first) == len(second) == 1
    assert first != second


async def test_the_graph_runs_inside_an_actor_and_can_be_passed_to_one(a, b, c):
    async def pipeline(x):
        return b.add.bind(await a.add.bind(x))

    async with asyncdag.compile(pipeline) as graph:
        assert await c.apply(lambda copy: copy.execute(1), graph) == 3
        assert await a.apply(lambda copy: copy.execute(2), graph) == 4
        assert await asyncio.to_thread(asyncio.run, graph.execute(3)) == 5


async def test_closing_the_graph_ends_the_function_wherever_it_waits(a, key):
    async def pipeline(sleeps):
        node = a.hold.bind(key)
        await (asyncio.Event().wait() if sleeps else node)

    graph = await asyncdag.compile(pipeline)
    executions = [start(graph.execute(sleeps)) for sleeps in (False, True)]
    await a.until(key, "start", 2)
    await graph.aclose()
    for execution in (*executions, graph.execute(True)):
        with pytest.raises(asyncdag.GraphClosedError):
            await execution
    await a.until(key, "cancelled", 2)


async def test_a_dead_actor_fails_only_the_nodes_that_need_it(a):
    dead = Worker.remote()
    asyncdag.kill(dead)

    async def pipeline():
        try:
            return await a.echo.bind(dead.echo.bind("first choice"))
        except asyncdag.ActorDiedError:
            return a.echo.bind("fallback")

    assert await run(pipeline) == "fallback"


async def test_plain_ray_actors_can_be_nodes(on_ray, a, key):
    import ray

    @ray.remote(num_cpus=0)
    class Plain:
        calls = 0

        def scale(self, value, by):
            self.calls += 1
            return value * by, self.calls

    plain = Plain.remote()

    async def pipeline(x):
        scaled = plain.scale.bind(a.add.bind(x), by=10)
        seen = await asyncdag.resolve(scaled)
        return seen, a.echo.bind([scaled]), plain.scale.bind(2, 2)

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) == ((20, 1), [(20, 1)], (4, 2))
        execution = start(graph.execute(1))
        await asyncio.sleep(0)
        await cancel(execution)
