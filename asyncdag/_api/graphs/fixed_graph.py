"""`FixedGraph`, the graph that `compile` makes of a plain `def` or a Ray DAG."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from ..._engine.admission import Limits
from ..._engine.deployments.endpoint import Targets, check_alive
from ..._engine.dynamic.node_key_graph import NodeKeyDriver, NodeKeyExecutor, has_node_keys
from ..._engine.executor import Executor
from ..._engine.fixed.driver import FixedDriver
from ..._engine.fixed.sequential import GraphSequencer, SequentialDriver
from ..._engine.recorder import RECORDER
from ..._engine.recovery import RetryPolicy
from ..._engine.stream import Stream, not_a_stream, not_a_value
from ..._plan.plan import Plan
from ..._plan.specs import positional_counts
from ..._wire.payloads import Payload
from ..._wire.values import capture, restore
from ..handles import Handle, target_of
from ..inventory import current_inventory
from .graph import Graph
from .map_inputs import InputTracker


class _Arguments:
    """The value of Ray's `InputNode` when `execute` is given anything but one positional argument.

    As in Ray, the DAG selects a positional argument by index, and a keyword argument by key or as an attribute.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.__args = args
        vars(self).update(kwargs)

    def __getitem__(self, key: int | str) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.__args[key]


class FixedGraph(Graph):
    """A graph whose every execution runs the same plan.

    The driver is a `FixedDriver`, with two exceptions. A sequential graph has a `SequentialDriver`. A graph in which a
    node's result is a pool's routing key has a `NodeKeyDriver`, because the caller needs that result before it can
    choose the replica.
    """

    def __init__(self, plan: Plan, targets: Targets, limits: Limits, policy: RetryPolicy) -> None:
        self._driver: Callable[[Any, Targets, tuple[Any, ...]], Any] = FixedDriver
        self._sequencer = GraphSequencer() if plan.sequential else None
        if has_node_keys(plan):
            super().__init__(NodeKeyExecutor(plan, policy, limits))
            self._driver = NodeKeyDriver
        else:
            super().__init__(Executor(plan, policy, limits))
            if self._sequencer is not None:
                self._driver = functools.partial(SequentialDriver, self._sequencer)
        self._targets = targets
        for target in targets:
            target.note_graph(self._executor.admission)
        self._streams = plan.streams
        # A call with exactly this many positional arguments and no keywords can skip `_bind`. It is -1 if no call can.
        count = 1 if plan.signature is None else len(plan.signature.parameters)
        self._fast_arg_count = count if plan.signature is None or count in positional_counts(plan.signature) else -1

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Turn the arguments of `execute` into one input for each parameter. A Ray DAG always has a single input."""
        plan = self._executor.plan
        if plan.signature is None:
            return args if len(args) == 1 and not kwargs else (_Arguments(args, kwargs),)
        try:
            bound = plan.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{plan.name}({', '.join(plan.signature.parameters)}): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    async def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._streams:
            raise not_a_value(self._executor.plan.name)
        if (recorder := RECORDER.get()) is not None:
            return await recorder.call(self._executor.plan.name, self.execute, args, kwargs, False)
        inputs = self._bind(args, kwargs) if kwargs or len(args) != self._fast_arg_count else args
        return await self._driver(self._executor, self._targets, inputs).run()

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        if (recorder := RECORDER.get()) is not None:
            return recorder.call(self._executor.plan.name, self.stream, args, kwargs, True)  # type: ignore[no-any-return]
        name = self._executor.plan.name
        if not self._streams:
            raise not_a_stream(name)
        inputs = self._bind(args, kwargs) if kwargs or len(args) != self._fast_arg_count else args
        return Stream(self._driver(self._executor, self._targets, inputs).stream(self), name)

    def _prepare_for_map(self, value: Any, tracker: InputTracker | None) -> Callable[[], Awaitable[Any]]:
        inputs = (value,) if self._fast_arg_count == 1 else self._bind((value,), {})
        driver = self._driver(self._executor, self._targets, inputs)
        if tracker is not None:
            driver.capture_early()
        return functools.partial(driver.run, sheds=False)

    async def _wait_for_earlier_executions_to_queue(self) -> None:
        if self._sequencer is not None:
            await self._sequencer.entering.acquire()
            self._sequencer.entering.release()

    def __reduce__(self) -> tuple[object, ...]:
        executor = self._executor
        executor.check_open()
        handles = [Handle(target) for target in self._targets]
        return _unpickle, (capture((executor.plan, executor.admission.limits, executor.policy)), handles)

    async def _start(self) -> None:
        """Wait until every actor has started, and install the graph for the loop that will run it."""
        for target in self._targets:
            await target.catch_up()
        if not any(target.is_vacant for target in self._targets):  # Compiling is no reason to start a replica.
            await self._driver(self._executor, self._targets, ()).prepare()
        for target in self._targets:
            await target.started()
        check_alive(self._targets)


def _unpickle(payload: Payload, handles: list[Handle]) -> Graph:
    current_inventory()
    plan, limits, policy = restore(payload)
    return FixedGraph(plan, [target_of(handle, "a graph") for handle in handles], limits, policy)
