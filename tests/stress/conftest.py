"""Each test has a session of the local backend to itself, unless its file needs real processes."""

import tracemalloc

import pytest
from sessions import backend_fixture

from .gauges import SharedBoard, Watched, held_mib

backend = backend_fixture("local", scope="function")


@pytest.fixture
def board(backend):
    board = SharedBoard()
    yield board
    board.open_all()  # or a test that fails would leave a thread blocked


@pytest.fixture
def a(board):
    return Watched.remote(board, "a")


@pytest.fixture
def b(board):
    return Watched.remote(board, "b")


@pytest.fixture
def c(board):
    return Watched.remote(board, "c")


@pytest.fixture
def held():
    """A function that returns how many MiB this process holds."""
    tracemalloc.start()
    yield held_mib
    tracemalloc.stop()
