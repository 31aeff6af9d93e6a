"""`Stalls`: the executions that are waiting until a pool can choose a replica for them.

A pool cannot choose while it is a new copy that is catching up, or while it has no live replica but its autoscaler is
about to start one. The runner then makes a stand-in attempt, which has no route. When the wait is over, that attempt
fails with `RETIRED`, so the driver starts another without spending a retry.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from .._transport import service
from .deployments.attempt import Attempt
from .deployments.installer import Route
from .deployments.losses import RETIRED

NO_ROUTE = Route((), [])
"""The route of an attempt that was never given to a deployment."""


class Stalls:
    """A set of stand-in attempts, oldest first. Any thread may use it."""

    def __init__(self) -> None:
        self._loops: dict[Attempt, asyncio.AbstractEventLoop] = {}

    def attempts(self) -> list[Attempt]:
        return [attempt for attempt, loop in self._loops.copy().items() if not loop.is_closed()]

    def add(self, attempt: Attempt, loop: asyncio.AbstractEventLoop) -> None:
        attempt.dequeued = attempt.dequeued or asyncio.Event()
        self._loops[attempt] = loop

    def discard(self, attempt: Attempt) -> None:
        self._loops.pop(attempt, None)

    async def wait(self, review: Callable[[], None]) -> None:
        """Wait until the next `end_all`, and count as one stalled attempt meanwhile.

        `review` is called as soon as this wait is counted, so that the pool can end it or wake the autoscaler.
        """
        loop = asyncio.get_running_loop()
        attempt = Attempt(0, 0, NO_ROUTE, 0, ended := loop.create_future())
        self.add(attempt, loop)
        try:
            review()
            await ended
        finally:
            self.discard(attempt)

    def end_all(self) -> None:
        for attempt in list(self._loops):
            if (loop := self._loops.pop(attempt, None)) is not None:
                service.post(loop, _end, attempt)


def _end(attempt: Attempt) -> None:
    attempt.conclude(RETIRED)
    if attempt.dequeued is not None:
        attempt.dequeued.set()
