"""Asking a pool's replicas how many calls they have, for the autoscaler and for statistics.

The requests are control calls, so a replica answers even while its loops are blocked.
"""

from __future__ import annotations

import contextlib

import anyio

from .._interfaces import Gone
from .._transport import service
from .._worker.actor_process import ActorProcess
from .member import Member
from .pool import Pool

_ANSWER_SECONDS = 1.0


async def measure(pool: Pool) -> dict[Member, int]:
    """Return each member's calls in flight, from all callers. This runs on the service loop.

    As a side effect, the endpoint of each member that has died learns of the death.
    """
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
                    endpoint.went_down(address.incarnation)
                    await _look_for(member)
        # A blocked loop has not yet read all the calls that this process has sent it.
        loads[member] = max(loads[member], endpoint.busy)

    async with anyio.create_task_group() as tasks:
        for member in loads:
            tasks.start_soon(ask, member)
    return loads


async def _look_for(member: Member) -> None:
    """Wait long enough to locate a member that is up or dead, but not long enough for one that is starting."""
    with anyio.move_on_after(_ANSWER_SECONDS / 10):
        await service.wait(member.endpoint.locating())


async def _count_calls(process: ActorProcess) -> int | None:
    """In a replica's process: return its calls that are running or queued, or `None` if it is stopping."""
    if process.is_stopping:
        return None
    loops = list(process.loops.values())
    # Rank 0 of a mesh has each call twice: as the mesh's call, and as its own rank's part of that.
    own_rank = [partition for loop in loops for partition in list(loop.partitions.values()) if partition.partition.rank]
    counted_twice = sum(len(runner.calls) for partition in own_rank for runner in partition.runners.values())
    return sum(loop.resources.active for loop in loops) - counted_twice
