"""Features that could deadlock or corrupt each other when they meet in one graph."""

import asyncio

import anyio
import numpy as np
import pytest

import asyncdag

MIB = 1 << 20


class Meeting:
    def __init__(self):
        self.count = 0

    def arrive(self):
        self.count += 1

    @asyncdag.when(lambda self, count: self.count >= count, barrier=True)
    def everyone(self, count):
        return self.count


class Tangle(asyncdag.Actor, concurrency_groups={"one": 1}):
    def __init__(self):
        self.buffer = np.zeros((1, 2))
        self.together = asyncio.Barrier(2)
        self.hogging = False
        self.saving = asyncio.Queue()

    async def count(self, n):
        for i in range(n):
            yield i

    async def trickle(self):
        yield 0
        await asyncio.Event().wait()

    async def total(self, items, extra=0):
        return sum([i async for i in items]) + extra

    async def load(self, _):
        return np.zeros(64 * MIB, "u1")

    async def meet(self, value, count):
        if isinstance(value, str):
            raise ValueError(value)
        meeting = await asyncdag.current_state().create("meeting", Meeting, exist_ok=True)
        await meeting.arrive()
        return await meeting.everyone(count)

    async def second(self, first, second):
        return second

    async def run_map(self, graph, inputs):
        return [type(result).__name__ async for result in graph.map(inputs, return_exceptions=True)]

    @asyncdag.batch(max_size=2, max_wait=60)
    async def table(self, items):
        import pandas

        return pandas.DataFrame({"label": items, "score": items})

    @asyncdag.batch(max_size=1, max_wait=0)
    async def refill(self, items):
        await self.together.wait()
        self.buffer[0] = items[0]
        return list(self.buffer)

    async def empty(self):
        return []

    async def append_then_fail_once(self, items):
        items.append(1)
        if not asyncdag.current().attempt:
            raise OSError
        return items

    @asyncdag.method(concurrency_group="one")
    async def time_out_on_a_guard(self):
        meeting = await asyncdag.current_state().create("meeting", Meeting)
        with anyio.CancelScope() as self.impatience:
            hog = asyncio.ensure_future(asyncdag.current().actor.hog())
            await meeting.everyone(1)
        overlapped = self.hogging
        self.hog_call = hog
        return overlapped

    @asyncdag.method(concurrency_group="one")
    async def hog(self):
        self.hogging = True
        self.impatience.cancel()
        for _ in range(20):
            await asyncio.sleep(0)
        self.hogging = False

    async def save_shielded(self, items):
        async def save():
            try:
                async for item in items:
                    self.saving.put_nowait(item)
                self.saving.put_nowait("ended")
            except RuntimeError:
                self.saving.put_nowait("cut")

        await asyncio.shield(asyncio.ensure_future(save()))

    async def saved(self):
        return await self.saving.get()

    async def return_from_a_task_group(self):
        async def look_up():
            raise asyncdag.Return(7)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(look_up())

    async def note(self, number):
        self.saving.put_nowait(number)
        return self.saving.qsize() - 1

    async def raise_generator_exit(self):
        raise GeneratorExit


@pytest.fixture(scope="module")
def pair(backend):
    return Tangle.remote(), Tangle.remote()


async def test_streams_whose_readers_wait_for_each_others_end_finish(pair):
    a, b = pair

    def crossed(n):
        s, t = a.count.bind(n), b.count.bind(n)
        return a.total.bind(s, b.total.bind(t)), b.total.bind(t, a.total.bind(s))

    async with asyncdag.compile(crossed) as graph:
        assert await graph.execute(5000) == (2 * sum(range(5000)),) * 2


async def test_large_values_that_wait_for_a_barrier_do_not_hold_back_those_it_needs(pair):
    a, b = pair

    def pipeline(i):
        large = a.load.bind(i)
        return b.second.bind(large, a.meet.bind(large, 3))

    async with asyncdag.compile(pipeline) as graph:
        assert [count async for count in graph.map(range(3))] == [3, 3, 3]


async def test_a_failure_in_a_map_inside_a_node_breaks_its_barriers(pair):
    a, b = pair
    async with asyncdag.compile(lambda x: b.meet.bind(x, 3)) as graph:
        assert await a.run_map(graph, [1, "bad", 3]) == ["BrokenStateError", "ValueError", "BrokenStateError"]


async def test_an_input_iterator_that_raises_breaks_the_barriers_of_an_open_scope(pair):
    def inputs():
        yield 1
        raise OSError("listing failed")

    async with asyncdag.compile(lambda x: pair[1].meet.bind(x, 3)) as graph, asyncdag.open_state():
        with pytest.raises(OSError, match="listing failed"):
            [count async for count in graph.map(inputs())]


async def test_a_batch_that_returns_a_table_is_refused(pair):
    for outcome in await asyncio.gather(pair[0].table(1), pair[0].table(2), return_exceptions=True):
        assert isinstance(outcome, asyncdag.Error)
        assert "DataFrame" in str(outcome)


async def test_a_batchs_results_are_captured_when_it_returns(pair):
    rows = await asyncio.gather(pair[0].refill(1), pair[0].refill(2))
    assert [row.tolist() for row in rows] == [[1, 1], [2, 2]]


async def test_a_value_handed_to_its_reader_is_made_again_for_a_retry(pair):
    a = pair[0]

    def pipeline():
        return a.append_then_fail_once.bind(a.empty.options(copy=False).bind())

    async with asyncdag.compile(pipeline, retries=1, retry_on=OSError) as graph:
        assert await graph.execute() == [1]


async def test_a_call_that_gives_up_on_a_guard_takes_a_slot_before_it_goes_on(pair):
    assert await pair[0].time_out_on_a_guard() is False


async def test_closing_wakes_those_that_wait_behind_a_paused_stream(pair):
    graph = await asyncdag.compile(lambda: pair[0].trickle.bind(), max_in_flight=1)
    async with graph.stream() as first:
        await anext(first)
        second = asyncio.ensure_future(anext(graph.stream()))
        await asyncio.sleep(0)
        await graph.aclose()
        with pytest.raises(asyncdag.GraphClosedError):
            await second


async def test_a_stream_that_outlives_its_readers_call_does_not_seem_to_end(pair):
    a, b = pair
    graph = await asyncdag.compile(lambda: b.save_shielded.bind(a.trickle.bind()))
    execution = asyncio.ensure_future(graph.execute())
    assert await b.saved() == 0
    await graph.aclose()
    with pytest.raises(asyncdag.GraphClosedError):
        await execution
    assert await b.saved() == "cut"


async def test_a_method_that_raises_generator_exit_fails_its_call(pair):
    with pytest.raises(asyncdag.Error, match="GeneratorExit"):
        await pair[0].raise_generator_exit()


async def test_return_works_from_inside_a_task_group(pair):
    assert await pair[0].return_from_a_task_group() == 7


async def test_calls_to_a_starting_actor_are_not_overtaken():
    actor = Tangle.remote()
    calls = [asyncio.ensure_future(actor.note(0))]
    while not calls[0].done():
        if len(calls) < 20_000:
            calls.append(asyncio.ensure_future(actor.note(len(calls))))
        await asyncio.sleep(0)
    assert await asyncio.gather(*calls) == list(range(len(calls)))
