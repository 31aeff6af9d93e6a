"""`LaunchQueue`: one loop's attempts that cannot be sent yet, as their route is not ready or has no credit."""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from ..._wire.failures import Failure
from .attempt import Attempt
from .installer import Route


class _Entry(NamedTuple):
    arrival: int
    launch: Callable[[], None]


class LaunchQueue:
    """Holds attempts until their routes open, and then sends them, oldest first.

    The queue sends each attempt itself. If it only woke the attempt's task, a newer attempt could overtake that one.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._routes: dict[Route, OrderedDict[Attempt, _Entry]] = {}
        self._arrivals = itertools.count()
        self._due = False
        """Whether a route may have opened since `launch_due` last ran."""

    def attempts(self) -> list[Attempt]:
        """Return the attempts that are waiting. Any thread may call this."""
        return [attempt for waiting in list(self._routes.values()) for attempt in list(waiting)]

    def has(self, attempt: Attempt) -> bool:
        return attempt in self._routes.get(attempt.route, ())

    def add(self, attempt: Attempt, launch: Callable[[], None]) -> None:
        attempt.dequeued = asyncio.Event()
        self._put(attempt, _Entry(next(self._arrivals), launch))

    def _put(self, attempt: Attempt, entry: _Entry) -> None:
        waiting = self._routes.setdefault(attempt.route, OrderedDict())
        waiting[attempt] = entry
        attempt.route.queued, attempt.route.known_open = len(waiting), False

    def _take(self, attempt: Attempt) -> _Entry | None:
        waiting = self._routes.get(attempt.route)
        if waiting is None or (entry := waiting.pop(attempt, None)) is None:
            return None
        attempt.route.queued = len(waiting)
        if not waiting:
            del self._routes[attempt.route]
        return entry

    def discard(self, attempt: Attempt) -> None:
        self._take(attempt)
        if attempt.dequeued is not None and not self._loop.is_closed():
            attempt.dequeued.set()

    def reroute(self, attempt: Attempt, route: Route) -> None:
        """Make a waiting attempt wait for another route."""
        entry = self._take(attempt)
        assert entry is not None
        attempt.route = route
        self._put(attempt, entry)
        self.wake()

    def evict(self, failure_of_queued: Callable[[Route], Failure | None]) -> None:
        """Fail and remove the attempts of each route for which the function returns a failure, oldest first.

        The attempts cannot have run, so their drivers can resend them without spending a retry.
        """
        evicted: list[tuple[int, Attempt, Failure]] = []
        for route, waiting in self._routes.items():
            if failure := failure_of_queued(route):
                evicted += [(entry.arrival, attempt, failure) for attempt, entry in waiting.items()]
        for _, attempt, failure in sorted(evicted):
            attempt.conclude(failure)
            self.discard(attempt)

    def wake(self) -> None:
        """Schedule `launch_due`, because a route may have opened."""
        if self._routes and not self._loop.is_closed():
            self._due = True
            self._loop.call_soon(self.launch_due, context=contextvars.Context())

    def launch_due(self) -> None:
        """Send the waiting attempts whose routes are open, in their order of arrival across all routes."""
        if not self._due:
            return
        self._due = False
        try:
            heads = sorted((self._head(route)[1].arrival, route) for route in self._routes if route.is_open())
            while heads:
                _, route = heapq.heappop(heads)
                if route in self._routes and route.is_open():
                    self._launch(*self._head(route))
                    if route in self._routes:
                        heapq.heappush(heads, (self._head(route)[1].arrival, route))
        except BaseException:
            self.wake()
            raise

    def _head(self, route: Route) -> tuple[Attempt, _Entry]:
        return next(iter(self._routes[route].items()))

    def _launch(self, attempt: Attempt, entry: _Entry) -> None:
        """Send one attempt, unless its driver has stopped waiting. An error goes to that driver, and stops no other."""
        try:
            if not attempt.waiter.done():
                entry.launch()
        except BaseException as error:
            if isinstance(error, Exception) and not attempt.waiter.done():
                attempt.waiter.set_exception(error)
            else:
                attempt.conclude(Failure.raised(error, "asyncdag, while it sent the arguments"))
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    raise
        finally:
            self.discard(attempt)
