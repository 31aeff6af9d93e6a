"""Exceptions in the middle of the library's own work. The local backend has real sockets and shared memory."""

import sys

import pytest
from sessions import backend_fixture

backend = backend_fixture("local")


@pytest.fixture(autouse=True)
def _stop_what_the_test_made(backend, asyncdag_runtime):
    pass


@pytest.fixture(autouse=True)
def _ignore_injections_in_finalisers(monkeypatch):
    """Python drops what is raised in one, and pytest would report that."""
    report = sys.unraisablehook
    monkeypatch.setattr(sys, "unraisablehook", lambda raised: str(raised.exc_value) == "interrupted" or report(raised))
