"""Waits that would never end, and their look-alikes. Each test runs on both backends."""

import pytest
from sessions import backend_fixture

backend = backend_fixture("local", "ray", num_cpus=8)


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass
