"""Changing a pool's members while it serves."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from ..._actor.context import CURRENT
from ..._errors import Error
from ..._interfaces import Backend
from ..._parts import parts
from ..._routing.scaling import Scaler
from ..._transport import service
from ..pools import changes
from ..pools.loads import measure
from ..pools.members import State
from ..pools.pools import Pool
from .actors import check_count
from .autoscaling import Autoscaler
from .handles import Handle, target_of
from .rolling import Factory, grow, replica_of, retire

A = TypeVar("A")


@dataclass(frozen=True)
class ReplicaStatistics(Generic[A]):
    handle: A
    state: State
    in_flight: int
    """Its calls from all callers, running or queued."""
    error_rate: float
    """The share of this process's latest attempts on it whose node there raised."""


class Replicas(Generic[A]):
    """The members of a pool. `len` and iteration count those that are starting, draining or dead too."""

    def __init__(self, pool: Pool, copied: bool) -> None:
        self._pool = pool
        self._copied = copied

    def __len__(self) -> int:
        self._pool.catch_up_now()
        return len(self._pool.members)

    def __iter__(self) -> Iterator[A]:
        self._pool.catch_up_now()
        return iter([cast(A, Handle(member.endpoint)) for member in self._pool.members])

    def __repr__(self) -> str:
        return f"<replicas of a pool of {len(self)} {self._pool.spec.name}>"

    async def statistics(self) -> list[ReplicaStatistics[A]]:
        """Return a record for each replica, even while its loop is blocked. Cancelling it changes nothing."""
        loads = await service.wait(service.spawn(measure(self._pool)))
        return [
            ReplicaStatistics(cast(A, Handle(member.endpoint)), member.state, load, member.outcomes.error_rate)
            for member, load in loads.items()
        ]

    async def add(self, handle: A) -> None:
        """Wait until an actor has started, and let it serve. Raising or cancelling before that changes nothing."""
        pool = await self._own()
        await changes.add(pool, *replica_of(handle, "add"))
        await changes.settled(pool, None)

    async def remove(self, handle: A) -> None:
        """Give a replica no more work, and wait for what it has. It is not stopped. Cancelling only ends the wait."""
        pool = await self._own()
        await changes.settled(pool, changes.remove(pool, replica_of(handle, "remove")[0]))

    async def replace(self, factory: Callable[[], A | Awaitable[A]]) -> None:
        """For each replica in turn: add a new one from `factory`, remove the old one, and stop it.

        If a new one cannot start, this raises. That, or cancelling it, leaves the pool with some of each.
        """
        pool = await self._own()
        _check_factory(factory)
        await pool.reshaping.acquire()
        try:
            if pool.cancel_starts is not None:  # they may be of the old kind
                pool.cancel_starts()
            for old in pool.router.members:
                if not old.draining:
                    await grow(pool, factory)
                if not old.draining:  # if it has been removed meanwhile, it is not ours to stop
                    await service.wait(retire(pool, old))
        finally:
            pool.reshaping.release()

    def autoscale(
        self, factory: Callable[[], A | Awaitable[A]], *, minimum: int = 1, maximum: int, target_in_flight: float
    ) -> AbstractAsyncContextManager[None]:
        """In this block, add and stop replicas so that each has about `target_in_flight` calls, and replace the dead.

        Leaving it keeps the replicas that there are.
        """
        _check_factory(factory)
        check_count("maximum", maximum, check_count("minimum", minimum))
        if not isinstance(target_in_flight, int | float) or not target_in_flight > 0:
            raise ValueError(f"target_in_flight must be a number over 0, not {target_in_flight!r}.")
        return self._autoscale(factory, Scaler(minimum, maximum, target_in_flight))

    @contextlib.asynccontextmanager
    async def _autoscale(self, factory: Factory, scaler: Scaler) -> AsyncIterator[None]:
        pool = await self._own()
        if pool.cancel_starts is not None:
            raise RuntimeError(f"This pool of {pool.spec.name} has an autoscaler already. Leave that block first.")
        autoscaler = Autoscaler(pool, factory, scaler)
        task = asyncio.create_task(autoscaler.run(), name="asyncdag autoscaler")
        pool.cancel_starts = autoscaler.cancel_starts
        try:
            yield
        finally:
            pool.cancel_starts = None
            task.cancel()
            await asyncio.wait([task])

    async def _own(self) -> Pool:
        """Return the pool, if it is this process's to change."""
        pool = self._pool
        # On the local backend, an actor stands for another process.
        elsewhere = parts[Backend].is_one_process and self._copied and CURRENT.get() is not None
        if pool.origin.maker != service.PROCESS or elsewhere:
            raise Error(
                f"This pool of {pool.spec.name} is a copy, and only the process that made a pool can change it. "
                "Change it there, and this copy will follow."
            )
        await pool.catch_up()
        return pool


def _check_factory(factory: object) -> None:
    if isinstance(factory, Handle) or inspect.isclass(factory) or not callable(factory):
        raise TypeError(f"The factory must start an actor each time, as lambda: Model.remote() does, not {factory!r}.")


def replicas(pool: A) -> Replicas[A]:
    """Return the members of a pool, to look at and to change. Its graphs and its copies follow every change."""
    target = target_of(pool, "replicas")
    if not isinstance(target, Pool):
        raise TypeError(f"replicas takes a pool, but {pool!r} is one actor. Make one with asyncdag.pool([actor]).")
    return Replicas(target, cast(Handle, pool)._copied)
