"""`CapturedBroadcast`: the calls of one sticky broadcast, both when it is made and when it is repeated."""

from __future__ import annotations

from typing import Any

from .._engine.deployments.endpoint import Endpoint
from .._engine.fixed.driver import FixedDriver
from .._parts import parts
from .._runtime.context import CURRENT
from .._runtime.propagation import Propagation
from .._wire.failures import Failure, unsendable
from .._wire.values import capture
from .remote_calls import RelayedRunner, call_executor


class CapturedBroadcast:
    """Implements `StickyBroadcast`. The arguments and the propagated variables are copied once, by `__init__`."""

    def __init__(
        self, name: str, method: str, group: str | None, readonly: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.name = name
        self.ran_on: set[str] = set()
        self.died: set[Endpoint] = set()
        self._method = method
        self._group = group
        self._readonly = readonly
        activity = CURRENT.get()
        propagated = parts[Propagation].gather(activity.propagated if activity else ())
        try:
            self._arguments = capture((args, kwargs))
            self._variables = capture((propagated, None)) if propagated else None
        except Exception as error:
            raise unsendable(f"An argument of {name}, or a propagated variable,", error) from error

    def _driver(self, replica: Endpoint) -> FixedDriver:
        executor = call_executor(replica, replica.spec.methods[self._method], self._group, self._readonly, packed=True)
        driver = FixedDriver(executor, (replica,), ())
        driver.feeds = [self._arguments]
        return driver

    async def call(self, replica: Endpoint) -> Any:
        driver = self._driver(replica)
        try:
            result = await driver.run()
        except Exception:
            attempt = driver.runner.attempt
            has_restarted = attempt and any(one.ended_incarnation for one in attempt.route.placements)
            if replica.death is not None or has_restarted:
                self.died.add(replica)
            raise
        assert driver.runner.attempt is not None
        self.ran_on |= {one.address.incarnation for one in driver.runner.attempt.route.placements if one.address}
        return result

    async def repeat(self, replica: Endpoint) -> Failure | None:
        driver = self._driver(replica)
        driver.runner, driver.variables = RelayedRunner(driver.runner.executor, (replica,)), self._variables
        try:
            await driver.run()
        except Exception as error:
            attempt = driver.runner.attempt
            return attempt.failure if attempt and attempt.failure else Failure.raised(error, "asyncdag")
        return None
