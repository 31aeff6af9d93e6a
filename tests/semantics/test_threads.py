"""A thread that a node starts is part of the node's work, so a retry does not repeat its calls to remote objects."""

import asyncio
import concurrent.futures
import contextvars
import gc
import multiprocessing.pool
import threading
import weakref

import pytest
from support import SCRATCH, Counter, Flaky, Worker, collect, crash, start

import asyncdag

from .helpers import counter, flaky, run


def start_thread(function, make=threading.Thread):
    """Call a function on a new thread, and return a future for its result."""
    future = concurrent.futures.Future()

    def report():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    make(target=report).start()
    return future


async def in_thread(function):
    return await asyncio.wrap_future(start_thread(function))


async def in_timer(function):
    return await asyncio.wrap_future(start_thread(function, lambda target: threading.Timer(0, target)))


async def in_second_thread(function):
    return await in_thread(lambda: start_thread(function).result())


async def in_default_executor(function):
    return await asyncio.get_running_loop().run_in_executor(None, function)


async def in_own_executor(function):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return await asyncio.wrap_future(executor.submit(lambda fn: fn(), fn=function))


async def in_thread_pool(function):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return await asyncio.to_thread(pool.apply, function)


PLACES = [in_thread, in_timer, in_second_thread, in_default_executor, in_own_executor, in_thread_pool]


@pytest.fixture
async def total():
    async with asyncdag.open_state():
        yield await counter()


def add_one(total):
    return lambda: asyncio.run(total.add())


@pytest.mark.parametrize("place", PLACES)
async def test_a_retry_does_not_repeat_the_effects_of_a_thread(a, key, total, place):
    async def node(self):
        return flaky(self, key, [await total.add(), await place(add_one(total)), await place(add_one(total))], 2)

    assert await run(lambda: a.run.bind(node), retries=2) == [1, 2, 3]
    assert await total.read() == 3


@pytest.mark.parametrize("through", ["the node's loop", "a direct call", "remote", "a stream", "a pool", "a graph"])
async def test_a_retry_does_not_repeat_the_effects_of_what_a_thread_started(a, b, key, form, total, through):
    async def items(self):
        yield await total.add()

    async def add():
        if through == "the node's loop":
            return await total.add()
        if through == "a stream":
            return (await collect(b.generate(items)))[0]
        if through == "a graph":
            return await run(form(lambda: b.apply.bind(total.add)))
        method = asyncdag.pool([b]).apply if through == "a pool" else b.apply
        return await (method.remote if through == "remote" else method)(total.add)

    async def node(self):
        loop = asyncio.get_running_loop()

        def work():
            if through == "the node's loop":
                return asyncio.run_coroutine_threadsafe(add(), loop).result()
            return asyncio.run(add())

        return flaky(self, key, await in_thread(work))

    assert (await run(form(lambda: a.run.bind(node)), retries=1), await total.read()) == (1, 1)


async def test_the_thread_of_a_nested_call_takes_effect_once(a, b, key, total):
    async def node(self):
        return flaky(self, key, await b.apply(in_thread, add_one(total)))

    assert (await run(lambda: a.run.bind(node), retries=1), await total.read()) == (1, 1)


async def test_a_threads_effect_is_not_repeated_after_its_actors_death(a, phoenix, key, total):
    async def node():
        return await a.hold(key, await in_thread(add_one(total)))

    execution = start(run(lambda: phoenix.apply.bind(node), retries=1))
    await a.until(key, "start")
    await crash(phoenix, restart=True)
    await a.open(key)
    assert (await execution, await total.read()) == (1, 1)


async def test_a_thread_that_an_earlier_attempt_left_running_has_no_second_effect(a, key, total):
    async def node(self):
        def late():
            self.board.gate(key).result()
            return add_one(total)()

        if key not in self.kept:
            self.kept[key] = start_thread(late)
            raise Flaky(key)
        answer = await in_thread(add_one(total))
        await self.open(key)
        with pytest.raises(asyncdag.LinkLostError):
            await asyncio.wrap_future(self.kept.pop(key))
        return answer

    assert (await run(lambda: a.run.bind(node), retries=1), await total.read()) == (1, 1)


async def test_a_thread_that_repeats_a_call_with_other_arguments_is_recovery_failed(a, key, total):
    async def node(self):
        amount = 1 + asyncdag.current().attempt
        return flaky(self, key, await in_thread(lambda: asyncio.run(total.add(amount))))

    with pytest.raises(asyncdag.RecoveryFailed):
        await run(lambda: a.run.bind(node), retries=1)
    assert await total.read() == 1


async def test_a_retried_batch_whose_thread_called_a_remote_object_is_recovery_failed(on_local, key, total):
    class Batching(Worker):
        @asyncdag.batch(max_size=1, max_wait=0)
        async def count(self, items):
            return [flaky(self, key, await in_default_executor(add_one(total)))]

    batching = Batching.remote()
    with pytest.raises(asyncdag.RecoveryFailed):
        await run(lambda: batching.count.bind(0), retries=1)
    assert await total.read() == 1


async def test_an_executors_thread_works_for_each_node_in_turn_and_then_for_none(a, key, total):
    async def submit(self):
        executor = self.kept.setdefault(key, concurrent.futures.ThreadPoolExecutor(1))
        return await asyncio.wrap_future(executor.submit(add_one(total)))

    async def node(self, number):
        return flaky(self, (key, number), await submit(self))

    assert [await run(lambda number: a.run.bind(node, number), number, retries=1) for number in range(2)] == [1, 2]
    assert [await a.run(submit), await a.run(submit)] == [3, 4]
    await a.run(lambda self: self.kept.pop(key).shutdown())


async def test_a_thread_that_is_started_in_an_empty_context_is_no_part_of_the_node(a, key, total):
    async def node(self):
        return flaky(self, key, await asyncio.wrap_future(contextvars.Context().run(start_thread, add_one(total))))

    assert await run(lambda: a.run.bind(node), retries=1) == 2


async def test_an_actor_that_a_node_starts_does_not_work_for_the_node(on_local, a, key, total):
    class Early(Worker):
        def __init__(self):
            super().__init__()
            start_thread(add_one(total)).result()

    async def node(self):
        async with Early.remote() as early:
            return flaky(self, key, await early.echo())

    await run(lambda: a.run.bind(node), retries=1)
    assert await total.read() == 2


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_thread_is_otherwise_as_it_would_be_in_any_program(a, retries):
    async def node():
        SCRATCH.set("the node's")
        seen = [await place(SCRATCH.get) for place in (in_thread, in_default_executor)]
        gc.disable()
        try:
            thread = threading.Thread(target=Counter)
            thread.start()
            thread.join()
            with pytest.raises(RuntimeError, match="once"):
                thread.start()
            reference = weakref.ref(thread)
            del thread
            return seen, reference() is None
        finally:
            gc.enable()

    assert await run(lambda: a.apply.bind(node), retries=retries) == ([None, None], True)
