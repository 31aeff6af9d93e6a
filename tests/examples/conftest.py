import os

import pytest
import ray

import asyncdag


@pytest.fixture(scope="module")
def cluster():
    """The environment in which an example joins a Ray that is running, and saves the seconds of starting its own."""
    asyncdag.init(num_cpus=4)
    yield {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    asyncdag.shutdown()
