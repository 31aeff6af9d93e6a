"""Pools that change, and graphs under load. Each test runs on both backends, unless it names one."""

import pytest
from sessions import backend_fixture
from support import Worker

from .actors import Model

backend = backend_fixture("local", "ray", num_cpus=2)


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass


@pytest.fixture(scope="package")
def witness(backend):
    return Worker.remote("witness")


@pytest.fixture(scope="package")
def _models(backend):
    return [Model.remote(name) for name in "abcd"]


@pytest.fixture
async def models(_models):
    """Four that have started, and are in good order."""
    for model in _models:
        await model.configure()
    return _models
