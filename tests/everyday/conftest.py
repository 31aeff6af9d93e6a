"""Everyday Python in actors. Each test runs on both backends, unless it names one."""

import pytest
from support import Worker

import asyncdag


@pytest.fixture(scope="package", autouse=True, params=["local", "ray"])
def backend(request):
    if request.param == "local":
        asyncdag.init(local=True)
    else:
        asyncdag.init(num_cpus=8)
    yield request.param
    asyncdag.shutdown()


@pytest.fixture(scope="package")
def worker(backend):
    return Worker.remote()


@pytest.fixture
def on_local(backend):
    if backend != "local":
        pytest.skip("is about the local backend")
