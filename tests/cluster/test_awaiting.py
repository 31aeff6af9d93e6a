"""Graphs that await, with their actors on several nodes."""

import numpy as np
import pytest
from engine.dynamic.helpers import nothing_left
from engine.dynamic.test_random_programs import check_programs

import asyncdag

from .nodes import on, relayed


# Not the folder's actors, whose links another test counts.
@pytest.fixture(scope="module")
def near(cluster):
    return on("head").remote("near")


@pytest.fixture(scope="module")
def left(cluster):
    return on("left").remote("left")


@pytest.fixture(scope="module")
def right(cluster):
    return on("right").remote("right")


@pytest.mark.parametrize("retries", [0, 10_000])
async def test_random_programs_hold_across_nodes(near, left, right, key, retries):
    await check_programs([near, left, right], key, retries, 48)
    await nothing_left(near, left, right)


async def test_a_held_array_reaches_late_readers_on_every_node(near, left, right):
    async def pipeline():
        array = left.apply.bind(np.ones, 2**20)
        assert await array[0] == 1
        return [await reader.apply.bind(np.sum, array) for reader in (right, left, near, right)]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == [2**20] * 4


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_lost_link_loses_what_was_held_and_a_retry_runs_no_finished_node_again(right, key, retries):
    async def pipeline():
        node = far.record.bind(key, "ran")
        await node[0]  # Only a part, or the caller's copy would take the value's place.
        relay.cut()
        return right.echo.bind(node)

    async with on("left").remote() as far, relayed(far) as relay, asyncdag.compile(pipeline, retries=retries) as graph:
        if retries:
            assert await graph.execute() == "ran"
        else:
            with pytest.raises(asyncdag.LinkLostError):
                await graph.execute()
        assert await far.log(key) == ["ran"]
        await nothing_left(far)


async def test_a_value_that_was_awaited_whole_outlasts_a_lost_link(right, key):
    async def pipeline():
        node = far.record.bind(key, "ran")
        await node
        relay.cut()
        return right.echo.bind(node)

    async with on("left").remote() as far, relayed(far) as relay, asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == "ran"
        assert await far.log(key) == ["ran"]
