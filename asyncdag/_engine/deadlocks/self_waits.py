"""Checks that refuse to wait for an execution from inside that execution: to drain its graph, or remove its replica."""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from ..._errors import Error
from ..._plan.shapes import BINDER
from ..._runtime.context import CURRENT
from ..._worker.call import Call
from ..dynamic.binder import Binder
from ..dynamic.scheduler import Scheduler
from ..executor import Executor
from ..replicas import Replica


def _enclosing() -> list[Scheduler]:
    """Return the schedulers of the executions whose awaiting functions the running task is inside.

    A task that such a function has merely started does not count, since the function need not wait for it.
    """
    binder, task = BINDER.get(), asyncio.current_task()
    return (
        [scheduler for scheduler in binder.schedulers() if scheduler.run.is_in(task)]
        if isinstance(binder, Binder)
        else []
    )


def _is_node_of(executor: Executor) -> bool:
    """Return whether the running task is that of an uncancelled call of one of this graph's nodes."""
    call = CURRENT.get()
    if not isinstance(call, Call) or call.task is not asyncio.current_task():
        return False
    return call.node.partition.graph == executor.program.id and not call.cancelled


def check_can_drain(executor: Executor) -> None:
    """Raise `Error` if the running code is part of an execution that draining this graph would wait for."""
    if _is_node_of(executor) or any(scheduler.executor is executor for scheduler in _enclosing()):
        raise Error(
            f"aclose(drain=True) was awaited inside an execution of {executor.plan.name}, and would wait for that "
            "execution to end. Close the graph from outside, or in a task that the execution does not wait for."
        )


def check_can_remove(replicas: Collection[Replica], asker: str) -> None:
    """Raise `Error` if the running code is part of an execution that will keep its lease on one of `replicas`.

    `asker` names the user's call, for the message.
    """
    for scheduler in _enclosing():
        pins = scheduler.pins
        for replica in filter(pins.holds, replicas):
            scheduler.flush()  # Otherwise the node that the function has just awaited would still count as in flight.
            # An attempt in flight on the replica may yet fail, and move the execution to another replica.
            may_leave = pins.in_flight[replica] and (
                scheduler.executor.caches_outputs or replica.endpoint not in pins.used
            )
            if not may_leave:
                raise Error(
                    f"{asker} was awaited inside an execution of {scheduler.executor.plan.name} that has chosen the "
                    f"{replica.endpoint.spec.name} to be removed, and would wait for that execution to end. "
                    "Change the pool from outside, or in a task that the execution does not wait for."
                )
