"""Faults of real processes, on one Ray node."""

import pytest
from sessions import backend_fixture

from .victims import Victim

backend = backend_fixture("ray", num_cpus=4, log_to_driver=False)


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass


@pytest.fixture(scope="package")
def a(backend):
    return Victim.remote("a")


@pytest.fixture(scope="package")
def b(backend):
    return Victim.remote("b")


@pytest.fixture(scope="package")
def phoenix(backend):
    """An actor that any test may kill."""
    return Victim.options(max_restarts=-1).remote("phoenix")
