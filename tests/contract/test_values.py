import asyncio
import threading

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from support import Worker, crash, start

import asyncdag

MIB = 2**20


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "plain": lambda n: np.arange(n, dtype=np.float32),
    "read-only": lambda n: read_only(np.arange(n)),
    "from bytes": lambda n: np.frombuffer(bytes(range(8)) * n, dtype=np.int64),
    "strided": lambda n: np.arange(2 * n)[::2],
    "reversed": lambda n: np.arange(n)[::-1],
    "fortran": lambda n: np.asfortranarray(np.arange(n).reshape(4, -1)),
    "broadcast": lambda n: np.broadcast_to(np.arange(4), (n // 4, 4)),
    "datetime": lambda n: np.arange(n).astype("datetime64[s]"),
    "structured": lambda n: np.ones(n, dtype=[("x", "i4"), ("y", "f8")]),
    "objects": lambda n: np.array([str(i) for i in range(n // 4)], dtype=object),
    "empty": lambda n: np.zeros((0, n)),
}


@pytest.fixture
async def relay(a, b):
    """A graph that takes a value to another actor, another loop of that actor, and back."""

    def pipeline(x):
        return b.echo.options(concurrency_group="wide").bind(b.echo.bind(a.echo.bind(x)))

    async with asyncdag.compile(pipeline) as graph:
        yield graph.execute


async def test_builtin_values_keep_their_types(relay):
    values = [None, True, 2**100, -0.5, 1j, "é\ud800", b"", bytearray(b"x"), (), {1}, frozenset(), range(3), {(1,): []}]
    for value in values:
        result = await relay(value)
        assert (type(result), result) == (type(value), value)


async def test_functions_cycles_and_exceptions_are_values(relay):
    cycle = []
    cycle.append(cycle)
    function, result, error = await relay((lambda x: x + 1, cycle, KeyError("only a value")))
    assert function(1) == 2
    assert result[0] is result
    assert error.args == ("only a value",)
    assert type(await relay(KeyError())) is KeyError


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
async def test_an_array_arrives_equal_and_writable(a, relay, make):
    for size in (8, 2**17):
        array = make(size)
        result = await relay(array)
        np.testing.assert_array_equal(result, array, strict=True)
        assert result.flags.writeable and result.flags.aligned
        assert not np.shares_memory(result, array)
        assert await a.apply(lambda received: received.flags.writeable, array)


async def test_a_fortran_array_keeps_its_order(relay):
    assert (await relay(np.ones((512, 512), order="F"))).flags.f_contiguous


async def test_a_data_frame_arrives_equal_and_writable(relay):
    rows = np.arange(50_000)
    frame = pd.DataFrame(
        {"n": rows, "x": rows / 2, "text": rows.astype(str), "kind": pd.Categorical(rows % 3)},
        index=pd.to_datetime(rows, unit="s"),
    )
    result = await relay(frame)
    pd.testing.assert_frame_equal(result, frame)
    result.iloc[0, 0] = -1
    assert (result.iloc[0, 0], frame.iloc[0, 0]) == (-1, 0)


async def test_an_arrow_table_arrives_equal(relay):
    table = pa.table({"n": np.arange(100_000), "text": ["x", None] * 50_000})
    for value in (table, table.slice(7, 50_000), table["n"]):
        assert (await relay(value)).equals(value)


async def test_a_tensor_arrives_equal_and_writable(a):
    torch = pytest.importorskip("torch")
    square = torch.arange(2**18, dtype=torch.float32).reshape(512, 512)
    for tensor in (square, square.T, square[::2], square.bfloat16(), square[0, 0], square.clone().requires_grad_()):
        result = await a.echo(tensor)
        assert (result.dtype, result.requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert torch.equal(result, tensor)
        result.detach().add_(2**20)
        assert not torch.equal(result, tensor)


@pytest.mark.parametrize("kind", [bytes, bytearray])
async def test_bytes_of_changing_sizes_arrive_equal(relay, kind):
    for size in (1, 2**16 - 1, 2**16, 2**16 + 1, 24 * MIB, 3, MIB):
        value = kind(np.random.default_rng(size).bytes(size))
        result = await relay(value)
        assert type(result) is kind
        assert result == value


async def test_a_value_may_hold_many_large_buffers(relay):
    results = await relay([np.full(2**14, number) for number in range(300)])
    assert [(array.min(), array.max()) for array in results] == [(number, number) for number in range(300)]


async def test_a_value_past_the_limit_is_refused_by_name(a):
    # Zero pages that nobody touches take no memory.
    piece = np.zeros(2**30, dtype=np.uint8)
    with pytest.raises(asyncdag.Error, match="8 GiB"):
        await a.echo([piece[start:] for start in range(9)])
    assert await a.echo(1) == 1


@pytest.mark.parametrize("size", [4, MIB])
async def test_a_value_is_captured_when_its_method_returns(a, b, key, size):
    def produce(self):
        array = np.zeros(size)
        asyncio.get_running_loop().call_soon(array.fill, 1)
        return array

    def pipeline():
        array, held = a.run.bind(produce), b.hold.bind(key)
        return [worker.apply.bind(lambda array, _: array.sum(), array, held) for worker in (a, b)], array

    async with asyncdag.compile(pipeline) as graph:
        execution = start(graph.execute())
        await b.until(key, "start")
        await b.open(key)
        sums, array = await execution
    assert (sums, array.sum()) == ([0, 0], 0)


@pytest.mark.parametrize("size", [4, MIB])
@pytest.mark.parametrize("source", ["node", "input", "constant"])
async def test_receivers_never_see_each_others_writes(a, b, source, size):
    def scribble(array, *after):
        array += 1
        return int(array.max())

    def pipeline(x):
        shared = {"node": a.echo.bind(x), "input": x, "constant": np.zeros(size, np.uint8)}[source]
        seen = []
        for method in (a.apply, a.apply, a.apply.options(concurrency_group="wide"), b.apply, b.apply):
            seen.append(method.bind(scribble, shared, *seen[-1:]))
        return seen, shared

    original = np.zeros(size, np.uint8)
    async with asyncdag.compile(pipeline) as graph:
        for _ in range(2):
            seen, shared = await graph.execute(original)
            assert (seen, shared.max(), original.max()) == ([1] * 5, 0, 0)
            shared += 1


async def test_plain_containers_are_copied_inside_one_actor(a, key):
    def pipeline():
        kept = a.run.bind(lambda self: self.kept.setdefault(key, [[]]))
        return [a.apply.bind(lambda value, own: value[0].append(1) or own.append(1) or (value, own), kept, [])] * 2

    async with asyncdag.compile(pipeline) as graph:
        for _ in range(2):
            assert await graph.execute() == [([[1]], [1])] * 2
    assert await a.run(lambda self: self.kept.pop(key)) == [[]]


async def test_a_node_may_keep_what_it_receives(a, b, key):
    def keep(self, array):
        self.kept.setdefault(key, []).append(array[10:])

    async with asyncdag.compile(lambda x: b.run.bind(keep, a.apply.bind(lambda x: np.full(2**15, x), x))) as graph:
        for number in range(50):
            await graph.execute(number)
    kept = await b.run(lambda self: [(array.min(), array.max()) for array in self.kept.pop(key)])
    assert kept == [(number, number) for number in range(50)]


async def test_a_value_outlives_its_sender():
    sender = Worker.remote()
    array = await sender.apply(lambda: np.arange(MIB))
    await crash(sender, restart=False)
    array += 1
    np.testing.assert_array_equal(array, np.arange(MIB) + 1)


async def test_keeping_thousands_of_results_takes_no_descriptors(a):
    async def descriptors():
        return np.array([psutil.Process().num_fds(), await a.apply(lambda: psutil.Process().num_fds())])

    async with asyncdag.compile(lambda x: a.apply.bind(lambda x: np.full(2**14, x, np.int32), x)) as graph:
        kept = [await graph.execute(number) for number in range(100)]
        before = await descriptors()
        kept += [await graph.execute(number) for number in range(100, 3000)]
        # Ray opens a few sockets of its own when it likes.
        assert max(await descriptors() - before) <= 10
    assert [(array[0], array[-1]) for array in kept] == [(number, number) for number in range(3000)]


async def test_a_slow_receiver_holds_back_a_fast_sender_of_large_values(a, b, key):
    def make(self):
        self.board.note(key, "made")
        return np.zeros(8 * MIB, np.uint8)

    def pipeline():
        return b.hold.bind(key, a.run.bind(make)).nbytes

    async with asyncdag.compile(pipeline, concurrency_group="compute") as graph:
        executions = [start(graph.execute()) for _ in range(160)]
        await b.until(key, "start")
        # No event says that a sender has stopped. A pause that is too short can only let this pass, never fail it.
        made = 0
        while made < (made := len(await a.log(key))):
            await asyncio.sleep(0.3)
        await b.open(key)
        assert await asyncio.gather(*executions) == [8 * MIB] * 160
    assert made < 160


async def test_copy_false_hands_the_result_itself_to_readers_on_its_loop(a, key):
    def pipeline():
        lock = a.run.options(copy=False).bind(lambda self: self.kept.setdefault(key, threading.Lock()))
        return [a.run.bind(lambda self, got: got is self.kept[key], lock) for _ in range(2)]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == [True, True]


async def test_copy_false_still_copies_for_other_loops(a, b, key):
    def is_original(self, got):
        return got is self.kept.get(key), got

    def pipeline():
        value = a.run.options(copy=False).bind(lambda self: self.kept.setdefault(key, [1]))
        readers = (a.run, a.run.options(concurrency_group="wide"), b.run)
        return [reader.bind(is_original, value) for reader in readers], value

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == ([(True, [1]), (False, [1]), (False, [1])], [1])


async def test_without_copy_false_a_result_must_pickle_even_on_one_loop(a):
    async with asyncdag.compile(lambda: a.whoami.bind(a.apply.bind(lambda: threading.Lock()))) as graph:
        with pytest.raises(asyncdag.Error, match=r"Worker\.apply"):
            await graph.execute()
