"""What depends on the version of asyncio or of the interpreter. Each test runs on both backends."""

import pytest
from sessions import backend_fixture
from support import Worker

backend = backend_fixture("local", "ray", num_cpus=8)


@pytest.fixture(scope="package")
def a(backend):
    return Worker.remote("a")


@pytest.fixture(scope="package")
def b(backend):
    return Worker.remote("b")
