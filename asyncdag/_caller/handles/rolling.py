"""Starting and stopping replicas, for a roll or an autoscaler."""

from __future__ import annotations

import concurrent.futures
import inspect
import logging
from collections.abc import Callable
from typing import TypeAlias, cast

from ..._transport import service
from ..deployments.endpoints import Endpoint
from ..pools import changes
from ..pools.members import Member
from ..pools.pools import Pool
from .handles import Handle, made_by, target_of
from .stopping import stop_actor, stop_or_kill

Factory: TypeAlias = Callable[[], object]

logger = logging.getLogger("asyncdag")


def replica_of(handle: object, asker: str) -> tuple[Endpoint, bool]:
    """Return a handle's actor, and whether the handle is from the call that started it."""
    target = target_of(handle, asker)
    if not isinstance(target, Endpoint):
        raise TypeError(f"{asker} takes one actor, but {handle!r} is a pool. Give each of its replicas in turn.")
    return target, bool(made_by(cast(Handle, handle)))


async def grow(pool: Pool, factory: Factory) -> None:
    """Add a new replica. One that was started for this, and has not joined, is stopped again."""
    handle = factory()
    replica, made = replica_of(await handle if inspect.isawaitable(handle) else handle, "A pool")
    try:
        await changes.add(pool, replica, made)
    except BaseException:
        if made and replica.death is None and replica not in pool.replicas:
            service.start(stop_or_kill([replica.ref]))
        raise


def retire(pool: Pool, member: Member) -> concurrent.futures.Future[None]:
    """Remove a replica, and stop it when it has drained."""
    if member in pool.members:
        changes.remove(pool, member.endpoint)
    return service.start(_stop_when_drained(pool, member))


async def _stop_when_drained(pool: Pool, member: Member) -> None:
    await pool.confirm(member)
    if member.endpoint.death is not None or any(member.endpoint.key == other.key for other in pool.replicas):
        return  # the second is one that has been added again
    if (failure := await stop_actor(member.endpoint.ref)) is not None:
        logger.error("A replica that has left its pool failed to leave its lifespan.\n%s", failure.traceback)
