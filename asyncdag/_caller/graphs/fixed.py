"""A graph whose shape `compile` has fixed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..._codec.payloads import Payload
from ..._codec.values import capture, restore
from ..._graph.plans import Plan
from ..._graph.retries import Policy
from ..._graph.specs import positional_counts
from ..._transport import service
from ..awaiting.replaying import ReplayedExecution, ReplayExecutor, has_node_keys
from ..deployments.endpoints import Targets
from ..executions.executions import Execution, KeyedExecution
from ..executions.executors import Executor
from ..executions.iterators import Stream, not_a_stream, not_a_value
from ..executions.sequential import Sequencer, SequentialExecution
from ..handles.handles import Handle, target_of
from ..handles.stopping import current_inventory
from .graphs import Graph


class _Arguments:
    """What Ray's `InputNode` stands for, when there is more than one argument."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.__args = args
        vars(self).update(kwargs)

    def __getitem__(self, key: int | str) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.__args[key]


class FixedGraph(Graph):
    def __init__(self, plan: Plan, targets: Targets, max_in_flight: int, policy: Policy) -> None:
        self._execution: Callable[[Executor, Targets, tuple[Any, ...]], Execution] = Execution
        self._sequencer = Sequencer() if plan.sequential else None
        if has_node_keys(plan):
            super().__init__(ReplayExecutor(plan, policy, max_in_flight))
            self._execution = ReplayedExecution
        else:
            super().__init__(Executor(plan, policy, max_in_flight=max_in_flight))
            if self._sequencer is not None:
                self._execution = functools.partial(SequentialExecution, self._sequencer)
            elif plan.keys:
                self._execution = KeyedExecution
        self._targets = targets
        self._streams = plan.streams
        # With exactly this many positional arguments, binding them changes nothing.
        count = 1 if plan.signature is None else len(plan.signature.parameters)
        self._count = count if plan.signature is None or count in positional_counts(plan.signature) else -1

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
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
        inputs = self._bind(args, kwargs) if kwargs or len(args) != self._count else args
        return await self._execution(self._executor, self._targets, inputs).run()

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        name = self._executor.plan.name
        if not self._streams:
            raise not_a_stream(name)
        inputs = self._bind(args, kwargs) if kwargs or len(args) != self._count else args
        return Stream(self._execution(self._executor, self._targets, inputs).stream(self), name)

    async def _let_earlier_in(self) -> None:
        if self._sequencer is not None:
            await self._sequencer.entering.acquire()
            self._sequencer.entering.release()

    def __reduce__(self) -> tuple[object, ...]:
        executor = self._executor
        executor.check_open()
        handles = [Handle(target) for target in self._targets]
        return _copy, (capture((executor.plan, executor.max_in_flight, executor.policy)), handles)

    async def _start(self) -> None:
        """Wait until every actor has started, and install the graph for the loop that will run it."""
        await self._execution(self._executor, self._targets, ()).prepare()
        for target in self._targets:
            for replica in target.serving:
                if replica.address is None:
                    await service.wait(replica.locating())


def _copy(payload: Payload, handles: list[Handle]) -> Graph:
    current_inventory()
    plan, max_in_flight, policy = restore(payload)
    return FixedGraph(plan, [target_of(handle, "a graph") for handle in handles], max_in_flight, policy)
