"""These tests use the local backend. `tests/cli` looks at actors on Ray."""

import pytest

import asyncdag


@pytest.fixture(autouse=True, params=["local"])
def backend():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()
