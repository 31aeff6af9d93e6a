"""Calling every replica."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..deployments.endpoints import Callee, Endpoint
from .members import Member
from .pools import Pool


class _Raised(NamedTuple):
    """Tells an exception that was raised from one that was returned."""

    error: Exception


async def _outcome(call: Callable[[Endpoint], Awaitable[Any]], replica: Endpoint) -> Any:
    try:
        return await call(replica)
    except Exception as error:
        return _Raised(error)


async def call_all(target: Callee, call: Callable[[Endpoint], Awaitable[Any]]) -> list[Any]:
    if not isinstance(target, Pool):
        return [await call(target.replicas[0])]
    await target.catch_up()
    with target.lock:
        serving = target.router.members
        members: list[Member] = [member for member in serving if member.endpoint.death is None] or [serving[0]]
        for member in members:
            member.claims += 1
    try:
        results = await asyncio.gather(*[_outcome(call, member.endpoint) for member in members])
    finally:
        for member in members:
            member.unclaim()
    failed = [(member, result) for member, result in zip(members, results, strict=True) if isinstance(result, _Raised)]
    if failed:
        error = failed[0][1].error
        numbers = ", ".join(str(member.position) for member, _ in failed)
        error.add_note(f"The broadcast failed on {len(failed)} of {len(members)} replicas: {numbers}.")
        raise error
    return results
