"""`AwaitingGraph`, the graph that `compile` makes of an `async def` or an async generator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ..._engine.admission import Limits
from ..._engine.dynamic.driver import DynamicDriver
from ..._engine.dynamic.executor import DynamicExecutor
from ..._engine.recorder import RECORDER
from ..._engine.recovery import RetryPolicy
from ..._engine.stream import Stream, not_a_value
from ..._plan.callables import signature_of
from ..._plan.node_search import PLAIN
from ..._plan.plan import Plan
from ..._plan.templates import Constant
from ..._wire.failures import unsendable
from ..._wire.payloads import Payload
from ..._wire.values import capture, restore
from ..inventory import current_inventory
from .graph import Graph
from .map_inputs import InputTracker


class AwaitingGraph(Graph):
    """A graph whose function runs in each execution, and so may await its nodes. Its plan starts empty."""

    _executor: DynamicExecutor

    def __init__(self, function: Callable[..., Any], group: str | None, limits: Limits, policy: RetryPolicy) -> None:
        name, signature = getattr(function, "__name__", "graph"), signature_of(function, follow_wrapped=True)
        empty = Plan(name, signature, (), (), (), (), Constant(None), awaits=True)
        super().__init__(DynamicExecutor(empty, group, policy, limits))
        # The executor must not hold the function. The inventory holds the executor, so a function that refers to its
        # own graph would then keep that graph open for ever.
        self._function = function
        self._streams = inspect.isasyncgenfunction(function)

    async def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._streams:
            raise not_a_value(self._executor.plan.name)
        if (recorder := RECORDER.get()) is not None:
            return await recorder.call(self._executor.plan.name, self.execute, args, kwargs, False)
        return await DynamicDriver(self._executor, self._function, args, kwargs).run()

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        if (recorder := RECORDER.get()) is not None:
            return recorder.call(self._executor.plan.name, self.stream, args, kwargs, True)  # type: ignore[no-any-return]
        driver = DynamicDriver(self._executor, self._function, args, kwargs)
        return Stream(driver.stream(self), self._executor.plan.name)

    def _prepare_for_map(self, value: Any, tracker: InputTracker | None) -> Callable[[], Awaitable[Any]]:
        isolated = None if tracker is None or type(value) in PLAIN else tracker.isolate(value)
        driver = DynamicDriver(self._executor, self._function, (isolated.value if isolated else value,), {})
        execute = functools.partial(driver.run, sheds=False)
        return functools.partial(isolated.run, execute) if isolated else execute

    def _release_actors(self) -> None:
        super()._release_actors()
        self._function = self._executor.check_open  # Drop the user's function, and the handles in its closure.

    def _pool_sizes(self) -> dict[str, int]:
        return self._executor.pool_sizes() | super()._pool_sizes()

    def __reduce__(self) -> tuple[object, ...]:
        executor = self._executor
        executor.check_open()
        try:
            return _unpickle, (capture((self._function, executor.group, executor.admission.limits, executor.policy)),)
        except Exception as error:
            raise unsendable(f"The function of the graph {executor.plan.name}", error) from error


def _unpickle(payload: Payload) -> Graph:
    current_inventory()
    return AwaitingGraph(*restore(payload))
