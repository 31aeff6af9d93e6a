"""A plain `def` generator method is a stream. Bound with `copy=False`, it is a value."""

import asyncio
import functools
import itertools
import time

import pytest
from support import REQUEST, Boom, Flaky, Worker, cancel, collect, start

import asyncdag


def decorated(change):
    def decorate(function):
        return functools.wraps(function)(lambda *args: change(function(*args)))

    return decorate


class Plain(Worker):
    def numbers(self, key, stop=None, error=None, pause=0):
        self.board.note(key, "start")
        try:
            for number in itertools.islice(itertools.count(), stop):
                self.kept[key] = number + 1
                yield number
                time.sleep(pause) if pause else None
            if error is not None:
                raise error
        finally:
            self.board.note(key, "closed")

    @asyncdag.method(concurrency_group="compute")
    def stall(self, key):
        yield REQUEST.get()
        yield self.block(key)

    def total(self, numbers):
        return type(numbers).__name__, sum(numbers)

    def total_at_second_try(self, key, numbers):
        total = sum(numbers)
        if not self.board.counts[key, "tried"]:
            self.board.note(key, "tried")
            raise Flaky
        return total

    @asyncdag.batch(max_size=2, max_wait=3600)
    def spell(self, words, keys):
        try:
            for at in itertools.count():
                yield [word[at] if at < len(word) else StopAsyncIteration for word in words]
        finally:
            self.board.note(keys[0], "closed")

    passed_on = decorated(lambda generator: generator)(numbers)
    mapped = decorated(lambda generator: map(str, generator))(numbers)
    listed = decorated(list)(numbers)


@pytest.fixture(scope="module")
def plain(backend):
    return Plain.remote()


@pytest.fixture(params=["fixed", "awaiting"])
def form(request):
    def awaiting(function):
        async def wrapper():
            return function()

        return wrapper

    return awaiting if request.param == "awaiting" else lambda function: function


async def test_a_direct_call_is_a_stream_on_an_actor_and_on_a_pool(plain, key):
    for target in (plain, asyncdag.pool([plain])):
        assert await collect(target.numbers(key, 3)) == [0, 1, 2]
        assert await collect(target.numbers(key, stop=0)) == []
        assert await collect(target.numbers.options(copy=False)(key, 2)) == [0, 1]  # The option is for nodes.
        with pytest.raises(TypeError, match="is a stream, which has no ObjectRef"):
            target.numbers.remote(key)


async def test_a_node_streams_to_other_nodes_and_to_the_caller(a, plain, key, form):
    async with asyncdag.compile(form(lambda: a.collect.bind(plain.numbers.bind(key, 3)))) as graph:
        assert await graph.execute() == [0, 1, 2]
    async with asyncdag.compile(form(lambda: plain.doubled.bind(plain.numbers.bind(key, 3)))) as graph:
        assert await collect(graph.stream()) == [0, 2, 4]


async def test_a_function_that_awaits_iterates_over_the_node(plain, key):
    async def function():
        return [number async for number in plain.numbers.bind(key, 3)]

    async with asyncdag.compile(function) as graph:
        assert await graph.execute() == [0, 1, 2]


@pytest.mark.parametrize("pooled", [False, True])
async def test_with_copy_false_the_generator_is_handed_on_and_made_again_for_a_retry(plain, key, form, pooled):
    target = asyncdag.pool([plain]) if pooled else plain
    numbers = target.numbers.options(copy=False)

    def function():
        return target.total.bind(numbers.bind(key, 4)), target.total_at_second_try.bind(key, numbers.bind(key, 5))

    async with asyncdag.compile(form(function), retries=1, retry_on=Flaky) as graph:
        assert await graph.execute() == (("generator", 6), 10)


async def test_with_copy_false_the_generator_cannot_leave_its_loop(a, plain, key, form):
    async with asyncdag.compile(form(lambda: a.echo.bind(plain.numbers.options(copy=False).bind(key)))) as graph:
        with pytest.raises(asyncdag.Error, match="generator"):
            await graph.execute()


@pytest.mark.parametrize(
    ("error", "raised"), [(Boom(), Boom), (StopIteration(), RuntimeError), (StopAsyncIteration(), RuntimeError)]
)
async def test_an_exception_comes_after_the_items(plain, key, error, raised):
    items = []
    with pytest.raises(raised):
        async for item in plain.numbers(key, 2, error):
            items.append(item)
    assert items == [0, 1]


@pytest.mark.parametrize("pause", [0, 0.005])
async def test_an_endless_generator_lets_other_calls_run_and_is_closed_when_its_reader_leaves(plain, key, pause):
    async with plain.numbers(key, pause=pause) as numbers:
        assert await anext(numbers) == 0
        assert await plain.produced(key) <= 1025
    await plain.until(key, "closed")


async def test_cancelling_an_execution_closes_the_generator(a, plain, key, form):
    async with asyncdag.compile(form(lambda: a.collect.bind(plain.numbers.bind(key, pause=0.001)))) as graph:
        execution = start(graph.execute())
        await plain.until(key, "start")
        await cancel(execution)
        await plain.until(key, "closed")


async def test_an_item_arrives_while_the_generator_blocks_and_sees_the_request(plain, key):
    asyncdag.propagate(REQUEST)
    REQUEST.set("mine")
    async with plain.stall(key) as items:
        assert await anext(items) == "mine"
        await plain.open(key)
        assert await anext(items) == "unblocked"


async def test_a_batched_generator_may_be_plain(plain, key):
    streams = [collect(plain.spell(word, key)) for word in ("ab", "cde")]
    assert await asyncio.gather(*streams) == [["a", "b"], ["c", "d", "e"]]
    await plain.until(key, "closed")


async def test_a_decorator_must_give_an_iterator(plain, key):
    assert await collect(plain.passed_on(key, 2)) == [0, 1]
    assert await collect(plain.mapped(key, 2)) == ["0", "1"]
    with pytest.raises(TypeError, match="listed is a stream, but its decorator gave a list"):
        await collect(plain.listed(key, 2))


async def test_a_mesh_refuses_the_stream():
    class Rank(asyncdag.Actor, num_cpus=0):
        def numbers(self):
            yield 1

    async with asyncdag.mesh(Rank, 1).remote() as ranks:
        with pytest.raises(TypeError, match="is a stream method"):
            ranks.numbers()
