"""The pytest plugin, which provides the `asyncdag_runtime` fixture.

Pytest loads the plugin by itself once asyncdag is installed. Until a test asks for the fixture, the plugin only adds
the `--asyncdag=local|ray` option and the `asyncdag_backend` ini key: it starts nothing, and has no other hooks.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ._api.inventory import Inventory
from ._engine.executor import Executor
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
    """Start asyncdag once for the test run, and clean up after each test and fixture.

    The option `--asyncdag=local|ray` chooses the backend. Without it the ini key `asyncdag_backend` does, and the
    default is `ray`. If asyncdag is running already, for example because a fixture of yours has called `init` with
    other options, that backend is used.

    When a test ends, in any way, the graphs that it and its function-scoped fixtures made are closed and their actors
    are stopped. Those of a fixture with a wider scope last until that fixture is torn down. Each actor has 5 seconds to
    stop, and is then killed. Detached actors are left alone.

    Example:
        ```python
        import pytest

        import asyncdag


        class Counter(asyncdag.Actor):
            count = 0

            async def add(self, amount):
                self.count += amount
                return self.count


        @pytest.fixture
        def counter(asyncdag_runtime):
            return Counter.remote()


        async def test_the_counter_adds(counter):
            assert await counter.add(2) == 2
        ```
    """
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
    if _inventory() is not found:  # Leave a session running if it was there before this fixture.
        shutdown()


def _inventory() -> Inventory | None:
    return parts.get(Inventory)


def _live_resources() -> set[Executor | str]:
    """Return the session's open graphs, as their executors, and the ids of the actors that it has to stop."""
    inventory = _inventory()
    return {*inventory.graphs.copy(), *inventory.actors.copy()} if inventory else set()


def _stop(resources: set[Executor | str]) -> None:
    """Close the graphs and stop the actors among `resources`, if their session is still running."""
    inventory = _inventory()
    if resources and inventory is not None and inventory.backend.connected():
        graphs = [graph for graph in inventory.graphs.copy() if graph in resources]
        inventory.stop(graphs, [ref for name, ref in inventory.actors.copy().items() if name in resources])


class _Janitor:
    """Pytest hooks that stop each actor and graph when the test or the wider-scoped fixture that made it ends.

    Ownership is found by comparing what is alive before and after a fixture's setup, or before and after a test.
    """

    def __init__(self) -> None:
        self._owned_by_fixtures: set[Executor | str] = set()
        self._test: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if _FIXTURE not in request.fixturenames:
            return (yield)
        # `request.scope` cannot be used here: pytest-asyncio narrows it for a fixture that is set up before all others.
        if fixturedef.scope == "function":
            self._begin_test(request.node)
            return (yield)
        if _FIXTURE in fixturedef.argnames:
            parts[Sessions].ensure()
        made: set[Executor | str] = set()
        before = _live_resources()

        def end() -> None:
            self._owned_by_fixtures -= made
            _stop(made)

        # Finalisers run in reverse order, so adding this one first makes it run after the fixture's own teardown.
        request.addfinalizer(end)
        try:
            return (yield)
        finally:
            made.update(_live_resources() - before - self._owned_by_fixtures)
            self._owned_by_fixtures |= made

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if _FIXTURE in getattr(item, "fixturenames", ()):
            self._begin_test(item)

    def _begin_test(self, test: pytest.Item) -> None:
        """Arrange to clean up after a test. Only the first call for each test has an effect."""
        if self._test is None:
            parts[Sessions].ensure()
            self._test = test
            before = _live_resources()
            test.addfinalizer(lambda: self._end_test(before))

    def _end_test(self, before: set[Executor | str]) -> None:
        self._test = None
        _stop(_live_resources() - before - self._owned_by_fixtures)
