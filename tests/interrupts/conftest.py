"""Exceptions in the middle of the library's own work. The local backend has real sockets and shared memory."""

import pytest

import asyncdag


@pytest.fixture(scope="package", autouse=True)
def backend():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass
