"""Where a value goes, and how long it stays."""

import asyncio
import os
import threading

import numpy as np
import pytest
from support import Boom, start

import asyncdag
from asyncdag._engine.dynamic import executor

from .helpers import count, run, until_count

MIB = 1024**2


class Watched:
    """Notes each actor that unpickles it. Anywhere else, that fails."""

    def __init__(self, seen=()):
        self.seen = seen

    def __reduce__(self):
        return arrive, (self.seen,)


def arrive(seen):
    return Watched((*seen, asyncdag.current().node))


async def test_a_value_that_is_only_bound_never_reaches_the_caller(a, b, c):
    async def pipeline():
        made = a.apply.bind(lambda: {"watched": Watched(), "flag": True})
        assert await made["flag"]
        early = b.echo.bind(made["watched"])
        await c.echo.options(after=early).bind()
        return c.apply.bind(lambda *values: [value.seen[-1] for value in values], early, made["watched"])

    assert await run(pipeline) == ["Worker.apply#2"] * 2


@pytest.mark.interpreted
async def test_no_byte_of_it_passes_the_callers_links(on_ray, a, b, monkeypatch):
    from asyncdag._engine.deployments.attempt import AttemptTable
    from asyncdag._wire.payloads import size_of

    sizes, record = [], AttemptTable.record
    monkeypatch.setattr(AttemptTable, "record", lambda *args: (sizes.append(size_of(args[-1])), record(*args)))

    async def pipeline():
        big = a.apply.bind(os.urandom, 4 * MIB)
        assert await b.apply.bind(len, big) == 4 * MIB
        return b.apply.bind(len, big[10:]), await big[:3]

    length, first = await run(pipeline)
    assert (length, len(first)) == (4 * MIB - 10, 3)
    assert 0 < sum(sizes) < 1000


async def test_a_late_reader_gets_the_result_as_it_was_returned(a, b):
    def share(self):
        self.kept["shared"] = {"list": [1], "array": np.zeros(MIB)}
        return self.kept["shared"]

    def spoil(shared):
        shared["list"].append(2)
        shared["array"] += 1

    async def pipeline():
        node = a.run.bind(share)
        await a.run.options(after=node).bind(lambda self: spoil(self.kept.pop("shared")))
        for reader in (a, b, a):
            await reader.apply.bind(spoil, node)
            await reader.apply.bind(lambda array: array.fill(5), node["array"])
        return node["list"], b.apply.bind(np.sum, node["array"])

    assert await run(pipeline) == ([1], 0)


async def test_a_value_is_held_while_its_node_can_be_used_and_no_longer(a, b):
    async def pipeline():
        node = a.echo.bind([1, 2])
        await node
        assert await count(a, "held") == 1
        part = node[1]
        del node
        assert await b.echo.bind(part) == 2
        assert await count(a, "held") == 1
        del part
        await until_count(a, "held", 0)
        await a.echo.bind(b.echo.bind())
        assert await count(a, "held") == await count(b, "held") == 0

    await run(pipeline)


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_loop_leaves_nothing_behind_its_steps(a, retries):
    async def pipeline():
        total = 0
        for _ in range(300):
            node = a.add.bind(total)
            total = await node
        await until_count(a, "held", 1)
        await until_count(a, "kept", retries)
        assert len(node._ref[0].scheduler.subgraphs) == 1
        return total

    assert await run(pipeline, retries=retries) == 300


async def test_a_node_that_another_thread_drops_is_released(a):
    async def pipeline():
        nodes = [a.echo.bind()]
        await nodes[0]
        await asyncio.to_thread(nodes.clear)
        await until_count(a, "held", 0)

    await run(pipeline)


async def test_a_result_that_does_not_pickle_fails_only_later_uses(a, b):
    async def pipeline():
        node = a.apply.bind(lambda: {"number": 1, "lock": threading.Lock()})
        early = b.add.bind(node["number"])
        assert await node["number"] == 1
        assert await early == 2
        for late in (node["number"], node, b.echo.bind(node)):
            with pytest.raises(asyncdag.Error, match=r"Worker\.apply cannot be pickled"):
                await late
        return a.echo.options(after=node).bind("ordered")

    assert await run(pipeline) == "ordered"


async def test_a_selection_that_fails_leaves_its_node_usable(a):
    async def pipeline():
        node = a.echo.bind({"here": 1})
        with pytest.raises(KeyError, match="missing"):
            await node["missing"]
        return node["here"]

    assert await run(pipeline) == 1


async def test_keys_that_are_equal_but_differ_select_for_themselves(a):
    async def pipeline(key):
        return a.apply.bind(np.arange, 3)[key]

    async with asyncdag.compile(pipeline) as graph:
        results = [(await graph.execute(key)).tolist() for key in (1, True, slice(1, None), [0, 2])]
    assert results == [1, [[0, 1, 2]], [1, 2], [0, 2]]


async def test_without_a_copy_a_late_reader_on_the_loop_gets_the_object_itself(a, b):
    async def pipeline(worker):
        numbers = worker.apply.options(copy=False).bind(lambda: (number for number in range(3)))
        return [await worker.apply.bind(next, numbers) for _ in range(3)]

    assert await run(pipeline, a) == await run(pipeline, asyncdag.pool([a, b])) == [0, 1, 2]


def bump(array):
    array += 1
    return {"array": array, "first": float(array[0])}


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_large_array_passes_through_branches(a, b, c, retries):
    async def pipeline(array):
        step = a.apply.bind(bump, array)
        array[:] = -1
        for worker in (b, c, c):
            if await step["first"] > 0:
                step = worker.apply.bind(bump, step["array"])
        return step["array"]

    async with asyncdag.compile(pipeline, retries=retries) as graph:
        results = await asyncio.gather(*[graph.execute(np.full(MIB, float(start))) for start in range(4)])
    assert [np.unique(result).tolist() for result in results] == [[4], [5], [6], [7]]


async def test_readers_that_wait_for_a_value_are_bounded_by_credit(on_ray, a, b, key):
    async def pipeline():
        blocker = b.hold.options(concurrency_group="compute").bind(key)
        await b.until(key, "start")
        big = a.apply.bind(lambda _: bytes(32 * MIB), a.hold.bind((key, "big")))
        sizes = [b.apply.options(concurrency_group="compute").bind(len, big) for _ in range(12)]
        await until_count(a, "calls", 13)
        await a.open((key, "big"))
        await until_count(a, "calls", 8)  # four fill the edge's 128 MiB
        await b.open(key)
        return blocker, sizes

    assert await run(pipeline) == (None, [32 * MIB] * 12)


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("ending", ["return", "raise", "node", "cancel", "Return", "close"])
async def test_nothing_is_left_after_any_ending(a, b, c, key, ending, retries):
    leaked = []

    async def pipeline():
        finished, stream = a.echo.bind(bytes(MIB)), a.count.bind(key)
        await finished
        running = b.hold.bind(key, finished)
        leaked.extend([finished, stream, running, c.add.bind(running, finished)])
        await b.until(key, "start")
        assert await count(a, "held") >= 1
        await c.record(key, "ready")
        if ending == "raise":
            raise Boom
        if ending in ("node", "Return"):
            return a.throw.bind(Boom() if ending == "node" else asyncdag.Return())
        await (b.open(key) if ending == "return" else asyncio.Event().wait())

    async with asyncdag.compile(pipeline, retries=retries) as graph:
        execution = start(graph.execute())
        await c.until(key, "ready")
        if ending == "cancel":
            execution.cancel()
        elif ending == "close":
            await graph.aclose()
        (outcome,) = await asyncio.gather(execution, return_exceptions=True)
        errors = {"raise": Boom, "node": Boom, "cancel": asyncio.CancelledError, "close": asyncdag.GraphClosedError}
        assert isinstance(outcome, errors.get(ending, type(None)))
        for worker in (a, b, c):
            for what in ("calls", "joins", "held", "kept"):
                await until_count(worker, what, 0)


async def test_the_cache_of_shapes_is_bounded_when_every_execution_has_a_new_one(a, b, key, monkeypatch):
    monkeypatch.setattr(executor, "MAX_SHAPES", 8)

    async def pipeline(name):
        if name is None:
            return a.hold.bind((key, "slow"), b.echo.bind("slow"))
        return b.echo.bind(a.echo.bind({name: name})[name])

    async with asyncdag.compile(pipeline) as graph:
        slow = start(graph.execute(None))
        await a.until((key, "slow"), "start")
        before = await count(b, "partitions")
        for name in range(60):
            assert await graph.execute(name) == name
        assert len(graph._executor.shapes) == 8
        await until_count(b, "partitions", before + 8)
        await a.open((key, "slow"))
        assert await slow == "slow"
        calls = {name: node.calls for name, node in (await graph.statistics()).nodes.items()}
        assert calls == {"Worker.echo": 61, "Worker.hold": 1, "Worker.echo#2": 60}
    await until_count(b, "partitions", before - 1)


async def test_the_cache_is_bounded_in_nodes_too(a, monkeypatch):
    monkeypatch.setattr(executor, "MAX_CACHED_NODES", 100)

    async def pipeline(size):
        return [a.echo.bind(index) for index in range(size)]

    async with asyncdag.compile(pipeline) as graph:
        for size in (40, 41, 42, 150, 43, 44):
            assert await graph.execute(size) == list(range(size))
        assert [len(shaped.plan.nodes) for shaped in graph._executor.shapes.values()] == [43, 44]


async def test_a_reader_that_waits_to_be_sent_does_not_take_a_value_from_a_later_one(a, b, c):
    async def pipeline(iterations):
        node = a.echo.bind(iterations)
        await node
        first = b.echo.bind(node)  # a new shape, so it waits for its actors
        for _ in range(iterations):
            await asyncio.sleep(0)
        second = c.echo.bind(node)
        del node
        await asyncio.sleep(0)
        return first, second

    for iterations in range(60):
        assert await run(pipeline, iterations) == (iterations, iterations)
