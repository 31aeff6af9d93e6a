"""What the pieces of one execution share, and the queue of those that have something to do.

An event only notes what has happened and puts its piece in the queue, so no piece is entered twice, and a failure
passes down a chain of any length without recursion.
"""

from __future__ import annotations

import abc
import asyncio
import concurrent.futures
import contextvars
import functools
from collections import deque
from collections.abc import Callable, Collection
from threading import get_ident
from typing import Protocol, TypeAlias

from ..._codec.failures import SHUT_DOWN, Failure
from ..._transport import service
from ..._transport.links import Link
from ..._transport.writing import WriteScheduler
from ..deployments.endpoints import Endpoint
from ..executions.executions import Execution
from ..pools.members import Member
from ..pools.pools import Pool
from .budgets import Budget
from .executors import AwaitingExecutor

MakeError: TypeAlias = Callable[[], BaseException]
Ending: TypeAlias = Callable[[], object]
"""Returns an execution's result, or raises its error."""


class Due(Protocol):
    def advance(self) -> None: ...


class Agenda(abc.ABC):
    running = live = 0
    """How many pieces have not finished, and how many nodes have not or can still be used."""
    returned = over = False
    """Whether the function has ended, and whether the execution has."""
    scheduled = False
    """Whether it is sure to be flushed before the loop next waits."""
    writer: WriteScheduler | None = None
    """The loop's, if the pieces have left it something to write."""

    def __init__(self, execution: Execution, executor: AwaitingExecutor, interrupt: Callable[[Ending], None]) -> None:
        self.execution = execution
        self.executor = executor
        self.spare_number = execution.number
        self.interrupt = interrupt
        """Cancels the function, and has the execution end in this way."""
        self.loop = asyncio.get_running_loop()
        self.thread = get_ident()
        self.due: deque[Due] = deque()
        self.pieces: dict[Due, None] = {}
        """Those that have not been retired."""
        self.unshown: dict[Due, MakeError] = {}
        """The failures that no wait has met, by the piece that each began in."""
        self.pins: dict[Pool, Member] = {}
        """For each pool, the replica that its nodes share unless they are spread."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Do all that is due."""

    @abc.abstractmethod
    def is_binding(self) -> bool:
        """Return whether there are nodes or waits that have no pieces yet."""

    def touch(self, due: Due) -> None:
        self.due.append(due)
        if not self.scheduled:
            self.schedule()

    def touch_from_anywhere(self, due: Due) -> None:
        """For finalisers, which any thread may run."""
        if self.over:
            return
        if get_ident() == self.thread and not self.loop.is_closed():
            self.touch(due)
        else:
            service.post(self.loop, self.touch, due)

    def schedule(self) -> None:
        self.loop.call_soon(self._on_turn, context=contextvars.Context())
        self.scheduled = True

    def _on_turn(self) -> None:
        self.scheduled = False
        self.flush()

    @functools.cached_property
    def budget(self) -> Budget:
        return Budget(self.executor.policy)

    # Pools

    def pin(self, pool: Pool, avoid: Collection[Member] | None = None) -> Member:
        """Return the replica that the pool's nodes share. After a failure, think again, with some to `avoid`."""
        previous = self.pins.get(pool)
        if previous is not None and avoid is None and previous.endpoint.death is None and not previous.endpoint.suspect:
            return previous  # even if it is still starting
        member = self.pins[pool] = pool.claim(previous, avoid or ())
        if previous is not None:
            previous.unclaim()
        return member

    def unpin(self) -> None:
        while self.pins:
            self.pins.popitem()[1].unclaim()

    # Lost links

    @functools.cached_property
    def _diagnoses(self) -> dict[Link, concurrent.futures.Future[Failure]]:
        return {}

    def why_lost(self, link: Link, endpoint: Endpoint, asker: Due) -> Failure | None:
        """Return why what a link's loop held is gone. Or return `None`, and touch the asker when that is known."""
        name = endpoint.spec.name
        assert link.address is not None
        if endpoint.death is not None:
            return endpoint.death
        if link.open:
            return Failure.died(name) if endpoint.has_outlived(link.address) else Failure.link_lost(name)
        if link not in self._diagnoses:
            self._diagnoses[link] = service.start(endpoint.diagnose(link.address))
        diagnosis = self._diagnoses[link]
        if not diagnosis.done():
            diagnosis.add_done_callback(lambda _: service.post(self.loop, self.touch, asker))
            return None
        if diagnosis.cancelled():
            return SHUT_DOWN
        return Failure.link_lost(name) if diagnosis.exception() else diagnosis.result()
