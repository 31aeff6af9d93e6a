"""In random graphs that pass on, share, keep and spoil arrays, no value ever changes under its owner."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

import asyncdag
from asyncdag._transport.shm import pools

SIZE = 2**14
ACTIONS = ["in place", "in place", "same", "new", "empty", "keep", "keep a view", "slice", "spoil", "flaky"]


class Hiccup(Exception):
    pass


class Holder(asyncdag.Actor, concurrency_groups={"other": 10}):
    def __init__(self):
        self.kept = []

    async def act(self, action, array):
        """Return an array whose elements are all one more."""
        value = int(array[0])
        await asyncio.sleep(0)
        assert (array == value).all()
        if action in ("new", "spoil", "empty"):
            result = (asyncdag.empty if action == "empty" else np.empty)(len(array), array.dtype)
            result[:] = value + 1
            if action == "spoil":
                array[:] = -1
            return result
        array += action != "same"
        if action == "flaky" and asyncdag.current().attempt == 0:
            raise Hiccup
        if action.startswith("keep"):
            self.kept.append((array if action == "keep" else array[5:9], value + 1))
        return array[1:] if action == "slice" else array

    async def changed(self):
        kept, self.kept = self.kept, []
        return [value for array, value in kept if (array != value).any()]


def random_graph(choose, holders):
    """Return a function to compile, and what each of its results adds to its input."""
    steps, added = [], [0]
    for _ in range(choose.randint(2, 8)):
        source, action = choose.choice(range(len(added))[-3:]), choose.choice(ACTIONS)
        options = {"readonly": choose.random() < 0.5, "concurrency_group": choose.choice([None, None, "other"])}
        steps.append((choose.choice(holders).act.options(**options), action, source))
        added.append(added[source] + (action != "same"))
    returned = [index for index in range(1, len(added)) if choose.random() < 0.3] + [len(added) - 1]

    def pipeline(x):
        values = [x]
        for method, action, source in steps:
            values.append(method.bind(action, values[source]))
        return [values[index] for index in dict.fromkeys(returned)]

    retries = 1 if any(action == "flaky" for _, action, _ in steps) else choose.choice([0, 0, 1])
    return pipeline, retries, [added[index] for index in dict.fromkeys(returned)]


@pytest.mark.parametrize("pool", ["roomy", "full"])
async def test_no_value_changes_under_its_owner(backend, pool, monkeypatch):
    if pool == "full":
        monkeypatch.setenv("ASYNCDAG_SHM_BYTES", str(pools.parts[pools.SegmentBudget].bytes + 6 * 8 * SIZE))
    holders, kept = [Holder.remote() for _ in range(3)], []

    async def execute(graph, value, added, patience):
        array = np.full(SIZE, value)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                results = await graph.execute(array)
            assert [set(np.unique(result)) for result in results] == [{value + more} for more in added]
            for index, result in enumerate(results):
                result[:] = -value - index
                kept.append((result, -value - index))
        assert (array == value).all()

    for seed in range(40):
        choose = random.Random(seed)
        pipeline, retries, added = random_graph(choose, holders)
        async with asyncdag.compile(pipeline, retries=retries, retry_on=Hiccup) as graph:
            for wave in range(2):
                patiences = [choose.choice([None, None, None, 0.001, 0.004]) for _ in range(4)]
                values = [1000 * seed + 100 * wave + 20 * index for index in range(4)]
                await asyncio.gather(*map(execute, [graph] * 4, values, [added] * 4, patiences))
        if seed % 4 == 3:
            assert [await holder.changed() for holder in holders] == [[]] * 3, f"seed {seed}"
            assert all((array == value).all() for array, value in kept), f"seed {seed}"
            kept.clear()
    for holder in holders:
        await asyncdag.stop(holder)
