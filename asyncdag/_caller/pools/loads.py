"""Asking a pool's replicas how much they have to do. The backend asks, so their loops may be blocked."""

from __future__ import annotations

import contextlib

import anyio

from ..._actor.processes import ActorProcess
from ..._interfaces import Gone
from ..._transport import service
from .members import Member
from .pools import Pool

_ANSWER_SECONDS = 1.0


async def measure(pool: Pool) -> dict[Member, int]:
    """Return each member's calls in flight, and find out which have died. It runs on the service loop."""
    await pool.catch_up()
    loads = dict.fromkeys(pool.members, 0)

    async def ask(member: Member) -> None:
        endpoint = member.endpoint
        with anyio.move_on_after(_ANSWER_SECONDS):
            if endpoint.address is None and endpoint.death is None:
                await _look_for(member)
            if (address := endpoint.address) is not None:
                count = None
                with contextlib.suppress(Gone):
                    count = await endpoint.ref.ask(_count_calls)
                loads[member] = count or 0
                if count is None:
                    endpoint.went_down(address.life)
                    await _look_for(member)
        loads[member] = max(loads[member], endpoint.busy)  # a blocked loop has yet to read some of them

    async with anyio.create_task_group() as tasks:
        for member in loads:
            tasks.start_soon(ask, member)
    return loads


async def _look_for(member: Member) -> None:
    """Wait long enough to hear from one that is up or dead, though not for one that is starting."""
    with anyio.move_on_after(_ANSWER_SECONDS / 10):
        await service.wait(member.endpoint.locating())


async def _count_calls(process: ActorProcess) -> int | None:
    if process.is_stopping:
        return None
    loops = list(process.loops.values())
    own_rank = [site for loop in loops for site in list(loop.sites.values()) if site.site.rank]
    counted_twice = sum(len(runner.calls) for site in own_rank for runner in site.runners.values())
    return sum(loop.resources.active for loop in loops) - counted_twice
