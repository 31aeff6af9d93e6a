"""Admission control for one graph: `max_in_flight`, load shedding and draining."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
from typing import NamedTuple

from .._errors import OverloadedError
from .._runtime.limiter import UNLIMITED, Limiter
from .._transport import service
from .._wire.failures import Failure


class Limits(NamedTuple):
    """The options of `compile` that bound a graph's executions. With `max_waiting=None`, any number may wait."""

    max_in_flight: int = UNLIMITED
    max_waiting: int | None = None


NO_LIMITS = Limits()


class Admission(Limiter):
    """Gives each of a graph's executions one of `max_in_flight` *places*, first come, first served.

    An execution keeps its place until it ends, through all of its attempts. The pauses between attempts are managed
    here too, so that closing the graph can end them.
    """

    __slots__ = ("__weakref__", "_name", "_paused", "drained", "draining", "entering", "limits", "reasons", "shed")

    def __init__(self, name: str, limits: Limits) -> None:
        super().__init__(limits.max_in_flight)
        self._name = name
        self.limits = limits
        self.reasons: dict[int, str] = {}
        """By execution number: what an execution with no attempt in flight is waiting for. `Graph.pending` shows
        this."""
        self.entering = 0
        """How many executions of a sequential graph are waiting for `GraphSequencer.entering`, before they ask for a
        place."""
        self.shed = 0
        """How many executions have been refused with `OverloadedError`."""
        self.draining = False
        """Whether `aclose(drain=True)` has begun, so that new executions are refused."""
        self.drained: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when the graph has drained or been closed."""
        self._paused: set[asyncio.Future[None]] = set()

    @property
    def waiting(self) -> int:
        return self.queued + self.entering

    def check_can_wait(self, *, sheds: bool) -> None:
        """Raise if a new execution may not wait for a place.

        A graph that is draining or closed raises `GraphClosedError`. With `sheds`, a graph that already has
        `max_waiting` executions waiting raises `OverloadedError`.
        """
        if self.draining or self.drained.done():
            raise Failure.closed(self._name).error()
        in_flight, waiting = self.limits
        if sheds and waiting is not None and self.waiting >= waiting + max(self.free, 0):
            self.shed += 1
            raise OverloadedError(
                f"The graph {self._name} has {in_flight:,} executions in flight and {waiting:,} waiting, "
                "which are its limits. Try again later."
            )

    async def wait_for_place(self, execution: int) -> None:
        self.reasons[execution] = "admission, as max_in_flight are in flight"
        try:
            await self.acquire()
        finally:
            del self.reasons[execution]

    def overdraw(self) -> None:
        """Take a place at once, even if that exceeds `max_in_flight`."""
        self.free -= 1

    async def pause(self, execution: int, seconds: float | None, until: concurrent.futures.Future[None] | None) -> None:
        """Delay an execution's next attempt for `seconds`, or `until` a future is done, or until the graph closes."""
        loop = asyncio.get_running_loop()
        over = loop.create_future()
        self._paused.add(over)
        self.reasons[execution] = "its next attempt"
        # `asyncio.wait` is avoided because on Python 3.14 it leaves a cancelled task in a reference cycle.
        timer = None if seconds is None else loop.call_later(seconds, service.wake, over)
        try:
            if until is not None:
                until.add_done_callback(lambda _: service.post(loop, service.wake, over))
            if not self.drained.done():
                await over
        finally:
            if timer is not None:
                timer.cancel()
            self._paused.discard(over)
            self.reasons.pop(execution, None)

    def drain(self) -> None:
        """Arrange to resolve `drained` once every execution that has a place, or is waiting for one, has ended."""
        self.when_idle(self.limits.max_in_flight, functools.partial(service.resolve, self.drained, None))

    def close(self) -> None:
        """Wake every execution that is paused or waiting for a place. Any thread or finaliser may call this."""
        service.resolve(self.drained, None)
        for over in list(self._paused):
            service.post(over.get_loop(), service.wake, over)
        # A stream that nobody is reading may never give its place back. So lift the limit: the waiting executions then
        # start, and find that the graph is closed.
        if self.free <= 0:
            service.post(service.loop(), self.lift)
