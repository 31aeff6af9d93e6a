"""The pytest plugin."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from ._client import sessions


@pytest.fixture
def asyncdag_runtime() -> Iterator[None]:
    """Stop the actors and close the graphs that a test made, when it ends."""
    session = sessions.current_session()
    actors, graphs = set(session.actors), set(session.graphs)
    yield
    made = [ref for name, ref in list(session.actors.items()) if name not in actors]
    session.stop([runner for runner in list(session.graphs) if runner not in graphs], made)
