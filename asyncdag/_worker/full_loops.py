"""The warning that is logged when a loop stays at its concurrency limit, and none of its calls ends."""

from __future__ import annotations

import logging
from time import monotonic

from .._interfaces import Backend
from .._parts import parts
from .actor_loop import ActorLoop

LIMIT_SECONDS = 10

logger = logging.getLogger("asyncdag")


class FullLoopMonitor:
    """Watches one loop from the service loop, which calls it at each tick. It warns at most once.

    It reads only what calls count anyway, so it adds nothing to their path.
    """

    def __init__(self, loop: ActorLoop) -> None:
        self._loop = loop
        self._ended: int | None = None
        """How many calls had ended at the last tick, or `None` if the loop was not full then."""
        self._since = 0.0
        self._warned = False

    def __call__(self) -> None:
        ended = None if self._warned or self._loop.resources.limiter.free > 0 else self._count_ended()
        if ended is None or ended != self._ended:
            self._ended, self._since = ended, monotonic()
        elif monotonic() - self._since >= LIMIT_SECONDS:
            self._warn()

    def _count_ended(self) -> int:
        records = list(self._loop.records.by_graph.values())
        return sum(counters.calls for record in records for counters in list(record.counters_by_node.values()))

    def _warn(self) -> None:
        self._warned = True
        resources, backend = self._loop.resources, parts.get(Backend)
        is_local = backend is not None and backend.is_one_process
        logger.warning(
            "%s has been at its limit of %s on %s for %g s, and none of those calls has ended. To see what they are "
            "waiting for, %s.",
            resources.actor.name,
            "1 call" if resources.limit == 1 else f"{resources.limit:,} calls",
            "its default loop" if resources.group is None else f"concurrency group {resources.group!r}",
            LIMIT_SECONDS,
            "print `await asyncdag.snapshot()`" if is_local else f"run `asyncdag calls {resources.actor.name}`",
        )
