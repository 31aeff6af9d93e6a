"""A program gives what it would give on plain objects, or it raises. Each test runs on both backends."""

import functools

import pytest
from sessions import backend_fixture, worker_fixture
from support import Worker

backend = backend_fixture("local", "ray", num_cpus=4, log_to_driver=False)
a, b, c = map(worker_fixture, "abc")


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass


@pytest.fixture
def on_local(backend):
    """For a variant whose deaths would cost seconds on Ray, and show nothing that its siblings do not show there."""
    if backend != "local":
        pytest.skip("is quick only on the local backend")


@pytest.fixture(scope="package")
def phoenix(backend):
    """An actor that any test may kill, as it always restarts."""
    return Worker.options(max_restarts=-1).remote("phoenix")


@pytest.fixture(params=["fixed", "awaiting"])
def form(request):
    """Give a plain function in the form that the test is run for: as it is, or as an `async def`."""

    def as_awaiting(function):
        @functools.wraps(function)
        async def awaiting(*args):
            return function(*args)

        return awaiting

    return as_awaiting if request.param == "awaiting" else lambda function: function
