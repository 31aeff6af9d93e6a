"""Adding and removing one member. A mistake is found before anything changes."""

from __future__ import annotations

from ..._errors import Error
from ..._transport import service
from ..deployments.endpoints import Endpoint
from .members import Member
from .pools import Pool, check_alike


async def add(pool: Pool, replica: Endpoint, made: bool) -> None:
    check_alike(pool.spec, replica.spec)
    with pool.lock:
        if any(member.endpoint.key == replica.key and not member.draining for member in pool.members):
            raise ValueError(f"That {replica.spec.name} is in the pool already.")
        member = pool.enlist(replica, made=made)
        member.joining = True
    try:
        _check_running(pool)
        await replica.check_alive()
        while replica.address is None or replica.death is not None:
            if replica.death is not None:
                raise replica.death.error()
            await service.wait(replica.locating())
        _check_running(pool)
    except BaseException:
        pool.delist(member)
        raise
    with pool.lock:
        member.joining = False
        pool.announce()


def _check_running(pool: Pool) -> None:
    if pool.stopped:
        raise Error(f"This pool of {pool.spec.name} has been stopped, so it takes no new replica. Make a new pool.")


def remove(pool: Pool, replica: Endpoint) -> Member:
    """Begin to remove a replica, unless that has begun."""
    with pool.lock:
        members = [member for member in pool.members if member.endpoint.key == replica.key and not member.joining]
        if not members:
            raise ValueError(f"That {replica.spec.name} is not in the pool, or is still being added.")
        member = members[-1]
        if not member.draining:
            others = [other.endpoint for other in pool.router.members if other is not member]
            if not others or (member.endpoint.death is None and all(other.death for other in others)):
                raise ValueError(
                    f"That {replica.spec.name} is the pool's last replica. Add another before removing it."
                )
            pool.announce([member])
        return member


async def settled(pool: Pool, removed: Member | None) -> None:
    """Wait until all processes have followed a change. Cancelling the wait changes nothing."""
    await service.wait(service.spawn(pool.confirm(removed)))
