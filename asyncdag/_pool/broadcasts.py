"""Calling every replica of a pool, for a method's `broadcast`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from .._engine.deployments.endpoint import Callee, Endpoint
from .member import Member
from .pool import Pool


class _Raised(NamedTuple):
    """Wraps an exception that a call raised, to tell it from one that a call returned."""

    error: Exception


async def _outcome(call: Callable[[Endpoint], Awaitable[Any]], replica: Endpoint) -> Any:
    try:
        return await call(replica)
    except Exception as error:
        return _Raised(error)


async def call_all(target: Callee, call: Callable[[Endpoint], Awaitable[Any]]) -> list[Any]:
    """Run `call` concurrently on every serving replica that is not dead, and return the results.

    If any call raises, the first replica's exception is raised once all have ended, with a note of the replicas that
    failed. If every replica is dead, one of them is called anyway, so that its death is raised.
    """
    if not isinstance(target, Pool):
        return [await call(target.replicas[0])]
    await target.catch_up()
    with target.lock:
        serving = target.router.members
        members: list[Member] = [member for member in serving if member.endpoint.death is None] or [serving[0]]
        for member in members:
            member.leases += 1
    try:
        results = await asyncio.gather(*[_outcome(call, member.endpoint) for member in members])
    finally:
        for member in members:
            member.release_lease()
    if failed := [index for index, result in enumerate(results) if isinstance(result, _Raised)]:
        error = results[failed[0]].error
        numbers = ", ".join(str(members[index].position) for index in failed)
        error.add_note(f"The broadcast failed on {len(failed)} of {len(members)} replicas: {numbers}.")
        try:
            raise error
        finally:
            del error, results  # Break the reference cycle through this frame.
    return results
