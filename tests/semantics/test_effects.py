"""A call to a remote object takes effect once for its step id, however deeply the retrying graph is nested."""

import asyncio
import contextlib

import pytest
from support import Counter, Flaky, crash, start

import asyncdag

from .helpers import count_one, counter, flaky, run


@contextlib.asynccontextmanager
async def shared_counter():
    async with asyncdag.open_state():
        yield await counter()


async def count_and_fail(self, key, failures=1):
    return flaky(self, key, await count_one(), failures)


@pytest.mark.parametrize("starter", ["a direct call", "a node", "a function that awaits", "a node of a nested graph"])
async def test_an_effect_happens_once_when_only_an_inner_graph_retries(a, b, key, form, starter):
    async def inner():
        return await run(form(lambda: b.run.bind(count_and_fail, key, 2)), retries=2)

    async def middle():
        return await run(lambda: a.apply.bind(inner))

    async with shared_counter() as total:
        if starter == "a direct call":
            answer = await a.apply(inner)
        elif starter == "a function that awaits":
            answer = await run(inner)
        else:
            answer = await run(lambda: a.apply.bind(inner if starter == "a node" else middle))
        assert (answer, await total.read()) == (1, 1)


@pytest.mark.parametrize("through", ["a direct call", "two direct calls", "a pool", "a graph", "a map", "a task"])
async def test_a_retried_node_does_not_repeat_the_effects_of_what_it_started(a, b, c, key, form, through):
    replicas = asyncdag.pool([b, c])

    async def count():
        if through == "a direct call":
            return await b.apply(count_one)
        if through == "two direct calls":
            return await b.apply(lambda: c.apply(count_one))
        if through == "a pool":
            return await replicas.apply(count_one)
        if through == "a task":
            return await asyncio.ensure_future(b.apply(count_one))
        async with asyncdag.compile(form(lambda item: b.apply.bind(count_one, item))) as graph:
            if through == "a graph":
                return await graph.execute(0)
            return max([answer async for answer in graph.map([0])])

    async def starter(self):
        return flaky(self, key, [await count(), await count()], failures=2)

    async with shared_counter() as total:
        assert await run(form(lambda: a.run.bind(starter)), retries=2) == [1, 2]
        assert await total.read() == 2


async def test_an_effect_happens_once_when_both_the_inner_and_the_outer_graph_retry(a, b, key, form):
    async def inner():
        return await run(form(lambda: b.run.bind(count_and_fail, key, 5)), retries=1)

    async with shared_counter() as total:
        assert await run(form(lambda: a.apply.bind(inner)), retries=2) == 1
        assert await total.read() == 1
    assert len(await b.log((key, "flaky"))) == 6


async def test_a_nested_effect_is_not_repeated_after_the_death_of_the_node_that_started_it(a, phoenix, key, form):
    async def starter():
        answer = await a.apply(count_one)
        return await a.hold(key, answer)

    async with shared_counter() as total:
        execution = start(run(form(lambda: phoenix.apply.bind(starter)), retries=1))
        await a.until(key, "start")
        await crash(phoenix, restart=True)
        await a.open(key)
        assert (await execution, await total.read()) == (1, 1)


async def test_a_node_that_itself_calls_again_after_an_exception_has_two_effects(a, b, key, form):
    async def insist():
        with contextlib.suppress(Flaky):
            await b.run(count_and_fail, key)
        return await b.run(count_and_fail, key)

    assert await run(form(lambda: a.apply.bind(insist)), retries=1) == 2


@pytest.mark.parametrize("nested", [False, True], ids=["in the node", "in a call that it makes"])
@pytest.mark.parametrize("amounts", [(1, 2), (1, 1, 2)], ids=["first repeat", "second repeat"])
async def test_every_repeat_with_other_arguments_is_recovery_failed(a, b, key, form, nested, amounts):
    async def add(amount):
        return await (await counter()).add(amount)

    async def starter(self):
        amount = amounts[len(self.board.logs[key, "flaky"])]
        return flaky(self, key, await (b.apply(add, amount) if nested else add(amount)), len(amounts) - 1)

    async with shared_counter() as total:
        with pytest.raises(asyncdag.RecoveryFailed):
            await run(form(lambda: a.run.bind(starter)), retries=5)
        assert await total.read() == 1


class Batcher(asyncdag.Actor):
    def __init__(self):
        self.seen = set()

    @asyncdag.batch(max_size=1, max_wait=0)
    async def count_and_fail_once(self, keys, counters):
        answers = [total and await total.add() for total in counters]
        if keys[0] not in self.seen:
            self.seen.add(keys[0])
            raise Flaky
        return answers


@pytest.fixture(scope="module")
def batcher(backend):
    return Batcher.remote()


async def test_the_retry_of_a_batch_that_has_called_a_remote_object_is_recovery_failed(batcher, key, form):
    async with asyncdag.open_state() as state:
        total = await state.create("counter", Counter)
        with pytest.raises(asyncdag.RecoveryFailed):
            await run(form(lambda: batcher.count_and_fail_once.bind(key, total)), retries=3)
        assert await total.read() == 1


async def test_a_batch_that_has_called_no_remote_object_is_retried(batcher, key, form):
    assert await run(form(lambda: batcher.count_and_fail_once.bind(key, 0)), retries=1) == 0
