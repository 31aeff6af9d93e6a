"""Waits that would never end, and their look-alikes. Each test runs on both backends."""

import pytest

import asyncdag


@pytest.fixture(scope="package", autouse=True, params=["local", "ray"])
def backend(request):
    if request.param == "local":
        asyncdag.init(local=True)
    else:
        asyncdag.init(num_cpus=8)
    yield request.param
    asyncdag.shutdown()


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass
