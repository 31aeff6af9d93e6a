"""One try at an execution, as its caller sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._host.streams import Inbox
from .._interfaces import Payload
from .._wire import service
from .problems import Problem

if TYPE_CHECKING:
    from .wirings import Wiring

PENDING = NotImplemented


class Attempt:
    __slots__ = (
        "cancelled",
        "concluded",
        "execution",
        "inbox",
        "missing",
        "on_drained",
        "problem",
        "returned",
        "run",
        "skipped",
        "values",
        "waiter",
        "wiring",
    )

    def __init__(self, wiring: Wiring, run: int, execution: int) -> None:
        self.wiring = wiring
        self.run = run
        self.execution = execution
        self.missing = missing = wiring.output_count
        self.values: list[Payload] = [PENDING] * missing
        self.waiter: asyncio.Future[None] = asyncio.Future(loop=wiring.loop)
        """Done when the attempt is concluded, or its stream has begun."""
        self.concluded = self.cancelled = self.skipped = False
        self.problem: Problem | None = None
        self.returned: tuple[Payload] | None = None
        self.inbox: Inbox | None = None
        self.on_drained: Callable[[], None] | None = None

    @property
    def drained(self) -> bool:
        return self.wiring.attempts.get(self.run) is not self

    def conclude(self, problem: Problem | None = None) -> None:
        if not self.concluded:
            self.concluded = True
            self.problem = problem
            if not self.waiter.done():
                self.waiter.set_result(None)
            if self.inbox is not None:
                self.inbox.wake()

    def open_stream(self, inbox: Inbox) -> None:
        self.inbox = inbox
        service.wake(self.waiter)
        if self.concluded:
            inbox.left = True
