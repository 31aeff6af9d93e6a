import asyncio
import dataclasses
import enum
import os
import time
from random import random

import numpy as np
import pytest
import ray
from ray.dag import InputNode
from support import Boom, Flaky, Worker, cancel, causes, start

import asyncdag


@ray.remote
def double(x):
    return 2 * x


@ray.remote
def apply(function, *args, **kwargs):
    return function(*args, **kwargs)


@dataclasses.dataclass
class Point:
    x: int


class Refused(Exception):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


def throw(error):
    raise error


def count(path):
    with open(path, "a") as file:
        file.write("x")
    return os.path.getsize(path)


@pytest.fixture
def on_ray(backend):
    if backend != "ray":
        pytest.skip("needs a worker of Ray's")


@pytest.fixture(params=["fixed", "awaiting"])
def compile(request):
    def awaiting(function):
        async def wrapper(x):
            return function(x)

        return wrapper

    return lambda function, **options: asyncdag.compile(
        function if request.param == "fixed" else awaiting(function), **options
    )


async def appears(path):
    while not path.exists():
        await asyncio.sleep(0.01)


async def test_a_task_reads_and_feeds_other_nodes(worker, compile):
    def pipeline(x):
        doubled = double.bind(worker.add.bind(x))
        return worker.add.bind(doubled), double.bind(x=doubled), apply.bind(sum, [doubled, x])

    async with compile(pipeline) as graph:
        assert [result async for result in graph.map(range(3))] == [(3, 4, 2), (5, 8, 5), (7, 12, 8)]


async def test_a_dag_of_tasks_alone_compiles():
    with InputNode() as x:
        dag = double.bind(double.bind(x))
    async with asyncdag.compile(dag) as graph:
        assert await graph.execute(3) == 12
        assert list((await graph.statistics()).nodes) == ["double", "double#2"]


async def test_a_task_that_has_two_readers_runs_once(worker, compile, tmp_path):
    def pipeline(x):
        counted = apply.bind(count, x)
        return worker.echo.bind(counted), double.bind(counted), counted

    async with compile(pipeline) as graph:
        assert await graph.execute(tmp_path / "count") == (1, 2, 1)


@pytest.mark.parametrize("test", [bool, lambda node: node == 0, lambda node: node != 0], ids=["if", "==", "!="])
async def test_a_node_that_was_not_awaited_cannot_choose_a_branch(worker, compile, test):
    with pytest.raises(asyncdag.CompileError, match="FunctionNode only stands for a result"):
        async with compile(lambda x: worker.echo.bind(test(double.bind(x)))) as graph:
            await graph.execute(0)
    node = double.bind(0)  # Outside a graph's function, it is as Ray made it.
    assert node and node != 0 and node in {node} and node not in [double.bind(0)]


async def test_a_node_has_its_constants_as_they_were_when_it_was_bound(backend, compile):
    @ray.remote(num_cpus=0)
    class Plain:
        def echo(self, value):
            return value

    def nodes(x):
        seen, bound = [], []
        for number in range(2):
            seen.append(number)
            bound.append([double.bind(seen), *[actor.echo.bind(value=seen) for actor in actors]])
        return bound

    actors = [Plain.remote()] if backend == "ray" else []
    async with compile(nodes) as graph:
        assert await graph.execute(None) == [[seen * 2, *[seen] * len(actors)] for seen in ([0], [0, 1])]


async def test_a_function_awaits_and_gathers_tasks(worker):
    async def function(x):
        first = double.bind(x)
        return await first, await asyncio.gather(double.bind(first), worker.add.bind(first)), await first

    async with asyncdag.compile(function) as graph:
        assert await graph.execute(1) == (2, [4, 3], 2)
    with pytest.raises(TypeError, match=r"use \.remote"):
        await double.bind(1)


async def test_nodes_that_differ_in_their_function_or_options_are_told_apart(on_ray):
    def cpus():
        return ray.get_runtime_context().get_assigned_resources()["CPU"]

    async def function():
        adders = [ray.remote(lambda x, n=n: x + n) for n in range(3)]
        sums = [await adder.bind(10) for adder in adders]
        return sums, [await apply.options(num_cpus=n).bind(cpus) for n in (1, 2)]

    async with asyncdag.compile(function) as graph:
        assert await graph.execute() == ([10, 11, 12], [1, 2])


async def test_max_calls_and_num_returns_are_kept(on_ray):
    @ray.remote(max_calls=1, num_returns=2)
    def whereabouts(x):
        return x, os.getpid()

    async with asyncdag.compile(lambda x: whereabouts.bind(x)) as graph:
        (first, one), (second, other) = await graph.execute("a"), await graph.execute("b")
    assert (first, second) == ("a", "b")
    assert one != other


async def test_arrays_and_the_tests_own_classes_pass_through_a_task(worker, compile):
    def bump(array, point):
        array += point.x
        return array, point

    async with compile(
        lambda x: worker.apply.bind(bump, double.bind(x), apply.bind(lambda p: Point(p.x + 1), Point(1)))
    ) as graph:
        array, point = await graph.execute(np.ones(1 << 18))
    assert (array.min(), array.max(), point) == (4, 4, Point(2))


async def test_a_class_passes_through_a_task_whole_and_leaves_the_callers_own_alone(compile):
    class Planet(enum.Enum):
        EARTH = (5, 6)

        def __init__(self, mass, radius):
            self.mass = mass

    class Meter:
        def read(self):
            return rate

    @ray.remote
    def weigh(planet: Planet, meter):
        return planet.mass + Planet.EARTH.mass, meter

    rate = 1
    async with compile(lambda x: weigh.bind(x, meter=Meter())) as graph:
        mass, meter = await graph.execute(Planet.EARTH)
    rate = 2
    assert (mass, type(meter), Meter().read()) == (10, Meter, 2)


async def test_a_task_imports_the_names_that_its_module_has_imported():
    draw = ray.remote(max_calls=1)(lambda: random())
    async with asyncdag.compile(lambda: draw.bind()) as graph:
        assert await graph.execute() != await graph.execute()


async def test_a_task_may_write_to_an_array_that_it_is_given(compile):
    async with compile(lambda x: apply.bind(lambda array: array.__iadd__(1), x)) as graph:
        assert (await graph.execute(zeros := np.zeros(1 << 18))).min() == 1
    assert not zeros.any()


async def test_a_generator_that_a_task_returns_is_not_taken_for_its_first_item():
    async with asyncdag.compile(lambda x: apply.bind(lambda x: (n for n in range(x)), x)) as graph:
        with pytest.raises(asyncdag.Error, match="The result of apply cannot be pickled"):
            await graph.execute(2)


async def test_a_death_that_a_task_raises_is_not_its_workers():
    async with asyncdag.compile(lambda: apply.bind(lambda: throw(ray.exceptions.ActorDiedError()))) as graph:
        with pytest.raises(ray.exceptions.ActorDiedError):
            await graph.execute()


async def test_stop_iteration_in_a_task_fails_its_execution():
    async with asyncdag.compile(lambda x: apply.bind(lambda x: next(iter(x)), x)) as graph:
        with pytest.raises(RuntimeError, match="StopIteration"):
            await graph.execute([])


async def test_an_exception_arrives_as_itself_and_fails_one_execution(worker, compile):
    async with compile(lambda x: worker.echo.bind(apply.bind(lambda x: throw(x) if x else x, x))) as graph:
        with pytest.raises(Refused, match="status 429") as caught:
            await graph.execute(Refused(status=429))
        assert (type(caught.value), caught.value.status) == (Refused, 429)
        assert any("in throw" in str(cause) for cause in causes(caught.value))
        assert await graph.execute(0) == 0


async def test_return_in_a_task_ends_the_execution(worker, compile):
    async with compile(lambda x: worker.add.bind(apply.bind(lambda x: throw(asyncdag.Return(x)), x))) as graph:
        assert await graph.execute("early") == "early"


async def test_a_retry_runs_the_failed_task_again_and_spares_the_finished_one(compile, tmp_path):
    def flaky(path, earlier):
        return (earlier, tries) if (tries := count(path)) == 3 else throw(Flaky())

    def pipeline(x):
        return apply.bind(flaky, x, apply.bind(count, tmp_path / "finished"))

    async with compile(pipeline, retries=2, retry_on=Flaky) as graph:
        assert await graph.execute(tmp_path / "flaky") == (1, 3)


async def test_a_workers_death_is_raised_or_retried(on_ray, compile, tmp_path):
    def pipeline(x):
        return apply.options(max_retries=0).bind(lambda path: count(path) > 1 or os._exit(1), x)

    async with compile(pipeline) as graph:
        with pytest.raises(asyncdag.ActorDiedError, match="The worker of task apply has died"):
            await graph.execute(tmp_path / "raised")
    async with compile(pipeline, retries=1) as graph:
        assert await graph.execute(tmp_path / "retried") is True


async def test_cancelling_an_execution_interrupts_its_task(on_ray, compile, tmp_path):
    def endless(folder):
        try:
            (folder / "started").touch()
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            (folder / "interrupted").touch()
            raise

    async with compile(lambda x: apply.bind(endless, x)) as graph:
        execution = start(graph.execute(tmp_path))
        await appears(tmp_path / "started")
        await cancel(execution)
        await appears(tmp_path / "interrupted")


async def test_a_task_feeds_a_stream_and_is_a_pools_key(worker, compile):
    async with asyncdag.pool([Worker.remote()]) as pool:

        def pipeline(x):
            doubled = double.bind(x)
            return worker.collect.bind(pool.count.options(key=doubled).bind("tasks", doubled))

        async with compile(pipeline) as graph:
            assert await graph.execute(2) == [0, 1, 2, 3]


async def test_a_graph_wide_group_applies_to_the_actors_nodes_alone(worker, compile):
    async with compile(lambda x: worker.where.bind(double.bind(x)), concurrency_group="compute") as graph:
        assert (await graph.execute(1))[0] == "compute"


async def test_a_sequential_graph_keeps_its_actors_order_behind_tasks_that_overtake():
    def pipeline(x):
        return worker.record.bind("order", apply.bind(lambda x: time.sleep(0.1 * (3 - x)) or x, x))

    async with Worker.remote() as worker, asyncdag.compile(pipeline, sequential=True) as graph:
        await asyncio.gather(*map(graph.execute, range(4)))
        assert await worker.log("order") == [0, 1, 2, 3]
    async with asyncdag.compile(lambda x: double.bind(x), sequential=True) as graph:
        assert await asyncio.gather(*map(graph.execute, range(4))) == [0, 2, 4, 6]


async def test_a_graph_with_a_task_can_be_passed_to_an_actor(worker):
    async with asyncdag.compile(lambda x: double.bind(x)) as graph:
        assert await worker.apply(lambda graph: graph.execute(4), graph) == 8


async def test_a_failed_input_keeps_the_task_from_running(worker, compile, tmp_path):
    async with compile(lambda x: apply.bind(lambda path, _: count(path), x, worker.fail.bind())) as graph:
        with pytest.raises(Boom):
            await graph.execute(tmp_path / "count")
    assert not (tmp_path / "count").exists()


async def test_a_task_that_gives_no_single_result_is_refused():
    @ray.remote
    def numbers(x):
        yield x

    with pytest.raises(asyncdag.CompileError, match="numbers is a generator"):
        await asyncdag.compile(lambda x: numbers.bind(x))
    with pytest.raises(asyncdag.CompileError, match="num_returns=0"):
        await asyncdag.compile(lambda x: double.options(num_returns=0).bind(x))
