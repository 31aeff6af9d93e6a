"""What the running loop's tasks are waiting for. asyncio has no public way to ask, so this reads private attributes."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

from ..._runtime.context import CURRENT, Activity

AnyFuture: TypeAlias = asyncio.Future[Any]


class Tasks:
    """A snapshot of a loop's waiting tasks, which is valid until any other task or callback runs."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Look at `loop`, which may be another thread's, or else at the running loop."""
        self.started_by: dict[Activity, list[AnyFuture]] = defaultdict(list)
        """For each call or batch, the tasks that are waiting: its own task, and those that its code has started."""
        self._groups: dict[AnyFuture | None, set[AnyFuture]] = {}
        """The tasks of each `TaskGroup` that is in `__aexit__`, by the future on which the group's parent task
        waits."""
        tasks = asyncio.all_tasks(loop)
        # Python 3.11 does not expose a task's context, but the callback that will wake the task has it.
        for future in {*tasks, *map(awaited_by, tasks)}:
            for callback, context in getattr(future, "_callbacks", None) or ():
                owner: Any = getattr(callback, "__self__", None)
                if isinstance(owner, asyncio.TaskGroup):
                    self._groups[getattr(owner, "_on_completed_fut", None)] = getattr(owner, "_tasks", set())
                elif isinstance(owner, asyncio.Task) and (activity := context.get(CURRENT)) is not None:
                    self.started_by[activity].append(owner)

    def stuck_on(self, tasks: Iterable[AnyFuture | None], starved: Container[AnyFuture]) -> set[AnyFuture]:
        """Return the starved futures that these tasks wait for, or an empty set if any task waits for something else.

        The search follows `await task`, `gather` and `TaskGroup`. It does not follow `asyncio.wait` or `shield`, since
        a task can leave those while the work goes on.
        """
        found: set[AnyFuture] = set()
        seen, pending = set[AnyFuture](), list(tasks)
        while pending:
            future = pending.pop()
            if future is None or future.done():
                return set()
            if future in seen:
                continue
            seen.add(future)
            if future in starved:
                found.add(future)
            elif isinstance(future, asyncio.Task):
                pending.append(awaited_by(future))
            else:
                children = [*self._groups.get(future, ()), *getattr(future, "_children", ())]
                pending += [child for child in children if not child.done()] or [None]
        return found

    def beneath(self, task: AnyFuture) -> set[AnyFuture]:
        """Return a task, and all that it has to wait for through `await task`, `gather` and `TaskGroup`."""
        found: set[AnyFuture] = set()
        pending: list[AnyFuture | None] = [task]
        for future in pending:
            if future is not None and not future.done() and future not in found:
                found.add(future)
                pending += [awaited_by(future), *self._groups.get(future, ()), *getattr(future, "_children", ())]
        return found


def awaited_by(task: AnyFuture) -> AnyFuture | None:
    """Return the future on which a task is suspended, if any."""
    return getattr(task, "_fut_waiter", None)


def waiters_of(event: asyncio.Event | None) -> list[AnyFuture]:
    """Return the futures on which tasks are suspended in `event.wait()`."""
    return list(getattr(event, "_waiters", ()))
