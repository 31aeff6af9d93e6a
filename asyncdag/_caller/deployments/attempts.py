"""One try at an execution, as its caller sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._actor.streams import Inbox
from ..._codec.failures import unreadable
from ..._codec.values import decode, restore
from ..._graph.templates import fill
from ..._interfaces import Payload
from ..._transport import service
from .problems import Problem

if TYPE_CHECKING:
    from .deployments import Wiring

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


def read_result(attempt: Attempt, single: bool) -> Any:
    """Decode what a successful attempt brought. `single` says that the result is its first output, as it is."""
    plan, parts = attempt.wiring.plan, []
    try:
        if attempt.returned is not None:
            return decode(attempt.returned[0])
        if single:
            return decode(attempt.values[0])
        for edge, payload in zip(plan.outputs, attempt.values):  # noqa: B905
            parts.append((decode(payload),) if len(edge.parts) == 1 else decode(payload))
    except Exception as error:
        source = "the node that raised Return" if attempt.returned else plan.outputs[len(parts)].source_name
        raise unreadable(f"The result of {source}", error) from error
    return fill(plan.result, parts, restore)
