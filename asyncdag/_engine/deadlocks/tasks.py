"""What the running loop's tasks are waiting for. asyncio has no public way to ask, so this reads private attributes."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

from ..._runtime.context import CURRENT, Activity

AnyFuture: TypeAlias = asyncio.Future[Any]


class Tasks:
    """A snapshot of a loop's waiting tasks, which is valid until any other task or callback runs."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None, *, through_shields: bool = False) -> None:
        """Look at `loop`, which may be another thread's, or else at the running loop.

        With `through_shields`, `stuck_on` also follows `asyncio.shield`, and an `asyncio.wait` that needs all its work.
        """
        self.started_by: dict[Activity, list[AnyFuture]] = defaultdict(list)
        """For each call or batch, the tasks that are waiting: its own task, and those that its code has started."""
        self._groups: dict[AnyFuture | None, set[AnyFuture]] = {}
        """The tasks of each `TaskGroup` that is in `__aexit__`, by the future on which the group's parent task
        waits."""
        self._shielded: dict[AnyFuture, set[AnyFuture]] = defaultdict(set)
        """The work behind each `shield` and `wait`, by the future on which the waiting task is suspended."""
        self._alternatives: dict[AnyFuture, set[AnyFuture]] = {}
        """The unfinished work of each `as_completed`, by the future that any one piece of that work will resolve."""
        expected: dict[AnyFuture, int] = {}
        tasks = asyncio.all_tasks(loop)
        # Python 3.11 does not expose a task's context, but the callback that will wake the task has it.
        for future in {*tasks, *map(awaited_by, tasks)}:
            for callback, context in getattr(future, "_callbacks", None) or ():
                owner: Any = getattr(callback, "__self__", None)
                if isinstance(owner, asyncio.TaskGroup):
                    self._groups[getattr(owner, "_on_completed_fut", None)] = getattr(owner, "_tasks", set())
                elif isinstance(owner, asyncio.Task) and (activity := context.get(CURRENT)) is not None:
                    self.started_by[activity].append(owner)
                elif through_shields and future is not None and (found := _shield_behind(callback)):
                    waiter, expected[waiter] = found
                    self._shielded[waiter].add(future)
                elif through_shields:
                    self._alternatives.update(_as_completed_behind(callback))
        for waiter, count in expected.items():
            if len(self._shielded[waiter]) != count:  # It also waits for a future that no task is suspended on.
                del self._shielded[waiter]

    def stuck_on(self, tasks: Iterable[AnyFuture | None], starved: Container[AnyFuture]) -> set[AnyFuture]:
        """Return the starved futures that these tasks wait for, or an empty set if any task waits for something else.

        The search follows `await task`, `gather` and `TaskGroup`. By default it does not follow `asyncio.wait` or
        `shield`, since a task can leave those while the work goes on, and so the work must not be failed.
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
                children += self._shielded.get(future, ())
                pending += [child for child in children if not child.done()] or [None]
        return found

    def beneath(self, task: AnyFuture, fellows: Container[AnyFuture] = ()) -> set[AnyFuture]:
        """Return a task, and all that it has to wait for in the ways that `stuck_on` follows.

        This also follows an `as_completed` that has one piece of work left, or has only `fellows`, which are tasks
        that all wait for the same thing.
        """
        found: set[AnyFuture] = set()
        pending: list[AnyFuture | None] = [task]
        for future in pending:
            if future is not None and not future.done() and future not in found:
                found.add(future)
                pending += [awaited_by(future), *self._groups.get(future, ()), *getattr(future, "_children", ())]
                pending += self._shielded.get(future, ())
                alternatives = self._alternatives.get(future, ())
                if len(alternatives) == 1 or all(one in fellows for one in alternatives):
                    pending += alternatives
        return found


def _shield_behind(callback: object) -> tuple[AnyFuture, int] | None:
    """If `shield` or `wait` has added this done callback, return the future that it wakes, and how much work it needs.

    A `wait` counts only if it has no timeout, and cannot return before all of its remaining work has ended.
    """
    if not inspect.isfunction(callback):
        return None
    variables = _closure_of(callback)
    if callback.__name__ == "_inner_done_callback" and "outer" in variables:
        return variables["outer"], 1
    if callback.__name__ == "_on_completion" and {"waiter", "counter", "timeout_handle"} <= variables.keys():
        needs_all = variables["counter"] == 1 or variables.get("return_when") == asyncio.ALL_COMPLETED
        if needs_all and variables["timeout_handle"] is None:
            return variables["waiter"], variables["counter"]
    return None


def _as_completed_behind(callback: object) -> dict[AnyFuture, set[AnyFuture]]:
    """If an `as_completed` with no timeout has added this done callback, return its work by each waiting future."""
    owner = getattr(callback, "__self__", None)
    if type(owner).__name__ == "_AsCompletedIterator":  # Python 3.13 and later have this in place of a closure.
        variables = {name.lstrip("_"): value for name, value in vars(owner).items()}
    else:
        variables = _closure_of(callback)
    if not {"done", "todo"} <= variables.keys() or variables.get("timeout_handle") is not None:
        return {}
    return dict.fromkeys(list(getattr(variables["done"], "_getters", ())), variables["todo"])


def _closure_of(callback: object) -> dict[str, Any]:
    """Return the free variables of a callback, if it is a function of `asyncio.tasks`."""
    variables = {}
    if inspect.isfunction(callback) and callback.__module__ == "asyncio.tasks":
        for name, cell in zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The loop's thread has yet to set the variable.
                variables[name] = cell.cell_contents
    return variables


def awaited_by(task: AnyFuture) -> AnyFuture | None:
    """Return the future on which a task is suspended, if any."""
    return getattr(task, "_fut_waiter", None)


def waiters_of(event: asyncio.Event | None) -> list[AnyFuture]:
    """Return the futures on which tasks are suspended in `event.wait()`."""
    return list(getattr(event, "_waiters", ()))
