"""`Autoscaler`, which measures a pool's load, and starts and stops replicas as a `Scaler` decides."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import time

import anyio

from .._interfaces import Gone
from .._pool import changes
from .._pool.loads import measure
from .._pool.member import Member
from .._pool.pool import Pool
from .._pool.scaler import Scaler
from .._transport import service
from .._wire.failures import Cause, Failure
from .._worker.offers import refuse_backlog
from .health import Check, HealthWatch
from .inventory import mark_dead
from .replica_changes import Factory, grow, remove_and_stop

_SAMPLE_SECONDS = 0.25
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
"""The bounds of the exponential backoff after a replica has failed to start."""
_MAX_FAILED_STARTS = 3
"""After this many rounds of failed starts, calls stop waiting through the backoff."""
_GRACE_SECONDS = 5.0
"""How long a replica that has failed its checks gets to finish its calls, before it is killed."""
_LAST_WORD_SECONDS = 2.0
"""How long a replica that is about to be killed gets to hand back the calls that it has not started."""
_DRAINING_GRACE_SECONDS = 30.0
"""How long a replica on a draining node gets to finish its calls, if the `maximum` keeps its replacement from starting.

The wait needs a limit, because one of the replica's executions may in turn be waiting for the replacement.
"""

logger = logging.getLogger("asyncdag")


class Autoscaler:
    """Keeps one pool's size in step with its load, and replaces the replicas that are dead or unhealthy.

    The pool's *size* counts the replicas that serve and will stay, those that are starting, and those that are *owed*:
    decided on, but not started yet, because of a backoff or because draining replicas take up the `maximum`.

    The autoscaler runs on the loop that entered `Replicas.autoscale`, and not on the service loop, because the factory
    and the check are the user's code and may block.
    """

    def __init__(self, pool: Pool, factory: Factory, scaler: Scaler, check: Check | None) -> None:
        self._pool = pool
        self._factory = factory
        self._scaler = scaler
        self._health = HealthWatch(pool, check)
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._owed = 0
        self._starting: list[asyncio.Task[None]] = []
        self._to_replace: list[Member] = []
        """The replicas on draining nodes. Each serves until its replacement does, if the `maximum` allows that."""
        self._leaving: dict[Member, concurrent.futures.Future[None]] = {}
        """The replicas that have been removed, each with the future of its stop."""
        self._spare: list[Member] = []
        """The leaving replicas that are healthy, and were only not needed. They can be taken back until they stop."""
        self._failed_starts, self._paused_until = 0, 0.0

    def wake(self) -> None:
        if not (self._starting or self._owed):
            service.post(self._loop, self._woken.set)

    def cancel_starts(self) -> None:
        self._owed, self._spare = 0, []
        for task in self._starting:
            if self._loop is asyncio._get_running_loop():
                task.cancel()
            else:
                service.post(self._loop, task.cancel)

    async def run(self) -> None:
        """Sample the load and adjust the pool, until cancelled."""
        pool = self._pool
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._health.watch_nodes(), name="asyncdag draining nodes")
            while True:
                self._woken.clear()
                try:
                    self._health.start_checks(tasks)
                    loads = await self._measure()
                    # `Replicas.replace` holds this lock while it runs, and the autoscaler keeps out of its way.
                    if pool.is_autoscaled and pool.reshaping.try_acquire():
                        try:
                            self._adjust(loads, tasks)
                        finally:
                            pool.reshaping.release()
                    elif pool.is_vacant:
                        self._refill(tasks)
                except Exception:
                    logger.exception("The autoscaler of a pool of %s failed, and will try again.", pool.spec.name)
                with anyio.move_on_after(_SAMPLE_SECONDS):
                    await self._woken.wait()

    async def _measure(self) -> dict[Member, int]:
        """Return each member's calls in flight, not counting its health check."""
        began = time.monotonic()
        loads = await service.wait(service.spawn(measure(self._pool)))
        return {member: max(load - self._health.was_checked(member, began), 0) for member, load in loads.items()}

    def _adjust(self, loads: dict[Member, int], tasks: asyncio.TaskGroup) -> None:
        """Move the number of healthy replicas towards the size that the scaler wants.

        The pool grows to that size at once, but shrinks by one replica at a time. The first to go is a replica that is
        owed or starting, then one that is not ready, and then the least busy.
        """
        pool, now = self._pool, time.monotonic()
        self._starting = [task for task in self._starting if not task.done()]
        self._leaving = {member: stopped for member, stopped in self._leaving.items() if not stopped.done()}
        self._spare = [member for member in self._spare if member in self._leaving]
        staying = self._sort_out_unhealthy()
        size = len(staying) + len(self._starting) + self._owed
        demand = pool.demand() + (pool.subscriber.copies.demand if pool.subscriber else 0.0)
        wanted = self._scaler.decide(now, sum(loads.values()) + demand, size)
        if wanted >= size or self._owed:
            self._owed = max(self._owed + wanted - size, 0)
        elif self._starting:
            self._starting.pop().cancel()
        else:
            self._spare.append(min(staying, key=lambda one: (one.state == "ready", loads.get(one, 0), -one.wire_id)))
            self._remove(self._spare[-1])
        if now >= self._paused_until:
            self._start_owed(tasks)
        self._remove_replaced()
        # Keep the dead replicas while the pool has no others, so that their deaths explain why later calls fail.
        for member in pool.router.members if staying or not wanted else ():
            if member.endpoint.death is not None:
                self._remove(member)

    def _refill(self, tasks: asyncio.TaskGroup) -> None:
        """Start one replica for a pool that has none, even though a `replace` is running.

        The `replace` may be waiting for an execution to end, and that execution for a replica.
        """
        self._starting = [task for task in self._starting if not task.done()]
        is_coming = self._starting or any(member.joining for member in self._pool.members)
        if not is_coming and time.monotonic() >= self._paused_until:
            self._end_backoff()
            self._starting.append(tasks.create_task(self._grow(None)))

    def _end_backoff(self) -> None:
        if self._pool.start_failure is not None:
            self._pool.set_autoscaler(self)  # Clear the failure, so that calls wait for the next try.

    def _sort_out_unhealthy(self) -> list[Member]:
        """Owe a replacement for each replica that has turned unhealthy. Return the live replicas that are to stay."""
        alive = [member for member in self._pool.router.members if member.endpoint.death is None]
        self._to_replace = [member for member in self._to_replace if member in alive]
        staying = []
        for member in alive:
            if member in self._to_replace:
                continue
            if self._health.has_failed(member):
                service.start(_kill_unless_stopped(member, self._remove(member), _GRACE_SECONDS, "failed its checks"))
                self._owed += 1
            elif member in self._health.on_draining_nodes:
                self._to_replace.append(member)
                self._owed += 1
            else:
                staying.append(member)
        return staying

    def _room(self) -> int:
        """Return how many more replicas the `maximum` allows, counting those that are draining or being stopped."""
        members = [*[member for member in self._pool.members if not member.joining], *self._leaving]
        joining = {member.endpoint for member in self._pool.members if member.joining}
        actors = {member.endpoint for member in members if member.endpoint.death is None} - joining
        return self._scaler.maximum - len(actors) - len(self._starting)

    def _start_owed(self, tasks: asyncio.TaskGroup) -> None:
        self._end_backoff()
        while self._owed and (taken_back := self._take_back()) is not None:
            self._starting.append(task := tasks.create_task(self._grow(taken_back)))
            task.add_done_callback(functools.partial(self._delist_unless_joined, taken_back))
            self._owed -= 1
        for _ in range(min(self._owed, self._room())):
            self._owed -= 1
            self._starting.append(tasks.create_task(self._grow(None)))

    def _take_back(self) -> Member | None:
        """Enlist a spare replica again, if one is still draining, and return its new member.

        Taking a replica back is quicker than starting one. It also avoids a deadlock at the `maximum`, when the
        execution that keeps the replica from being stopped is itself waiting for the pool to have a replica.
        """
        with self._pool.lock:
            while self._spare:
                spare = self._spare.pop()
                is_back = any(one.endpoint is spare.endpoint and not one.draining for one in self._pool.members)
                if not (spare.stopping or spare.endpoint.death or is_back):
                    return changes.enlist(self._pool, spare.endpoint, spare.made)
        return None

    def _delist_unless_joined(self, member: Member, task: object) -> None:
        if member.joining:  # The task may have been cancelled before its first step.
            self._pool.delist(member)

    def _remove_replaced(self) -> None:
        """Remove the replicas on draining nodes whose replacements serve.

        If the `maximum` leaves no room for a replacement to start, remove one such replica in advance.
        """
        while len(self._to_replace) > len(self._starting) + self._owed:
            self._remove(self._to_replace.pop(0))
        if self._to_replace and self._owed and self._room() <= 0 and not (self._starting or self._leaving):
            member, why = self._to_replace.pop(0), "was on a draining node"
            service.start(_kill_unless_stopped(member, self._remove(member), _DRAINING_GRACE_SECONDS, why))

    def _remove(self, member: Member) -> concurrent.futures.Future[None]:
        stopped = self._leaving[member] = remove_and_stop(self._pool, member)
        return stopped

    async def _grow(self, taken_back: Member | None) -> None:
        """Add one replica. Tell the scaler how long a start took, or back off if it failed."""
        began = time.monotonic()
        try:
            await (grow(self._pool, self._factory) if taken_back is None else changes.join(self._pool, taken_back))
        except Exception as error:
            self._owed += 1
            if self._pool.is_autoscaled:
                logger.exception("A new replica for a pool of %s could not start.", self._pool.spec.name)
                self._back_off(error)
        else:
            self._failed_starts = 0
            if taken_back is None:
                self._scaler.start_seconds = time.monotonic() - began

    def _back_off(self, error: Exception) -> None:
        if (now := time.monotonic()) < self._paused_until:  # Another start of the same round has failed already.
            return
        self._paused_until = now + min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failed_starts, 10), _LONGEST_PAUSE_SECONDS)
        self._failed_starts += 1
        if self._failed_starts >= _MAX_FAILED_STARTS:
            text = f"This pool of {self._pool.spec.name} has no live replica, and its autoscaler cannot start one:"
            self._pool.set_autoscaler(
                self, Failure(Cause.DIED, text, Failure.raised(error, "the autoscaler").exception)
            )


async def _kill_unless_stopped(
    member: Member, stopped: concurrent.futures.Future[None], seconds: float, why: str
) -> None:
    with anyio.move_on_after(seconds):
        await service.wait(stopped)
        return
    with anyio.move_on_after(_LAST_WORD_SECONDS), contextlib.suppress(Gone):
        await member.endpoint.ref.ask(refuse_backlog, f"it {why}")
    mark_dead(member.endpoint.ref.id, f"it {why}, and the autoscaler killed it")
    await service.blocking(member.endpoint.ref.kill, False)
