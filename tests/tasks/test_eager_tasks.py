"""With `asyncio.eager_task_factory`, a task starts inside `create_task`, and may have ended when that returns."""

import asyncio
import contextlib
import sys

import pytest
from support import Boom, Counter, Worker, cancel, collect, start

import asyncdag

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")


def be_eager():
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)


class Eager(Worker):
    def __init__(self):
        super().__init__()
        be_eager()  # before the lifespan's task is made

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        be_eager()
        yield

    @asyncdag.batch(max_size=3, max_wait=0)
    async def inverses(self, numbers):
        return [1 / number if number else Boom() for number in numbers]

    @asyncdag.batch(max_size=3, max_wait=0)
    async def twice(self, values):
        yield values
        yield values


class EagerCounter(Counter):
    def be_eager(self):
        be_eager()

    def be_lazy(self):
        asyncio.get_running_loop().set_task_factory(None)

    @asyncdag.when(lambda self: self.value > 0)
    async def take_one(self):
        self.value -= 1
        return self.value


@pytest.fixture(autouse=True)
async def _eager_caller():
    be_eager()


@pytest.fixture(scope="module")
def eager(backend):
    return Eager.remote()


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("concurrency", [1, 64])
async def test_a_map_takes_executions_that_end_without_waiting(eager, ordered, concurrency):
    async def function(x):
        if x == 3:
            raise Boom
        return x if x % 2 else await eager.echo.bind(x)

    options = {"ordered": ordered, "concurrency": concurrency}
    async with asyncdag.compile(function) as graph:
        results = await collect(graph.map(range(6), return_exceptions=True, **options))
        assert await collect(graph.map([1, 5], **options)) == [1, 5]
        assert await collect(graph.map([], **options)) == []
        with pytest.raises(Boom):
            await collect(graph.map([1, 3], **options))
    names = ["boom" if type(result) is Boom else str(result) for result in results]
    assert names == ["0", "1", "2", "boom", "4", "5"] if ordered else sorted(names) == [*"01245", "boom"]


async def test_a_map_takes_executions_that_fail_before_they_are_sent(eager):
    async with asyncdag.compile(lambda x: eager.echo.bind(x)) as graph:
        results = await collect(graph.map([0, (x for x in ()), 2], return_exceptions=True))
    assert [type(result) for result in results] == [int, asyncdag.Error, int]


async def test_calls_batches_and_streams_work_on_eager_loops(eager, key):
    assert await asyncio.gather(*map(eager.echo, range(5))) == list(range(5))
    assert await eager.echo.remote(1) == 1
    half, failed, quarter = await asyncio.gather(*map(eager.inverses, [2, 0, 4]), return_exceptions=True)
    assert (half, type(failed), quarter) == (0.5, Boom, 0.25)
    assert await asyncio.gather(*[collect(eager.twice(x)) for x in range(4)]) == [[x, x] for x in range(4)]
    assert await collect(eager.count("three", 3)) == [0, 1, 2]
    call = start(eager.hold(key))
    await eager.until(key, "start")
    await cancel(call)
    await eager.until(key, "cancelled")


async def test_the_eager_tasks_of_a_function_bind_nodes_and_read_streams(eager, key):
    async def branch(x):
        return x if x == 0 else await eager.add.bind(eager.echo.bind(x))

    async def function():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(branch(x)) for x in range(3)]
            items = group.create_task(collect(eager.doubled.bind(eager.count.bind(key, 3))))
        yield [task.result() for task in tasks]
        yield items.result()
        await asyncio.gather(eager.throw.bind(asyncdag.Return("early")), eager.hold.bind(key))

    async with asyncdag.compile(function, retries=1) as graph:
        assert await collect(graph.stream()) == [[0, 2, 3], [0, 2, 4], "early"]


async def test_a_sequential_graph_keeps_the_order_of_eager_tasks(eager, key):
    async with asyncdag.compile(lambda x: eager.record.bind(key, x), sequential=True, max_in_flight=2) as graph:
        await asyncio.gather(*map(graph.execute, range(10)))
    assert await eager.log(key) == list(range(10))


async def test_a_pool_scales_broadcasts_and_stops_on_eager_loops():
    async with asyncdag.pool([Eager.remote()]) as pool:
        replicas = asyncdag.replicas(pool)
        async with replicas.autoscale(Eager.remote, minimum=2, maximum=2, target_in_flight=1):
            while await pool.echo.broadcast(1) != [1, 1]:
                await asyncio.sleep(0.01)
        with pytest.raises(Boom):
            await pool.fail.broadcast()


async def test_an_eager_state_actor_runs_each_guarded_call_once():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", EagerCounter)
        await counter.be_eager()
        try:
            takers = [start(counter.take_one()) for _ in range(2)]
            await counter.add(5)
            assert await asyncio.gather(*takers) == [4, 3]
            assert (await counter.take_one(), await counter.read()) == (2, 2)
        finally:
            await counter.be_lazy()
