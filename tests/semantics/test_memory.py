"""A loop with retries runs in bounded memory, and can still be rebuilt."""

import asyncio

import numpy as np
import psutil
import pytest
from support import crash

import asyncdag

from .helpers import run

MOST_MEBIBYTES = 150
ELEMENTS = 125_000
"""Of 8 bytes each, which makes 1 MB."""


class Gauge:
    """Watches the memory of its process, and stops a loop that would otherwise take gigabytes."""

    def __init__(self):
        self.process = psutil.Process()
        self.first = self.process.memory_info().rss
        self.most_growth = 0

    def measure(self):
        self.most_growth = max(self.most_growth, (self.process.memory_info().rss - self.first) >> 20)
        if self.most_growth > 2 * MOST_MEBIBYTES:
            raise MemoryError(f"The process has grown by {self.most_growth} MiB.")


class Table:
    def read(self):
        return bytes(8 * ELEMENTS)


class Solver(asyncdag.Actor):
    async def begin(self):
        self.gauge = Gauge()
        return np.zeros(ELEMENTS)

    async def step(self, values):
        self.gauge.measure()
        return values + 1

    async def absorb(self, model, batch):
        self.gauge.measure()
        return model + batch

    async def look_up(self):
        self.gauge.measure()
        table = await asyncdag.current_state().create("table", Table, exist_ok=True)
        return len(await table.read())

    async def most_growth(self):
        return self.gauge.most_growth


@pytest.mark.parametrize(
    ("awaited", "steps"), [("whole", 300), ("whole", 3000), ("in part", 300), ("never", 300), ("never", 3000)]
)
async def test_a_loop_with_retries_grows_neither_its_actor_nor_its_caller(on_ray, steps, awaited):
    solver, gauge = Solver.remote(), Gauge()

    async def solve():
        values = solver.begin.bind()
        for _ in range(steps):
            values = solver.step.bind(values)
            if awaited != "never":
                await (values if awaited == "whole" else values[0])
        return await values

    async def watch():
        while True:
            gauge.measure()
            await asyncio.sleep(0.02)

    async with asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(watch())
        values = await run(solve, retries=3)
        watcher.cancel()
    assert (values == steps).all()
    assert await solver.most_growth() < MOST_MEBIBYTES
    assert gauge.most_growth < MOST_MEBIBYTES


async def test_a_chain_of_values_that_are_not_copied_does_not_keep_all_its_inputs(on_local):
    solver = Solver.remote()

    async def train():
        model = solver.begin.options(copy=False).bind()
        for _ in range(600):
            model = solver.absorb.options(copy=False).bind(model, np.ones(ELEMENTS))
            await solver.most_growth.options(after=model).bind()
        return solver.step.bind(model)

    assert (await run(train, retries=1) == 601).all()
    assert await solver.most_growth() < MOST_MEBIBYTES


async def test_the_state_actor_forgets_its_answers_to_nodes_that_cannot_run_again(on_local):
    solver = Solver.remote()

    async def search():
        await solver.begin.bind()
        return sum([await solver.look_up.bind() for _ in range(400)])

    assert await run(search, retries=1) == 400 * 8 * ELEMENTS
    assert await solver.most_growth() < MOST_MEBIBYTES


async def test_a_rebuild_goes_back_no_further_than_the_last_awaited_value(a, phoenix, key, on_local):
    async def step(number):
        return await a.record(key, number) + 1

    async def pipeline():
        node = 0
        for number in range(6):
            node = phoenix.apply.bind(step, node)
            if number == 3:
                await node
        await a.echo.bind(node)
        await crash(phoenix, restart=True)
        return a.echo.bind(node)

    assert await run(pipeline, retries=1) == 6
    assert await a.log(key) == [0, 1, 2, 3, 4, 5, 4, 5]


@pytest.mark.parametrize("awaited", ["in part", "never"])
async def test_a_long_chain_is_rebuilt_from_where_it_was_last_cut(a, phoenix, key, on_local, awaited):
    async def step(values):
        await a.record(key, "step")
        return values + 1

    async def pipeline():
        values = phoenix.apply.bind(np.zeros, ELEMENTS)
        for _ in range(300):
            values = phoenix.apply.bind(step, values)
            if awaited == "in part":
                await values[0]
        await values[0]
        await crash(phoenix, restart=True)
        return a.echo.bind(values)

    assert (await run(pipeline, retries=1) == 300).all()
    assert len(await a.log(key)) < 300 + MOST_MEBIBYTES
