import contextlib
import pathlib

import pytest
from sessions import embedded_ray

from .watching import Program

PROGRAMS = pathlib.Path(__file__).parent / "programs"


@pytest.fixture
def launch(tmp_path):
    """Start one of `programs/`. Whatever is left of it is killed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda name, *args, **env: stack.enter_context(Program(PROGRAMS / name, tmp_path, *args, **env))


@pytest.fixture(scope="module")
def embedded():
    with embedded_ray(num_cpus=4):
        yield
