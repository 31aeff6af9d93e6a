"""Starts asyncdag for the tests of a folder or a file."""

import contextlib
import os
import pathlib
import sys

import pytest
from support import Worker

import asyncdag


@contextlib.contextmanager
def plain_installation():
    """Give a Ray that starts in this block, and all its workers, none of Ray's optional packages.

    Ray then runs as it does for a user who has installed no extras. Otherwise each worker would import pydantic,
    PyArrow and NumPy just because they are installed, which is a quarter of the cost of starting an actor.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pathlib.Path(__file__).with_name("plain_installation")), prepend=os.pathsep)
        # Ray imports this module to learn whether its agent can use the optional packages.
        patch.setitem(sys.modules, "ray.dashboard.optional_deps", None)
        yield


@contextlib.contextmanager
def embedded_ray(*, plain=True, **options):
    """Run a session on a Ray of its own. Unless `plain` is false, that Ray is a `plain_installation`."""
    with plain_installation() if plain else contextlib.nullcontext(), pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        asyncdag.init(**options)
    try:
        yield
    finally:
        asyncdag.shutdown()


@contextlib.contextmanager
def local_backend():
    asyncdag.init(local=True)
    try:
        yield
    finally:
        asyncdag.shutdown()


def backend_fixture(*names, scope="package", autouse=True, **ray_options):
    """Make the `backend` fixture, which runs each test on the named backends, "local" and "ray", and gives the name.

    Each folder assigns the result to `backend` in its own `conftest.py`, because pytest ends a package-scoped fixture
    with the package that defines it. `ray_options` are the arguments of `embedded_ray`.
    """

    @pytest.fixture(scope=scope, autouse=autouse, params=names if len(names) > 1 else None)
    def backend(request):
        name = getattr(request, "param", names[0])
        with local_backend() if name == "local" else embedded_ray(**ray_options):
            yield name

    return backend


def worker_fixture(name):
    """Make a fixture that gives a `Worker` with this name, which the tests of one folder and one backend share.

    Each folder assigns the result to that name in its own `conftest.py`, for the same reason as `backend`.
    """

    @pytest.fixture(scope="package", name=name)
    def worker(backend):
        return Worker.remote(name)

    return worker
