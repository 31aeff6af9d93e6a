"""The pytest plugin. Until a test asks for `asyncdag_runtime` it has an option, an ini key and no other hooks."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ._caller.executions.executors import Executor
from ._caller.handles.stopping import Inventory
from ._parts import parts
from ._session import Sessions, shutdown

_FIXTURE = "asyncdag_runtime"
_BACKENDS = ("local", "ray")


def pytest_addoption(parser: pytest.Parser) -> None:
    purpose = f"the backend that the {_FIXTURE} fixture starts: local or ray"
    parser.getgroup("asyncdag").addoption("--asyncdag", choices=_BACKENDS, help=purpose)
    parser.addini("asyncdag_backend", purpose, default="ray")


@pytest.fixture(scope="session")
def asyncdag_runtime(pytestconfig: pytest.Config) -> Iterator[None]:
    """Start asyncdag's backend once for the run. Stop the actors and graphs of each test or fixture when it ends."""
    backend = pytestconfig.getoption("asyncdag") or pytestconfig.getini("asyncdag_backend")
    if backend not in _BACKENDS:
        pytest.fail(f"asyncdag_backend is {backend!r}, but must be 'local' or 'ray'.", pytrace=False)
    found = _inventory()
    janitor = _Janitor()
    pytestconfig.pluginmanager.register(janitor)
    with pytest.MonkeyPatch.context() as patch:
        # The backend starts when it is first needed, so that a narrower fixture can still call `init` itself.
        patch.setitem(parts[Sessions].implicit_options, "local", backend == "local")
        yield
    pytestconfig.pluginmanager.unregister(janitor)
    if _inventory() is not found:
        shutdown()


def _inventory() -> Inventory | None:
    return parts.get(Inventory)


def _alive() -> set[Executor | str]:
    inventory = _inventory()
    return {*inventory.graphs.copy(), *inventory.actors.copy()} if inventory else set()


def _stop(things: set[Executor | str]) -> None:
    inventory = _inventory()
    if things and inventory is not None and inventory.backend.connected():
        graphs = [graph for graph in inventory.graphs.copy() if graph in things]
        inventory.stop(graphs, [ref for name, ref in inventory.actors.copy().items() if name in things])


class _Janitor:
    """Knows which test, or which wider fixture, made each actor and graph."""

    def __init__(self) -> None:
        self._of_fixtures: set[Executor | str] = set()
        self._test: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if _FIXTURE not in request.fixturenames:
            return (yield)
        # Not the request's scope: pytest-asyncio narrows that of a fixture which is set up before all others.
        if fixturedef.scope == "function":
            self._begin(request.node)
            return (yield)
        if _FIXTURE in fixturedef.argnames:
            parts[Sessions].ensure()
        made: set[Executor | str] = set()
        before = _alive()

        def end() -> None:
            self._of_fixtures -= made
            _stop(made)

        request.addfinalizer(end)  # before the fixture adds its own teardown, so that this runs after that
        try:
            return (yield)
        finally:
            made.update(_alive() - before - self._of_fixtures)
            self._of_fixtures |= made

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if _FIXTURE in getattr(item, "fixturenames", ()):
            self._begin(item)

    def _begin(self, test: pytest.Item) -> None:
        if self._test is None:
            parts[Sessions].ensure()
            self._test = test
            before = _alive()
            test.addfinalizer(lambda: self._end(before))

    def _end(self, before: set[Executor | str]) -> None:
        self._test = None
        _stop(_alive() - before - self._of_fixtures)
