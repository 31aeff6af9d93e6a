"""`Mailbox`, the messages that are in a run's history and that its function has yet to receive."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import Any

from .._store import values
from .steps import StepTable


class Mailbox:
    """A queue for each name. A `receive` that is cancelled takes nothing from it."""

    def __init__(self, steps: StepTable) -> None:
        self._steps = steps
        self._queues: defaultdict[str, asyncio.Queue[bytes]] = defaultdict(asyncio.Queue)
        self._receivers: defaultdict[str, int] = defaultdict(int)

    def awaited(self) -> list[str]:
        """Return the names for which the function is waiting."""
        return sorted(name for name, count in self._receivers.items() if count)

    def put(self, name: str, value: bytes) -> None:
        self._queues[name].put_nowait(value)

    async def receive(self, name: str) -> Any:
        self._receivers[name] += 1
        try:
            value = await self._queues[name].get()
        finally:
            self._receivers[name] -= 1
        return await self._steps.load(values.load, value, f"The message {name!r}")
