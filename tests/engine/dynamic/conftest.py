"""Graphs whose function awaits. Each test runs on both backends, and must leave nothing on the actors."""

import pytest
from support import Worker

import asyncdag

from .helpers import nothing_left


@pytest.fixture(scope="package", autouse=True, params=["local", "ray"])
def backend(request):
    if request.param == "local":
        asyncdag.init(local=True)
    else:
        asyncdag.init(num_cpus=8)
    yield request.param
    asyncdag.shutdown()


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
