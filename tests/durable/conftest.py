"""Durable runs, on both kinds of store. The actors are on the local backend, except in `test_on_ray.py`."""

import pytest
from sessions import local_backend
from support import Worker

import asyncdag


@pytest.fixture(scope="module", autouse=True)
def session():
    with local_backend():
        yield


@pytest.fixture(scope="module")
def a(session):
    return Worker.remote("a")


@pytest.fixture(scope="module")
def b(session):
    return Worker.remote("b")


@pytest.fixture
async def store(location):
    async with asyncdag.open_store(location) as store:
        yield store


@pytest.fixture
async def other_store(location, store):
    """The same database through another connection, as another process has it."""
    async with asyncdag.open_store(location) as other:
        yield other
