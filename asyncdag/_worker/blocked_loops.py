"""The warning that is logged when a method blocks its actor's default loop."""

from __future__ import annotations

import asyncio
import logging
from time import monotonic

from .._runtime.resources import LoopResources
from .._transport import service

_LIMIT_SECONDS = 1.0

logger = logging.getLogger("asyncdag")


class BlockedLoopMonitor:
    """Detects a blocked loop from the service loop, which calls it at each tick. It warns once for each method.

    When the monitor sees a task running, it pings the loop by posting a callback. If the same task is running a second
    later and the callback has not run, that task is blocking the loop.
    """

    def __init__(self, resources: LoopResources) -> None:
        self._resources = resources
        self._pinged_at: float | None = None
        self._suspect: asyncio.Task[object] | None = None
        self._warned: set[str] = set()

    def __call__(self) -> None:
        resources = self._resources
        task = asyncio.current_task(resources.loop) if resources.active else None
        if task is None:
            self._suspect = None
        elif self._pinged_at is None or task is not self._suspect:
            self._pinged_at, self._suspect = monotonic(), task
            service.post(resources.loop, self._on_ping)
        elif monotonic() - (self._pinged_at or monotonic()) >= _LIMIT_SECONDS - service.TICK_SECONDS / 10:
            self._warn(task.get_name().partition("#")[0])

    def _on_ping(self) -> None:
        self._pinged_at = None

    def _warn(self, name: str) -> None:
        actor = self._resources.actor.name
        culprit = name if name.startswith(f"{actor}.") else f"A task that a method of {actor} started"
        if culprit not in self._warned:
            self._warned.add(culprit)
            logger.warning(
                "%s has blocked its actor's default loop for over a second, and every other call there waits. Await "
                "asyncio.to_thread(...) or, unless the actor is keyed, give the method a loop of its own, with "
                "@asyncdag.method(concurrency_group=...).",
                culprit,
            )
