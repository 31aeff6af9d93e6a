"""Meshes. Each test runs on both backends, unless it is about processes."""

import pytest
from sessions import backend_fixture
from support import Worker

import asyncdag

from .actors import Rank

backend = backend_fixture("local", "ray", num_cpus=2, num_gpus=4)  # Ray counts the GPUs, and nothing uses them


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass


@pytest.fixture
def torch(on_ray):
    return pytest.importorskip("torch")


@pytest.fixture(scope="package")
def witness(backend):
    return Worker.remote("witness")


@pytest.fixture(scope="package")
def three(backend):
    return asyncdag.mesh(Rank, 3, grace=60).remote("three")


@pytest.fixture(scope="package")
def other_three(backend):
    return asyncdag.mesh(Rank, 3, grace=60).remote("other")
