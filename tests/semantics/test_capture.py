"""A node gets its constants, variables and scope as they were at `.bind`, and its inputs as they were returned."""

import asyncio
import contextvars
import dataclasses
import itertools
import json
import threading

import numpy as np
import pytest
from support import collect, start

import asyncdag

from .helpers import count_one, flaky, run

VISITOR = asyncdag.propagate(contextvars.ContextVar("VISITOR"))


def visitor(*after):
    return VISITOR.get()["name"]


def drain(rows, *after):
    """Take every row out of a list, and give their sum."""
    return sum(rows.pop() for _ in range(len(rows)))


async def test_a_constant_is_as_it_was_at_bind_in_a_retry_too(a, key, form):
    def pipeline():
        rows = [1]
        node = a.run.bind(flaky, key, rows)
        rows.append(2)
        return node, a.echo.bind(rows)

    assert await run(form(pipeline), retries=1) == ([1], [1, 2])


@pytest.mark.parametrize("change", ["in place", "by set"])
@pytest.mark.parametrize("waits", [False, True], ids=["bound together", "awaited in turn"])
async def test_a_propagated_variable_is_as_it_was_at_each_bind(a, change, waits):
    async def pipeline():
        nodes = []
        for name in ("ann", "bob", "nobody"):
            if change == "in place":
                VISITOR.get()["name"] = name
            else:
                VISITOR.set({"name": name})
            if name != "nobody":
                nodes.append(a.apply.bind(visitor))
                if waits:
                    await nodes[-1]
        return nodes

    VISITOR.set({"name": "anonymous"})
    assert await run(pipeline) == ["ann", "bob"]


async def test_a_retry_has_the_propagated_variable_of_the_first_attempt(a, key, form):
    async def wait_and_fail_once(self):
        await self.hold(key)
        return flaky(self, key, visitor())

    VISITOR.set(record := {"name": "ann"})
    execution = asyncio.ensure_future(run(form(lambda: a.run.bind(wait_and_fail_once)), retries=1))
    await a.until(key, "start")
    record["name"] = "bob"
    await a.open(key)
    assert await execution == "ann"


async def test_a_node_has_the_scope_that_was_open_at_its_bind(a):
    async def pipeline():
        counts = [await a.apply.bind(count_one)]
        for _ in range(2):
            outside = a.apply.bind(count_one)
            async with asyncdag.open_state():
                first = a.apply.bind(count_one)
                counts.append(await asyncdag.resolve([outside, first, a.apply.bind(count_one, first)]))
        return counts, a.apply.bind(count_one)

    assert await run(pipeline) == ([1, [2, 1, 2], [3, 1, 2]], 4)


async def test_a_node_in_an_inner_scope_takes_effect_once_when_it_is_retried(a, key):
    async def count_and_fail_once(self):
        return flaky(self, key, await count_one())

    async def pipeline():
        await a.apply.bind(count_one)
        async with asyncdag.open_state():
            return await a.run.bind(count_and_fail_once), await count_one()

    assert await run(pipeline, retries=1) == (1, 2)


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("options", [{}, {"max_in_flight": 2}], ids=["at once", "after a wait"])
async def test_map_captures_each_input_before_it_takes_the_next(a, form, kind, size, options):
    def frames():
        buffer = np.zeros(size)
        for number in range(8):
            buffer[:] = number
            yield buffer

    async def async_frames():
        for frame in frames():
            yield frame

    async with asyncdag.compile(form(lambda frame: a.apply.bind(np.mean, frame)), **options) as graph:
        assert await collect(graph.map(frames() if kind == "sync" else async_frames())) == list(range(8))


@dataclasses.dataclass(slots=True)
class Row:
    numbers: list


class Frame:
    def __init__(self):
        self.numbers = [0]


@pytest.fixture(params=["sync", "async"])
def generate(request):
    """Give a function that makes a sync or an async generator of an iterable's items."""

    def sync_items(items):
        yield from items

    async def async_items(items):
        for item in items:
            yield item
            await asyncio.sleep(0)

    return sync_items if request.param == "sync" else async_items


async def map_all(function, inputs, **options):
    async with asyncdag.compile(function) as graph:
        return await collect(graph.map(inputs, **options))


BUFFERS = {
    "list": (lambda: [0], lambda buffer: buffer),
    "dict with a lock": (lambda: {0: 0, "lock": threading.Lock()}, lambda buffer: buffer),
    "dataclass": (lambda: Row([0]), lambda buffer: buffer.numbers),
    "bytearray": (lambda: bytearray(1), lambda buffer: buffer),
    "memoryview": (lambda: memoryview(bytearray(1)), lambda buffer: buffer),
    "array": (lambda: np.array([0, np.nan]), lambda buffer: buffer),
    "tensor": (lambda: pytest.importorskip("torch").zeros(2), lambda buffer: buffer),
    "series": (lambda: pytest.importorskip("pandas").Series([0, np.nan]), lambda buffer: buffer),
}


@pytest.mark.parametrize("name", BUFFERS)
@pytest.mark.parametrize("count", [1, 3, 8], ids=["one buffer", "a ring", "fresh buffers"])
async def test_map_gives_each_filling_of_a_buffer_and_keeps_the_last_change(a, generate, name, count):
    make, cells = BUFFERS[name]
    ring = [make() for _ in range(count)]

    def fill():
        for number in range(8):
            cells(ring[number % count])[0] = number
            yield ring[number % count]

    async def add(buffer):
        cells(buffer)[0] += await a.echo.bind(100)
        return int(cells(buffer)[0])

    assert await map_all(add, generate(fill())) == list(range(100, 108))
    assert sorted(int(cells(buffer)[0]) for buffer in ring) == list(range(108 - count, 108))


@pytest.mark.parametrize(
    "pairs",
    [enumerate, lambda rows: zip(itertools.count(), reversed(rows)), lambda rows: itertools.islice(enumerate(rows), 2)],
)
async def test_map_gives_the_inputs_themselves_from_builtin_iterators(a, pairs):
    rows = [{}, {}]

    async def identify(pair):
        return await a.echo.bind(id(pair[1]))

    assert set(await map_all(identify, pairs(rows))) == set(map(id, rows))


async def test_map_captures_from_builtin_iterators_over_a_generator(a):
    def fill():
        row = {}
        for row["n"] in range(4):
            yield row

    async def number(pair):
        return await a.echo.bind(pair[1][0]["n"])

    assert await map_all(number, enumerate(zip(fill(), range(4), strict=True))) == [0, 1, 2, 3]


async def test_map_writes_changes_back_with_originals_in_place_of_copies(a, generate):
    rows = [{"tags": [number], "old": 0} for number in range(3)]
    tags = [row["tags"] for row in rows]

    def mark():
        for row in rows:
            yield row
            row["seen"] = True

    async def change(row):
        row["tags"].append(await a.echo.bind("new"))
        row["both"] = [(row["tags"], row)]
        del row["old"]
        raise ValueError

    await map_all(change, generate(mark()), return_exceptions=True)
    assert tags == [[number, "new"] for number in range(3)]
    for row, own in zip(rows, tags, strict=True):
        assert row.keys() == {"tags", "both", "seen"}
        assert row["tags"] is row["both"][0][0] is own
        assert row["both"][0][1] is row


async def test_map_lets_a_function_change_fresh_inputs(a, generate):
    async def change(row):
        row["y"] = await a.echo.bind(1)
        return row

    assert await map_all(change, generate(map(json.loads, ["{}"] * 50)), concurrency=4) == [{"y": 1}] * 50


async def test_map_raises_if_two_executions_change_an_accumulator(a, generate):
    total, barrier = [], asyncio.Barrier(2)

    async def add(pair):
        await barrier.wait()
        pair[1].append(await a.echo.bind(pair[0]))

    with pytest.raises(asyncdag.Error, match="Pass a list"):
        await map_all(add, generate((number, total) for number in range(2)))


async def test_map_shares_live_objects_in_an_input(a, generate):
    queue, lock, settings = asyncio.Queue(), asyncio.Lock(), {"scale": [2]}

    async def put(job):
        async with job["lock"]:
            job["queue"].put_nowait(await a.echo.bind(job["n"] * job["settings"]["scale"][0]))

    jobs = ({"n": number, "queue": queue, "lock": lock, "settings": settings} for number in range(10))
    await map_all(put, generate(jobs), concurrency=3)
    assert sorted(queue.get_nowait() for _ in range(10)) == list(range(0, 20, 2))


async def test_map_lets_a_function_change_a_shared_object(a):
    frame = Frame()

    async def add(shared):
        shared.numbers.append(await a.echo.bind(1))

    await map_all(add, (frame for _ in range(10)), concurrency=3)
    assert sum(frame.numbers) == 10


async def test_map_raises_if_the_iterator_refills_an_object_that_is_not_data(a, generate):
    barrier = asyncio.Barrier(3)

    def fill():
        frame = Frame()
        for frame.numbers[0] in range(3):
            yield frame

    async def number(frame):
        await barrier.wait()
        return await a.echo.bind(frame.numbers[0])

    outcomes = await map_all(number, generate(fill()), return_exceptions=True)
    assert [isinstance(error, asyncdag.Error) and "same Frame" in str(error) for error in outcomes] == [True] * 3


@pytest.mark.parametrize("value", ["a list", "a generator"])
async def test_a_retried_reader_gets_a_new_copy_false_value(a, key, form, value):
    def make():
        return [1, 2, 3] if value == "a list" else (row for row in (1, 2, 3))

    def use_up_and_fail_once(self, rows):
        return flaky(self, key, drain(rows) if value == "a list" else sum(rows))

    def pipeline():
        return a.run.bind(use_up_and_fail_once, a.apply.options(copy=False).bind(make))

    assert await run(form(pipeline), retries=1) == 6


async def test_a_retried_reader_that_was_bound_late_gets_a_new_copy_false_value(a, key):
    async def pipeline():
        rows = a.run.options(copy=False).bind(lambda self: [self.board.note(key, "made") or 1, 2, 3])
        await a.until(key, "made")
        return await a.run.bind(lambda self, rows: flaky(self, key, drain(rows)), rows)

    assert await run(pipeline, retries=1) == 6


@pytest.mark.parametrize("other", ["another actor", "another loop", "the caller"])
async def test_a_reader_elsewhere_gets_a_copy_false_value_as_it_was_returned(a, b, form, other):
    def pipeline():
        rows = a.echo.options(copy=False).bind([1, 2, 3])
        total = a.apply.bind(drain, rows)
        if other == "the caller":
            return total, rows
        echo = b.echo if other == "another actor" else a.echo.options(concurrency_group="wide")
        return total, echo.options(after=total).bind(rows)

    assert await run(form(pipeline)) == (6, [1, 2, 3])


@pytest.mark.parametrize("other", ["another actor", "the caller"])
async def test_a_part_of_a_copy_false_value_goes_elsewhere_though_a_local_reader_takes_it_out(a, b, form, other):
    kept = []

    def pipeline():
        kept.append(record := a.echo.options(copy=False).bind({"id": 7}))
        kept.append(taken := a.apply.bind(dict.pop, record, "id"))
        return taken, record["id"] if other == "the caller" else b.echo.options(after=taken).bind(record["id"])

    assert await run(form(pipeline)) == (7, 7)


async def test_a_reader_whose_key_is_a_node_gets_a_copy_false_value_as_it_was_returned(a, b, c, form):
    replicas = asyncdag.pool([b, c])

    def pipeline():
        rows = a.echo.options(copy=False).bind([1, 2, 3])
        return replicas.echo.options(key=a.apply.bind(drain, rows)).bind(rows)

    assert await run(form(pipeline)) == [1, 2, 3]


@pytest.mark.parametrize("other", ["another actor", "the caller"])
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "a part"])
async def test_a_copy_false_value_that_a_local_reader_has_had_cannot_go_to_a_later_reader_elsewhere(a, b, other, whole):
    async def pipeline():
        rows = a.echo.options(copy=False).bind([1, 2, 3])
        await a.apply.bind(drain, rows)
        wanted = rows if whole else rows[0]
        return await (wanted if other == "the caller" else b.echo.bind(wanted))

    with pytest.raises(asyncdag.Error, match="copy=False"):
        await run(pipeline)


async def test_a_later_reader_on_the_same_loop_gets_the_copy_false_object_itself(a):
    async def pipeline():
        rows = a.echo.options(copy=False).bind([1, 2, 3])
        await a.apply.bind(list.append, rows, 4)
        return a.apply.bind(sum, rows)

    assert await run(pipeline) == 10


async def test_a_readonly_reader_does_not_spoil_a_copy_false_value(a, b):
    async def pipeline():
        rows = a.echo.options(copy=False).bind([1, 2, 3])
        return await a.apply.options(readonly=True).bind(sum, rows), await b.echo.bind(rows), await rows

    assert await run(pipeline) == (6, [1, 2, 3], [1, 2, 3])


async def test_a_graph_with_a_node_as_key_starts_over_from_the_inputs_that_it_was_given(a, b, key):
    replicas, items = asyncdag.pool([a]), [1]

    async def lose_once(self, value):
        await self.hold(key)
        if asyncdag.current().attempt == 0:
            raise asyncdag.RecoveryFailed("lost")
        return value

    execution = start(run(lambda x: replicas.run.options(key=b.echo.bind("k")).bind(lose_once, x), items, retries=1))
    await a.until(key, "start")
    items.append("later")
    await a.open(key)
    assert await execution == [1]
