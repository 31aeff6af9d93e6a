"""Graphs whose function awaits. Each test runs on both backends, and must leave nothing on the actors."""

import pytest
from sessions import backend_fixture, worker_fixture

from .helpers import nothing_left

backend = backend_fixture("local", "ray", num_cpus=8)
a, b, c = map(worker_fixture, "abc")


@pytest.fixture(autouse=True)
async def _leave_nothing(a, b, c, asyncdag_runtime):
    yield
    await nothing_left(a, b, c)
