"""`HealthWatch`, which tells the autoscaler which replicas fail their checks, and which are on draining Ray nodes."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

import anyio

from .._interfaces import Backend, Gone
from .._parts import parts
from .._pool.member import Member
from .._pool.pool import Pool
from .._transport import service
from .._worker.actor_process import ActorProcess
from .handles import Handle

Check: TypeAlias = Callable[[Any], object]

_CHECK_SECONDS = 2.0
"""The time between the end of one check of a replica and the next, and between two looks for draining nodes."""
_MAX_FAILURES = 3
"""A replica is replaced when this many of its checks in a row have raised."""

logger = logging.getLogger("asyncdag")


@dataclass
class _Record:
    """The checks of one incarnation of a replica."""

    incarnation: str
    failures: int = 0
    """How many checks in a row have raised."""
    task: asyncio.Task[None] | None = None
    ended_at: float = 0.0

    def forget(self, task: asyncio.Task[None]) -> None:
        """Allow the next check, even if this one's task was cancelled before its first step."""
        if self.task is task:
            self.task = None


class HealthWatch:
    """Runs the user's check on each serving replica that is up. A slow check holds up no other replica's."""

    def __init__(self, pool: Pool, check: Check | None) -> None:
        self.on_draining_nodes: Set[Member] = frozenset()
        self._pool = pool
        self._check = check
        self._records: dict[Member, _Record] = {}

    def has_failed(self, member: Member) -> bool:
        return (record := self._records.get(member)) is not None and record.failures >= _MAX_FAILURES

    def was_checked(self, member: Member, since: float) -> bool:
        """Return whether a check of this member has run after the time `since`, and so may have counted as load."""
        record = self._records.get(member)
        return record is not None and (record.task is not None or record.ended_at > since)

    def start_checks(self, tasks: asyncio.TaskGroup) -> None:
        """Start the checks that are due, and cancel those of the replicas that have left or restarted."""
        up = {one: address.incarnation for one in self._pool.router.members if (address := one.endpoint.address)}
        for member, record in list(self._records.items()):
            if up.get(member) != record.incarnation:
                del self._records[member]
                if record.task is not None:
                    record.task.cancel()
        for member, incarnation in up.items() if self._check else ():
            record = self._records.setdefault(member, _Record(incarnation))
            is_due = record.task is None and time.monotonic() >= record.ended_at + _CHECK_SECONDS
            if is_due and not self.has_failed(member):
                task = tasks.create_task(self._run_check(member, record), name="asyncdag health check")
                record.task = None if task.done() else task  # An eager task may have ended already.
                task.add_done_callback(record.forget)

    async def _run_check(self, member: Member, record: _Record) -> None:
        assert self._check is not None
        try:
            if inspect.isawaitable(result := self._check(Handle(member.endpoint))):
                await result
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and record.task is not None and record.task.cancelling():
                raise
            record.failures += 1
            outcome = "is replaced" if record.failures >= _MAX_FAILURES else "will be checked again"
            logger.warning(
                "Replica %d of a pool of %s has failed its check (%d of %d), and %s.",
                *(member.number, self._pool.spec.name, record.failures, _MAX_FAILURES, outcome),
                exc_info=error,
            )
        else:
            record.failures = 0
        finally:
            record.task, record.ended_at = None, time.monotonic()

    async def watch_nodes(self) -> None:
        """Keep `on_draining_nodes` up to date, until cancelled."""
        while True:
            try:
                self.on_draining_nodes = await service.wait(service.spawn(_on_draining_nodes(self._pool)))
            except Exception:
                logger.exception("The autoscaler could not find out which nodes are draining, and will try again.")
            await asyncio.sleep(_CHECK_SECONDS)


async def _on_draining_nodes(pool: Pool) -> set[Member]:
    """On the service loop: return the serving members that have a process on a draining node."""
    found = set()
    if pool.router.members and (draining := await parts[Backend].draining_nodes()):
        for member in pool.router.members:
            nodes = {address.node} if (address := member.endpoint.address) else set()
            if nodes and pool.spec.ranks:
                with anyio.move_on_after(_CHECK_SECONDS), contextlib.suppress(Gone):
                    nodes |= await member.endpoint.ref.ask(_nodes_of_ranks)
            if nodes & draining:
                found.add(member)
    return found


async def _nodes_of_ranks(process: ActorProcess) -> set[str]:
    """A control call to a mesh's rank 0: return the Ray nodes of its ranks."""
    return set(process.rank.nodes) if process.rank else set()
