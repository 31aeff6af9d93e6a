import asyncio

import pytest
from support import Boom, Counter, Flaky, cancel, collect, settle, start

import asyncdag


def flaky(value=None, *after):
    if asyncdag.current().attempt == 0:
        raise Flaky
    return value


def retrying(pipeline, retries=1):
    return asyncdag.compile(pipeline, retries=retries, retry_on=(Flaky,))


async def test_an_execution_is_replayed_until_its_retries_are_spent(a, key):
    def fail_until(self, success):
        call = asyncdag.current()
        self.board.note((key, success), (call.attempt, call.execution))
        if call.attempt < success:
            raise Flaky(call.attempt)
        return call.attempt

    async with retrying(lambda success: a.run.bind(fail_until, success), retries=2) as graph:
        assert await graph.execute(2) == 2
        with pytest.raises(Flaky) as caught:
            await graph.execute(3)
    assert caught.value.args == (2,)
    attempts, executions = zip(*await a.log((key, 3)), strict=True)
    assert (attempts, len(set(executions))) == ((0, 1, 2), 1)


@pytest.mark.parametrize(
    ("options", "runs"),
    [({"retries": 2}, 1), ({"retries": 2, "retry_on": (Flaky,)}, 1), ({"retries": 2, "retry_on": (Exception,)}, 3)],
)
async def test_only_exceptions_in_retry_on_and_their_subclasses_are_retried(a, key, options, runs):
    def fail(self):
        self.board.note(key, "ran")
        raise Boom

    async with asyncdag.compile(lambda: a.run.bind(fail), **options) as graph:
        with pytest.raises(Boom):
            await graph.execute()
    assert await a.log(key) == ["ran"] * runs


async def test_finished_nodes_are_not_run_again(a, b, c, key):
    def pipeline(x):
        first = a.record.bind(key, x)
        second = b.record.bind(key, first)
        return first, c.record.bind(key, b.apply.bind(flaky, second))

    async with retrying(pipeline) as graph:
        assert await asyncio.gather(*map(graph.execute, range(20))) == [(x, x) for x in range(20)]
    for worker in (a, b, c):
        assert sorted(await worker.log(key)) == list(range(20))


@pytest.mark.parametrize("size", [1, 2**20])
async def test_a_retry_gets_its_inputs_as_they_were(a, b, size):
    def scribble(*buffers):
        for buffer in buffers:
            buffer[0] += 1
        return flaky([buffer[0] for buffer in buffers])

    def pipeline(x):
        return a.apply.bind(scribble, x, a.echo.bind(x), b.echo.bind(x), bytearray(size))

    async with retrying(pipeline) as graph:
        assert await graph.execute(bytearray(size)) == [1, 1, 1, 1]


async def test_a_node_runs_again_only_after_its_old_attempt_has_ended(a, b, key):
    async def slow_to_end(self):
        attempt = asyncdag.current().attempt
        self.board.note(key, ("start", attempt))
        try:
            yield attempt
            if attempt == 0:
                await asyncio.Event().wait()
        finally:
            await self.hold((key, "cleanup"))
            self.board.note(key, ("end", attempt))

    async def read(items):
        return [flaky(item) async for item in items]

    async with retrying(lambda: b.apply.bind(read, a.generate.bind(slow_to_end))) as graph:
        execution = start(graph.execute())
        await a.until((key, "cleanup"), "start")
        await settle(a, b)
        await a.open((key, "cleanup"))
        assert await execution == [1]
    log = await a.log(key)
    assert log[:3] == [("start", 0), ("end", 0), ("start", 1)]


async def test_a_cancelled_execution_is_not_retried(a, key):
    async with asyncdag.compile(lambda: a.hold.bind(key), retries=3, retry_on=(Exception,)) as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
        await cancel(execution)
        await a.until(key, "cancelled")
        await settle(a)
    assert await a.log(key) == ["start", "cancelled"]


async def test_a_finished_stream_runs_again_for_its_retried_reader(a, b, key):
    async def read(items):
        return flaky([item async for item in items])

    async with retrying(lambda: b.apply.bind(read, a.count.bind(key, 3))) as graph:
        assert await graph.execute() == [0, 1, 2]
    assert await a.log(key) == ["start", "closed"] * 2


async def test_a_stream_is_replayed_before_its_first_item_but_not_after(a):
    async def produce(self, fail_at):
        for number in range(3):
            yield flaky(number) if number == fail_at else number

    async with retrying(lambda fail_at: a.generate.bind(produce, fail_at)) as graph:
        assert await collect(graph.stream(0)) == [0, 1, 2]
        async with graph.stream(1) as items:
            assert await anext(items) == 0
            with pytest.raises(Flaky):
                await anext(items)


async def test_a_repeated_state_call_gets_the_recorded_answer(a):
    async def work():
        state = asyncdag.current_state()
        await state.create("scratch", Counter)
        await state.destroy("scratch")
        counter = await state.create("counter", Counter)
        answers = flaky([await counter.add(1), await counter.add(1), await counter.add(10)])
        return [*answers, await counter.add(100)]

    async with retrying(lambda: a.apply.bind(work)) as graph:
        assert await graph.execute() == [1, 2, 12, 112]


async def test_each_node_of_each_execution_takes_effect_once(a, b):
    async def add(*after):
        return flaky(await (await asyncdag.current_state().get("counter")).add())

    async with (
        retrying(lambda: [worker.apply.bind(add) for worker in (a, a, b)]) as graph,
        asyncdag.open_state() as state,
    ):
        counter = await state.create("counter", Counter)
        results = await asyncio.gather(*(graph.execute() for _ in range(10)))
        assert sorted(count for result in results for count in result) == list(range(1, 31))
        assert await counter.read() == 30


async def test_a_repeat_with_other_arguments_is_recovery_failed(a):
    async def add_by_attempt():
        counter = await asyncdag.current_state().get("counter")
        return flaky(await counter.add(1 + asyncdag.current().attempt))

    async with retrying(lambda: a.apply.bind(add_by_attempt)) as graph, asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        with pytest.raises(asyncdag.RecoveryFailed):
            await graph.execute()
        assert await counter.read() == 1


async def test_an_execution_with_its_own_scope_is_recomputed_in_a_new_one(a, b, key):
    async def add_by_attempt(_):
        counter = await asyncdag.current_state().create("counter", Counter)
        return flaky(await counter.add(1 + asyncdag.current().attempt))

    async with retrying(lambda: a.apply.bind(add_by_attempt, b.record.bind(key, "ran")), retries=2) as graph:
        assert await graph.execute() == 3
    assert await b.log(key) == ["ran", "ran"]


async def test_a_failure_that_is_retried_breaks_no_barrier(a):
    async def locate(position):
        index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
        return await index.offset(position, flaky(10) if position == 0 else 10)

    async with retrying(lambda position: a.apply.bind(locate, position)) as graph:
        assert await collect(graph.map([3, 2, 1, 0])) == [30, 20, 10, 0]
