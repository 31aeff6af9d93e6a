"""Keyed actors, on both kinds of store. The hosts are on the local backend, except in `test_on_ray.py`."""

import pytest
from sessions import local_backend
from support import Worker

import asyncdag

from .actors import Cell


@pytest.fixture(scope="module", autouse=True)
def session():
    with local_backend():
        yield


@pytest.fixture(scope="module")
def worker(session):
    return Worker.remote()


@pytest.fixture
async def store(location):
    async with asyncdag.open_store(location) as store:
        yield store


@pytest.fixture
async def cells(store):
    async with asyncdag.keyed(Cell, store=store, hosts=2) as cells:
        yield cells


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
async def on_file(file):
    """An SQLite store, for the tests in which the kind of store makes no difference."""
    async with asyncdag.open_store(file) as store:
        yield store


@pytest.fixture
async def quick(on_file):
    async with asyncdag.keyed(Cell, store=on_file, hosts=2) as cells:
        yield cells
