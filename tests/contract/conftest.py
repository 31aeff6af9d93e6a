"""Runs every test here on both backends, with the caller on asyncio and on uvloop."""

import asyncio
import pathlib
import uuid

import pytest
import uvloop
from sessions import backend_fixture
from support import Worker

HERE = pathlib.Path(__file__).parent


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    result = yield
    ours = [item for item in items if HERE in item.path.parents]
    if ours:
        # Pytest groups by event loop first, which would start each backend several times.
        first = items.index(ours[0])
        others = [item for item in items if HERE not in item.path.parents]
        ours.sort(key=lambda item: (item.callspec.params["backend"], item.path))
        items[:] = others[:first] + ours + others[first:]
    for item in ours:
        if item.get_closest_marker("ray_only") and item.callspec.params["backend"] == "local":
            item.add_marker(pytest.mark.skip(reason="has no meaning on the local backend"))
    return result


backend = backend_fixture("local", "ray", plain=False, num_cpus=8)


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass


@pytest.fixture
def key():
    """A name of this test's own, for logs and gates on the shared workers."""
    return uuid.uuid4().hex


@pytest.fixture(scope="package")
def a(backend):
    return Worker.remote("a")


@pytest.fixture(scope="package")
def b(backend):
    return Worker.remote("b")


@pytest.fixture(scope="package")
def c(backend):
    return Worker.remote("c")
