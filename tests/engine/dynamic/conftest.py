"""Graphs whose function awaits. Each test runs on both backends, and must leave nothing on the actors."""

import pytest
from sessions import backend_fixture
from support import Worker

from .helpers import nothing_left

backend = backend_fixture("local", "ray", num_cpus=8)


@pytest.fixture(autouse=True)
async def _leave_nothing(a, b, c, asyncdag_runtime):
    yield
    await nothing_left(a, b, c)


@pytest.fixture(scope="package")
def a(backend):
    return Worker.remote("a")


@pytest.fixture(scope="package")
def b(backend):
    return Worker.remote("b")


@pytest.fixture(scope="package")
def c(backend):
    return Worker.remote("c")
