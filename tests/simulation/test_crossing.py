"""Two branches bring executions to a join in different orders, so each fills its window with what the other lacks."""

import asyncio
import functools

import pytest

import asyncdag
from asyncdag._runtime.edges import Outlet
from asyncdag._worker.node_runner import NodeRunner

from .world import EDGE_WINDOW, Hang, World

SEEDS = range(3)
VALUES = [str(number).ljust(EDGE_WINDOW, ".") for number in range(12)]


class Branch(asyncdag.Actor):
    def __init__(self, random):
        self._random = random

    async def shuffle(self, number):
        await asyncio.sleep(self._random.random())
        return number

    async def expand(self, number):
        return VALUES[number]

    @asyncdag.batch(max_size=2, max_wait=0.01)
    async def expand_batch(self, numbers):
        return [VALUES[number] for number in numbers]

    async def pair(self, left, right):
        return left, right


def run_branches(seed, method="expand", replicas=1):
    def new_target(count):
        make = functools.partial(Branch, world.random)
        return asyncdag.pool(world.add_actor(make, {None: 100}).handle for _ in range(count))

    def describe(number):
        branches = [new_target(replicas) for _ in range(2)]
        return new_target(1).pair.bind(*[getattr(side, method).bind(side.shuffle.bind(number)) for side in branches])

    async def main():
        async with asyncdag.compile(describe) as graph:
            return await asyncio.gather(*map(graph.execute, range(len(VALUES))))

    world = World(seed)
    return world.run(main)


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("method", ["expand", "expand_batch"])
def test_full_windows_do_not_deadlock_a_join(method, replicas):
    for seed in SEEDS:
        assert run_branches(seed, method, replicas) == [(value, value) for value in VALUES]


@pytest.mark.interpreted
def test_the_simulation_finds_the_deadlock_if_a_full_window_holds_back_everything(monkeypatch):
    monkeypatch.setattr(Outlet, "holds_back", lambda outlet, attempt_id: outlet.full)
    monkeypatch.setattr(NodeRunner, "_check_joins", lambda runner: None)
    with pytest.raises(Hang, match="a reader to take its earlier results"):
        for seed in SEEDS:
            run_branches(seed)
