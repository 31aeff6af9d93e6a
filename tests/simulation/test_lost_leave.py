"""A reader leaves a stream early and gives its result, but its `Leave` is lost with the link to the producer.

The caller has all that it needs from the reader, so it fails nothing, and waits for the producer to end.
"""

import functools

import pytest

import asyncdag
from asyncdag._wire.messages import Leave, PeerLost
from asyncdag._worker.partition_runner import PartitionRunner

from .world import Hang, World

SEEDS = range(10)


class Streamer(asyncdag.Actor):
    async def count(self, number):
        while True:
            yield (number := number + 1)

    async def first(self, items):
        return await anext(items)


def lose_the_leave(seed):
    """Return the execution's result, or `None` if the loss was examined before the result had got out."""

    def cut(link, message):
        if type(message) is Leave:
            link.cut(lose_all=True)

    async def main():
        producer, reader = (world.add_actor(functools.partial(Streamer), {None: 1}).handle for _ in range(2))
        async with asyncdag.compile(lambda number: reader.first.bind(producer.count.bind(number))) as graph:
            try:
                return await graph.execute(41)
            except asyncdag.LinkLostError:
                return None

    world = World(seed)
    world.watchers.append(cut)
    return world.run(main)


def test_the_producer_takes_the_lost_link_for_a_leave():
    assert {lose_the_leave(seed) for seed in SEEDS} - {None} == {42}


@pytest.mark.interpreted
def test_the_simulation_finds_the_hang_if_the_producer_does_not(monkeypatch):
    def only_report(runner, port, link):
        runner.partition.link.send_now(PeerLost(runner.partition.caller_port, runner.partition.port, port))

    monkeypatch.setattr(PartitionRunner, "_lost", only_report)
    with pytest.raises(Hang, match="its slowest reader"):
        for seed in SEEDS:
            lose_the_leave(seed)
