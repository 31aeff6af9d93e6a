"""`WaitFinder`, which works out, in an actor's process, the attempts that each of its calls is waiting for.

Nothing records which call has made which. But an attempt knows the future that its outcome will resolve, and a task
knows the future that it is suspended on, so the two can be matched afterwards.
"""

from __future__ import annotations

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from .._engine.deadlocks.tasks import AnyFuture, Tasks, awaited_by, waiters_of
from .._engine.deployments.attempt import Attempt
from .._engine.deployments.deployment import Deployment
from .._engine.deployments.installer import Route
from .._engine.dynamic.scheduler import Scheduler
from .._engine.dynamic.subgraph import Subgraph
from .._interfaces import Backend, ReferenceId
from .._parts import parts
from .._plan.plan import Plan
from .._runtime.context import Activity
from .._transport.hub import Hubs, describe_process
from .receivers import CallKey, MakesCalls
from .reports import AwaitedAttempt, AwaitedNode, Relay, RemoteCaller, Waits

REMOTE_CALLER: ContextVar[RemoteCaller] = ContextVar("asyncdag.remote_caller")
"""Set in the task that relays a `.remote()` call to the method's loop."""


def remote_caller(activity: Activity | None) -> RemoteCaller:
    """Describe the running code, which belongs to `activity`, as the caller of a `.remote()` call."""
    parent = activity and activity.as_parent()
    return RemoteCaller(describe_process(), parent.id if parent else None)


class WaitFinder:
    """Reads the unfinished attempts of all this process's loops from another thread, and matches them with tasks."""

    def __init__(self) -> None:
        self.awaited: dict[CallKey, AwaitedAttempt] = {}
        """The attempts that `waits_of` has returned so far, and the relays."""
        self.relays: dict[CallKey, Relay] = {}
        """The attempts that relay `.remote()` calls."""
        self._attempts: dict[CallKey, AwaitedAttempt] = {}
        self._keys: dict[AnyFuture, list[CallKey]] = {}
        """The attempts behind each future. The futures of one awaiting function share a list of all its attempts."""
        self._tasks = functools.cache(functools.partial(Tasks, through_shields=True))
        self._reference_behind = parts[Backend].awaited_references()
        by_scheduler: dict[Scheduler, list[CallKey]] = defaultdict(list)
        for hub in parts[Hubs].all():
            for receiver in list(hub.ports.values()):
                if isinstance(receiver, MakesCalls):
                    self._keys.update((future, [key]) for future, key in receiver.awaited_calls())
                elif isinstance(receiver, Deployment):
                    self._add_deployment(receiver, by_scheduler)
        for scheduler, keys in by_scheduler.items():
            self._keys.update(dict.fromkeys(_futures_of_function(scheduler), keys))

    def _add_deployment(self, deployment: Deployment, by_scheduler: dict[Scheduler, list[CallKey]]) -> None:
        targets = functools.cache(functools.partial(_targets, deployment.plan))
        is_held_up = any(route.queued for route in list(deployment.routes.values()))
        queued = [one for one in deployment.caller.queue.attempts() if deployment.owns(one.route)] if is_held_up else []
        for attempt in [*queued, *list(deployment.attempts.by_id.values())]:
            if attempt.concluded:
                continue
            key = deployment.port, attempt.id
            self._attempts[key] = AwaitedAttempt(attempt.in_flight, targets(attempt.route))
            driver = getattr(getattr(attempt.waiter, "callback", None), "__self__", None)
            if isinstance(driver, Subgraph):
                by_scheduler[driver.scheduler].append(key)
            for future in _futures_of_attempt(attempt, driver):
                self._keys[future] = [key]
                for _, context in getattr(future, "_callbacks", None) or ():
                    if caller := context.get(REMOTE_CALLER):
                        self.relays[key] = Relay(caller, parts[Backend].served_reference(context))
                        self.awaited[key] = self._attempts[key]

    def __contains__(self, future: Any) -> bool:
        """Return whether a future stands for the outcome of a call."""
        return future in self._keys or self._reference_behind(future) is not None

    def waits_of(self, task: asyncio.Task[Any], activity: Activity | None) -> Waits:
        """Return what a call's task is waiting for."""
        tasks = self._tasks(task.get_loop())
        stuck_on = [*tasks.stuck_on([task], self)]
        awaited = [*map(awaited_by, tasks.started_by.get(activity, ()))] if activity else [*stuck_on]
        started, needed = self._keys_behind(awaited), self._keys_behind(stuck_on)
        self.awaited.update((key, self._attempts[key]) for key in started if key in self._attempts)
        return Waits(started, needed, self._references_behind(awaited), self._references_behind(stuck_on))

    def _references_behind(self, futures: Sequence[AnyFuture | None]) -> list[ReferenceId]:
        return [reference for future in futures if future and (reference := self._reference_behind(future))]

    def _keys_behind(self, futures: Sequence[AnyFuture | None]) -> list[CallKey]:
        lists = {id(keys): keys for future in futures if future and (keys := self._keys.get(future))}
        return list(dict.fromkeys(key for keys in lists.values() for key in keys))


def _targets(plan: Plan, route: Route) -> list[AwaitedNode]:
    """Return the first node that each of a route's actor loops runs."""
    first = {node.partition: node for node in reversed(plan.nodes) if not node.is_internal}
    return [
        AwaitedNode(first[placement.partition].name, endpoint.ref.id, placement.group)
        for placement in route.placements
        if placement.partition in first and (endpoint := placement.endpoint)
    ]


def _futures_of_attempt(attempt: Attempt, driver: object) -> list[AnyFuture]:
    """Return the futures on which a task can wait for an attempt to be sent, to end, or to give a stream's item."""
    sequential_answer, next_item = getattr(driver, "_answer", None), getattr(attempt.inbox, "_waiter", None)
    candidates = [attempt.waiter, *waiters_of(attempt.dequeued), sequential_answer, next_item]
    return [future for future in candidates if isinstance(future, asyncio.Future)]


def _futures_of_function(scheduler: Scheduler) -> Iterator[AnyFuture]:
    """Yield the futures on which an awaiting function waits for values, for streams, or for its last nodes to end."""
    subgraphs = list(scheduler.subgraphs)
    watchers = [watcher for subgraph in subgraphs for watcher in getattr(subgraph, "watchers", ())]
    candidates = [getattr(watcher, name, None) for watcher in watchers for name in ("future", "waiter")]
    # A stream that was sent before its reader came is fetched by a second attempt, which runs none of the user's nodes.
    inboxes = [getattr(getattr(subgraph, "attempt", None), "inbox", None) for subgraph in subgraphs]
    candidates += [getattr(inbox, "_waiter", None) for inbox in inboxes]
    return filter(None, [*candidates, getattr(scheduler.run, "_idle", None)])
