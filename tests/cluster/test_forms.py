"""Compiled and interpreted processes work together."""

import dataclasses

import numpy as np
import pytest

import asyncdag

from .nodes import on

pytestmark = pytest.mark.skipif(not asyncdag.compiled, reason="there is only one form")


@dataclasses.dataclass
class Trip:
    forms: list
    vector: np.ndarray


def visit(trip):
    return Trip([*trip.forms, asyncdag.compiled], trip.vector + 1)


@pytest.mark.parametrize("node", ["head", "left"])
async def test_values_and_errors_pass_between_the_two_forms(near, node):
    async with on(node, runtime_env={"env_vars": {"ASYNCDAG_INTERPRETED": "1"}}).remote("plain") as plain:

        def pipeline(trip):
            for actor in (plain, near, plain):
                trip = actor.apply.bind(visit, trip)
            return trip

        async with asyncdag.compile(pipeline, retries=1) as graph:
            for size in (3, 3, 100_000):
                trip = await graph.execute(Trip([], np.zeros(size)))
                assert trip.forms == [False, True, False] and (trip.vector == 3).all()
            with pytest.raises(AttributeError, match="forms"):
                await graph.execute(None)
