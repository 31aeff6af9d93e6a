"""Starting and stopping a pool's replicas, for `Replicas.replace` and the autoscaler."""

from __future__ import annotations

import concurrent.futures
import inspect
import logging
from collections.abc import Callable
from typing import TypeAlias, cast

from .._engine.deployments.endpoint import Endpoint
from .._pool import changes
from .._pool.member import Member
from .._pool.pool import Pool
from .._transport import service
from .handles import Handle, actors_owned_by, target_of
from .inventory import stop_actor, stop_or_kill

Factory: TypeAlias = Callable[[], object]

logger = logging.getLogger("asyncdag")


def replica_of(handle: object, function_name: str) -> tuple[Endpoint, bool]:
    """Return a handle's actor, and whether the handle owns it. `function_name` is for error messages."""
    target = target_of(handle, function_name)
    if not isinstance(target, Endpoint):
        raise TypeError(
            f"{function_name} takes one actor, but {handle!r} is a pool. Give each of its replicas in turn."
        )
    return target, bool(actors_owned_by(cast(Handle, handle)))


async def grow(pool: Pool, factory: Factory) -> None:
    """Add a replica from the factory. If it cannot join the pool, stop it, provided that the factory started it."""
    handle = factory()
    replica, made = replica_of(await handle if inspect.isawaitable(handle) else handle, "A pool")
    try:
        await changes.join(pool, changes.enlist(pool, replica, made))
    except BaseException:
        if made and replica.death is None and replica not in pool.replicas:
            service.start(stop_or_kill([replica.ref]))
        raise


def remove_and_stop(pool: Pool, member: Member) -> concurrent.futures.Future[None]:
    """Remove a replica, and stop it when its work has drained. The returned future is done when it has stopped."""
    if member in pool.members:
        changes.remove(pool, member.endpoint, even_the_last=True)
    return service.start(_stop_when_drained(pool, member))


async def _stop_when_drained(pool: Pool, member: Member) -> None:
    await pool.confirm(member)
    with pool.lock:
        if member.endpoint.death is not None or any(member.endpoint.key == other.key for other in pool.replicas):
            return  # The replica is dead already, or has been added to the pool again.
        member.stopping = True
    if (failure := await stop_actor(member.endpoint.ref)) is not None:
        logger.error("A replica that has left its pool failed to leave its lifespan.\n%s", failure.traceback)
