"""Calling every replica of a pool, for a method's `broadcast`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .._engine.deployments.endpoint import Callee, Endpoint
from . import changes
from .member import Member
from .pool import Pool
from .sticky import StickyCall


class StickyBroadcast(StickyCall, Protocol):
    """A sticky broadcast that is being made."""

    ran_on: set[str]
    """The incarnations on which `call` has succeeded."""
    died: set[Endpoint]
    """The replicas that have died or restarted during `call`."""

    async def call(self, replica: Endpoint) -> Any: ...


class _Raised(NamedTuple):
    """Wraps an exception that a call raised, to tell it from one that a call returned."""

    error: Exception


async def call_all(target: Callee, call: Callable[[Endpoint], Awaitable[Any]]) -> list[Any]:
    """Run `call` concurrently on every serving replica that is not dead, and return the results.

    If any call raises, the first replica's exception is raised once all have ended, with a note of the replicas that
    failed.
    """
    if not isinstance(target, Pool):
        return [await call(target.replicas[0])]
    await target.catch_up()
    async with _live_members(target) as members:
        if not members and (failure := target.failure) is not None:
            raise failure.error()
        return _results(dict(zip(members, await _outcomes(call, members), strict=True)))


async def call_all_and_remember(pool: Pool, broadcast: StickyBroadcast) -> list[Any]:
    """Make a sticky broadcast, which is like `call_all`, and record it if it succeeds.

    A replica that has no room to start is left out. So is a replica that dies during its call, provided that the call
    has succeeded on another. Such replicas get the broadcast from their keepers, if they start later.

    If the autoscaler cannot start any replica, the broadcast is recorded without being tried. The earlier broadcast
    that it replaces may be the reason why no replica can start.
    """
    log = pool.make_sticky()
    await log.broadcasting.acquire()
    try:
        if not log.is_known_everywhere:
            await changes.settled(pool, None)
            log.is_known_everywhere = True
        await log.settled()
        async with _live_members(pool, await pool.started()) as members:
            if not members and not pool.is_autoscaled and (failure := pool.failure) is not None:
                raise failure.error()
            outcomes = dict(zip(members, await _outcomes(broadcast.call, members), strict=True))
        if broadcast.ran_on:
            outcomes = {member: one for member, one in outcomes.items() if member.endpoint not in broadcast.died}
        results = _results(outcomes)
        await log.add(broadcast, broadcast.ran_on)
        return results
    finally:
        broadcast.died.clear()
        log.broadcasting.release()


@contextlib.asynccontextmanager
async def _live_members(pool: Pool, but: Sequence[Endpoint] = ()) -> AsyncIterator[list[Member]]:
    """Lease the serving members that are not dead, apart from the replicas in `but`.

    If the pool has no live replica, first wait for its autoscaler to start one.
    """
    while True:
        with pool.lock:
            if not pool.is_vacant or pool.start_failure is not None:
                members = [one for one in pool.router.members if not (one.endpoint.death or one.endpoint in but)]
                for member in members:
                    member.leases += 1
                break
        await pool.stalls.wait(pool.review_stalls)
    try:
        yield members
    finally:
        for member in members:
            member.release_lease()


async def _outcomes(call: Callable[[Endpoint], Awaitable[Any]], members: Sequence[Member]) -> list[Any]:
    return await asyncio.gather(*[_outcome(call, member.endpoint) for member in members])


async def _outcome(call: Callable[[Endpoint], Awaitable[Any]], replica: Endpoint) -> Any:
    try:
        return await call(replica)
    except Exception as error:
        return _Raised(error)


def _results(outcomes: dict[Member, Any]) -> list[Any]:
    """Return the outcomes if all are results. Otherwise empty `outcomes`, and raise the first exception."""
    if not (failed := [member for member, outcome in outcomes.items() if isinstance(outcome, _Raised)]):
        return list(outcomes.values())
    error, numbers = outcomes[failed[0]].error, ", ".join(str(member.number) for member in failed)
    error.add_note(f"The broadcast failed on {len(failed)} of {len(outcomes)} replicas: {numbers}.")
    try:
        raise error
    finally:
        del error  # Break the reference cycles through this frame and its caller's.
        outcomes.clear()
