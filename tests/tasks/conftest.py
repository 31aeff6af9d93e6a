"""What depends on the version of asyncio or of the interpreter. Each test runs on both backends."""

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
def a(backend):
    return Worker.remote("a")


@pytest.fixture(scope="package")
def b(backend):
    return Worker.remote("b")
