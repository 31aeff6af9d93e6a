"""`Autoscaler`, which measures a pool's load, and starts and stops replicas as a `Scaler` decides."""

from __future__ import annotations

import asyncio
import logging
import time

from .._pool.loads import measure
from .._pool.member import Member
from .._pool.pool import Pool
from .._pool.scaler import Scaler
from .._transport import service
from .replica_changes import Factory, grow, retire

_SAMPLE_SECONDS = 0.25
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
"""The bounds of the exponential backoff after a replica has failed to start."""

logger = logging.getLogger("asyncdag")


class Autoscaler:
    """Keeps one pool's size in step with its load, and replaces dead replicas.

    It runs on the loop that entered `Replicas.autoscale`, and not on the service loop, because the factory is the
    user's code and may block.
    """

    def __init__(self, pool: Pool, factory: Factory, scaler: Scaler) -> None:
        self._pool = pool
        self._factory = factory
        self._scaler = scaler
        self._starting: list[asyncio.Task[None]] = []
        self._pause, self._paused_until = _FIRST_PAUSE_SECONDS, 0.0

    def cancel_starts(self) -> None:
        """Cancel the replicas that are still starting. Any thread may call this."""
        for task in self._starting:
            if task.get_loop() is asyncio._get_running_loop():
                task.cancel()
            else:
                service.post(task.get_loop(), task.cancel)

    async def run(self) -> None:
        """Sample the load and adjust the pool, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    loads = await service.wait(service.spawn(measure(self._pool)))
                    # `Replicas.replace` holds this lock while it runs, and the autoscaler does nothing meanwhile.
                    if not self._pool.stopped and self._pool.reshaping.try_acquire():
                        try:
                            self._adjust(loads, tasks)
                        finally:
                            self._pool.reshaping.release()
                except Exception:
                    logger.exception("The autoscaler of a pool of %s failed, and will try again.", self._pool.spec.name)
                await asyncio.sleep(_SAMPLE_SECONDS)

    def _adjust(self, loads: dict[Member, int], tasks: asyncio.TaskGroup) -> None:
        """Retire the dead replicas, and move towards the size that the scaler wants.

        The pool grows to that size at once, but shrinks by one replica at a time: first one that is still starting,
        then one that is not ready, then the least busy. Dead replicas stay while none is alive, because a pool cannot
        be empty.
        """
        serving = self._pool.router.members
        alive = [member for member in serving if member.endpoint.death is None]
        self._starting = starting = [task for task in self._starting if not task.done()]
        size, now = len(alive) + len(starting), time.monotonic()
        wanted = self._scaler.decide(now, sum(loads.values()), size)
        leaving = [member for member in serving if member not in alive] if alive else []
        if wanted > size and now >= self._paused_until:
            starting += [tasks.create_task(self._grow()) for _ in range(wanted - size)]
        elif wanted < size and starting:
            starting.pop().cancel()
        elif wanted < size:
            leaving.append(min(alive, key=lambda member: (member.state == "ready", loads.get(member, 0), -member.slot)))
        for member in leaving:
            retire(self._pool, member)

    async def _grow(self) -> None:
        """Add one replica. Tell the scaler how long that took, or back off if it failed."""
        began = time.monotonic()
        try:
            await grow(self._pool, self._factory)
        except Exception:
            logger.exception("A new replica for a pool of %s could not start.", self._pool.spec.name)
            self._paused_until = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._scaler.start_seconds, self._pause = time.monotonic() - began, _FIRST_PAUSE_SECONDS
