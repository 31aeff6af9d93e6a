"""The warning about a node that blocks its actor's default loop."""

from __future__ import annotations

import asyncio
import logging
from time import monotonic

from .._transport import service
from .resources import LoopResources

_LIMIT_SECONDS = 1.0

logger = logging.getLogger("asyncdag")


class BlockingWatch:
    """Is called at each tick of the service loop, and warns once for each method."""

    def __init__(self, resources: LoopResources) -> None:
        self._resources = resources
        self._asked_at: float | None = None
        self._suspect: asyncio.Task[object] | None = None
        self._warned: set[str] = set()

    def __call__(self) -> None:
        resources = self._resources
        task = asyncio.current_task(resources.loop) if resources.active else None
        if task is None:
            self._suspect = None
        elif self._asked_at is None or task is not self._suspect:
            self._asked_at, self._suspect = monotonic(), task
            service.post(resources.loop, self._turned)
        elif monotonic() - (self._asked_at or monotonic()) >= _LIMIT_SECONDS - service.TICK_SECONDS / 10:
            self._warn(task.get_name().partition("#")[0])

    def _turned(self) -> None:
        self._asked_at = None

    def _warn(self, name: str) -> None:
        actor = self._resources.actor.name
        culprit = name if name.startswith(f"{actor}.") else f"A task that a method of {actor} started"
        if culprit not in self._warned:
            self._warned.add(culprit)
            logger.warning(
                "%s has blocked its actor's default loop for over a second, and every other call there waits. Give it "
                "a loop of its own, with @asyncdag.method(concurrency_group=...), or await asyncio.to_thread(...).",
                culprit,
            )
