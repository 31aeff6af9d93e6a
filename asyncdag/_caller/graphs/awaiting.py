"""A graph whose function awaits, and so runs for each execution."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..._codec.failures import unsendable
from ..._codec.payloads import Payload
from ..._codec.values import capture, restore
from ..._graph.callables import signature_of
from ..._graph.plans import Plan
from ..._graph.retries import Policy
from ..._graph.templates import Constant
from ..awaiting.executions import AwaitingExecution
from ..awaiting.executors import AwaitingExecutor
from ..executions.iterators import Stream, not_a_value
from ..handles.stopping import current_inventory
from .graphs import Graph


class AwaitingGraph(Graph):
    _executor: AwaitingExecutor

    def __init__(self, function: Callable[..., Any], group: str | None, max_in_flight: int, policy: Policy) -> None:
        name, signature = getattr(function, "__name__", "graph"), signature_of(function, follow_wrapped=True)
        empty = Plan(name, signature, (), (), (), (), Constant(None), awaits=True)
        super().__init__(AwaitingExecutor(empty, group, policy, max_in_flight))
        self._function = function  # not the executor's, or a function that refers to its graph would keep it open
        self._streams = inspect.isasyncgenfunction(function)

    async def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._streams:
            raise not_a_value(self._executor.plan.name)
        return await AwaitingExecution(self._executor, self._function, args, kwargs).run()

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        execution = AwaitingExecution(self._executor, self._function, args, kwargs)
        return Stream(execution.stream(self), self._executor.plan.name)

    def _let_go(self) -> None:
        super()._let_go()
        self._function = self._executor.check_open

    def _pool_sizes(self) -> dict[str, int]:
        return self._executor.pool_sizes() | super()._pool_sizes()

    def __reduce__(self) -> tuple[object, ...]:
        executor = self._executor
        executor.check_open()
        try:
            return _copy, (capture((self._function, executor.group, executor.max_in_flight, executor.policy)),)
        except Exception as error:
            raise unsendable(f"The function of the graph {executor.plan.name}", error) from error


def _copy(payload: Payload) -> Graph:
    current_inventory()
    return AwaitingGraph(*restore(payload))
