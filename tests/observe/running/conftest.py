"""Runs every test here on both backends."""

import pytest
from support import Worker

import asyncdag


@pytest.fixture(scope="package", autouse=True, params=["local", "ray"])
def backend(request):
    asyncdag.init(**{"local": {"local": True}, "ray": {"num_cpus": 8}}[request.param])
    yield request.param
    asyncdag.shutdown()


@pytest.fixture(scope="package")
def a(backend):
    return Worker.remote("a")


@pytest.fixture(scope="package")
def b(backend):
    return Worker.remote("b")
