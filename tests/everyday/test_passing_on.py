"""Memory that a method owned alone is passed on, and read-only readers share theirs. Nothing else does either."""

import asyncio
import weakref

import numpy as np
import pytest
from shared_memory import MIB, filled, home, needed
from support import Flaky, Worker, cancel, start

import asyncdag
from asyncdag._parts import parts
from asyncdag._transport.shm.pools import ProcessSegmentPool

pytestmark = needed


class Reader(Worker):
    @asyncdag.method(readonly=True)
    async def look(self, array, *after):
        return home(array), int(array.sum())

    async def items(self):
        yield add_one((make(1), []))

    def plain_items(self):
        yield add_one((make(1), []))


@pytest.fixture(scope="module")
def a(backend):
    return Reader.remote()


@pytest.fixture(scope="module")
def b(backend):
    return Reader.remote()


async def execute(pipeline, *args, **options):
    async with asyncdag.compile(pipeline, **options) as graph:
        return await graph.execute(*args)


def add_one(both):
    array, homes = both
    array += 1
    return array, [*homes, home(array)]


def make(value):
    array = asyncdag.empty(MIB, "u1")
    array[:] = value
    return array


# Passing on


@pytest.mark.parametrize("kind", ["array", "tensor"])
async def test_a_value_that_is_changed_in_place_is_copied_once_however_far_it_goes(a, b, kind):
    def pipeline(x):
        for method in (a.apply, a.apply, b.apply, b.apply.options(concurrency_group="wide"), a.apply):
            x = method.bind(add_one, x)
        return x

    original = filled(0) if kind == "array" else pytest.importorskip("torch").from_numpy(filled(0))
    result, homes = await execute(pipeline, (original, []))
    assert homes == [home(result)] * 5 and None not in homes
    assert (result == 5).all() and (original == 0).all()


async def test_a_large_slice_is_passed_on_and_a_small_one_does_not_pin_its_parent(a):
    parent, large = await a.apply(lambda x: (home(x), x[1000:]), np.arange(MIB))
    assert home(large) == parent and np.array_equal(large, np.arange(1000, MIB))
    parent, small = await a.apply(lambda x: (home(x), x[: MIB // 100]), np.arange(MIB))
    assert home(small) != parent and np.array_equal(small, np.arange(MIB // 100))


@pytest.mark.parametrize("method", ["items", "plain_items"])
async def test_a_streams_item_is_passed_on(a, method):
    ((array, homes),) = [item async for item in getattr(a, method)()]
    assert homes == [home(array)] != [None] and (array == 2).all()


KEEPERS = {
    "itself": lambda x: x,
    "view": lambda x: x[:10],
    "memoryview": memoryview,
    "tensor": lambda x: __import__("torch").from_numpy(x),
}


@pytest.mark.parametrize("kept", KEEPERS)
async def test_what_a_method_keeps_any_view_of_is_copied(a, key, kept):
    def keep(self, array):
        self.kept[key] = KEEPERS[kept](array)
        return array

    if kept == "tensor":
        pytest.importorskip("torch")
    result = await a.run(keep, filled(1))
    result += 1
    for number in range(3):
        await a.echo(filled(10 + number))
    assert await a.run(lambda self: int(self.kept.pop(key)[0])) == 1
    assert (result == 2).all()


async def test_two_views_of_one_memory_arrive_apart(a):
    first, second = await a.apply(lambda x: (x, x[:]), filled(1))
    first += 1
    assert (second == 1).all()


async def test_memory_moves_to_only_one_of_its_readers(a, b):
    def pipeline(x):
        source = a.apply.bind(add_one, x)
        return source[1], [reader.apply.bind(add_one, source) for reader in (a, b, b)]

    (first,), results = await execute(pipeline, (filled(0), []))
    assert [homes[1] for _, homes in results].count(first) == 1
    assert all((array == 2).all() for array, _ in results)


class Scrubbed:
    def __init__(self, array):
        self.array = array

    def __del__(self):
        self.array[:] = 0


class Box:
    def __init__(self, array, finalise=False):
        self.array = array
        if finalise:
            weakref.finalize(self, array.fill, 0)


class Hiding(Box):
    def __init__(self, array):
        self.array, self.hidden = array, Scrubbed(array)

    def __reduce__(self):
        return Box, (self.array,)


FINALISED = {
    "__del__": Scrubbed,
    "finalize": lambda array: Box(array, finalise=True),
    "hidden": Hiding,
    "on the array": lambda array: Box(weakref.finalize(view := array[:], array.fill, 0) and view),
}


@pytest.mark.parametrize("wrap", FINALISED.values(), ids=FINALISED)
@pytest.mark.parametrize("source", [filled, make], ids=["ordinary memory", "shared memory"])
async def test_a_result_is_captured_before_its_finaliser_runs(a, b, source, wrap):
    def produce():
        return wrap(source(1))

    whole = await a.apply(produce)
    assert (whole.array == 1).all()
    assert await execute(lambda: b.look.bind(a.apply.bind(produce).array)[1]) == MIB


async def test_a_retry_starts_from_what_the_failed_node_was_given(a, b):
    def spoil(array):
        array += 1
        if asyncdag.current().attempt < 2:
            raise Flaky
        return array

    result = await execute(lambda x: b.apply.bind(spoil, a.echo.bind(x)), filled(1), retries=2, retry_on=Flaky)
    assert (result == 2).all()


async def test_what_a_cancelled_call_has_kept_is_not_filled_again(a, b, key):
    async def keep_and_wait(self, array):
        self.kept[key] = array
        await self.hold(key)

    async with asyncdag.compile(lambda x: b.run.bind(keep_and_wait, a.echo.bind(x))) as graph:
        execution = start(graph.execute(filled(1)))
        await b.until(key, "start")
        await cancel(execution)
        await b.until(key, "cancelled")
    for number in range(5):
        await execute(lambda x: b.echo.bind(a.echo.bind(x)), filled(10 + number))
    assert await b.run(lambda self: bool((self.kept.pop(key) == 1).all()))


# empty


@pytest.mark.parametrize("kind", ["array", "tensor"])
async def test_an_array_from_empty_is_never_copied(a, b, kind):
    def produce():
        array = make(1)
        return array if kind == "array" else __import__("torch").from_numpy(array), [home(array)]

    if kind == "tensor":
        pytest.importorskip("torch")
    result, homes = await execute(lambda: b.apply.bind(add_one, a.apply.bind(produce)))
    assert homes == [home(result)] * 2 and None not in homes and (result == 2).all()


@pytest.mark.parametrize("dtype", [float, "u1", "U3", "datetime64[s]", "i4,f8", object, "(2,)f4"], ids=str)
@pytest.mark.parametrize("shape", [(), 0, 5, np.int64(2**17), (2**9, 2**8), [2**17, 0]], ids=str)
def test_empty_makes_what_numpy_would(shape, dtype):
    ours, theirs = asyncdag.empty(shape, dtype), np.empty(shape, dtype)
    assert (type(ours), ours.shape, ours.dtype, ours.strides) == (
        np.ndarray,
        theirs.shape,
        theirs.dtype,
        theirs.strides,
    )
    assert ours.flags.writeable and ours.flags.aligned


@pytest.mark.parametrize("dtype", ["U4", ">U1", "i4,U3", "(2,)U2"])
def test_empty_clears_used_memory_where_numpy_would(dtype, monkeypatch):
    monkeypatch.setitem(
        parts, ProcessSegmentPool, ProcessSegmentPool()
    )  # An earlier test's link retires its segments as it closes.
    used = asyncdag.empty(MIB, "u1")
    used[:], segment = 65, home(used)
    del used
    array = asyncdag.empty(MIB // np.dtype(dtype).itemsize, dtype)
    assert home(array) == segment is not None and array.tobytes() == bytes(MIB)


@pytest.mark.parametrize(("shape", "error"), [((-512, -512), ValueError), (1.5, TypeError), ({2**17}, TypeError)])
def test_empty_refuses_what_numpy_would(shape, error):
    with pytest.raises(error):
        asyncdag.empty(shape)


async def test_a_caller_keeps_the_array_that_it_sends(a):
    array = make(1)
    result, _ = await a.apply(add_one, (array, []))
    assert (array == 1).all() and (result == 2).all()


# readonly


@pytest.mark.parametrize("source", ["input", "node", "empty"])
async def test_read_only_readers_share_one_copy(a, b, source):
    def pipeline(x):
        value = x if source == "input" else a.apply.bind(filled if source == "node" else make, 1)
        asked = b.apply.options(readonly=True).bind(lambda array: (home(array), int(array.sum())), value)
        unasked = b.look.options(readonly=False).bind(value)
        return unasked, asked, [reader.bind(value) for reader in (a.look, b.look, b.look)]

    unasked, asked, marked = await execute(pipeline, filled(1))
    assert marked == [asked] * 3 and asked[0] is not None and asked[1] == MIB
    assert unasked[0] != asked[0] and unasked[1] == MIB


@pytest.mark.parametrize("retries", [0, 1])
async def test_readers_share_an_array_though_their_other_arguments_differ(a, b, retries):
    def pipeline(x, labels):
        return [reader.look.bind(x, labels[index]) for index, reader in enumerate((a, b, b))]

    seen = await execute(pipeline, filled(1), "abc", retries=retries)
    assert seen == [(seen[0][0], MIB)] * 3 and seen[0][0] is not None


@pytest.mark.parametrize("through", ["numpy", "torch"])
async def test_a_write_by_a_read_only_reader_reaches_no_other_now_or_later(a, b, through):
    def scribble(array):
        before = int(array.sum())
        (array if through == "numpy" else __import__("torch").from_numpy(array))[:] = 0
        return before, array

    def pipeline(x):
        first = a.apply.options(readonly=True).bind(scribble, x)
        return first, a.look.bind(x, first[0])[1], b.look.bind(x, first[0])[1]

    if through == "torch":
        pytest.importorskip("torch")
    async with asyncdag.compile(pipeline) as graph:
        for number in range(1, 5):
            (before, written), *later = await graph.execute(filled(number))
            assert [before, *later] == [number * MIB] * 3 and not written.any()


async def test_a_read_only_reader_may_keep_its_share(a, b, key):
    def keep(self, array):
        self.kept.setdefault(key, []).append(array)

    async with asyncdag.compile(lambda x: (a.run.options(readonly=True).bind(keep, x), b.look.bind(x))) as graph:
        for number in range(80):  # past the number of descriptors that a process keeps
            await graph.execute(filled(number, 2**16))
    assert await a.run(lambda self: [set(array) for array in self.kept.pop(key)]) == [{n} for n in range(80)]


async def test_there_may_be_more_read_only_readers_than_a_segment_has_shares(a, b):
    def pipeline():
        value = a.apply.bind(filled, 1, 2**16)
        return [reader.apply.options(readonly=True).bind(np.sum, value) for reader in (a, b) * 300]

    assert await execute(pipeline) == [2**16] * 600


async def test_many_executions_at_once_keep_their_own_shared_values(a, b):
    async with asyncdag.compile(lambda x: [reader.look.bind(x)[1] for reader in (a, b)]) as graph:
        results = await asyncio.gather(*[graph.execute(filled(number, 2**16)) for number in range(100)])
    assert results == [[number * 2**16] * 2 for number in range(100)]
