"""Everyday Python in actors. Each test runs on both backends, unless it names one."""

import pytest
from sessions import backend_fixture
from support import Worker

backend = backend_fixture("local", "ray", num_cpus=8)


@pytest.fixture(scope="package")
def worker(backend):
    return Worker.remote()


@pytest.fixture
def on_local(backend):
    if backend != "local":
        pytest.skip("is about the local backend")
