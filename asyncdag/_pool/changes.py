"""Adding and removing one member of a pool, in the maker's process. A change that is refused leaves no trace."""

from __future__ import annotations

from .._engine.deployments.endpoint import Endpoint
from .._errors import Error
from .._transport import service
from .member import Member
from .pool import Pool, check_alike


async def add(pool: Pool, replica: Endpoint, made: bool) -> None:
    """Add a replica, which begins to serve once its actor has started. `made` becomes `Member.made`.

    If the actor cannot start, or the wait is cancelled, the pool is left as it was.
    """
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
    """Begin to drain a replica, unless it is draining already, and return its member."""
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
    """Wait until every process has followed a change. Cancelling the wait does not undo the change."""
    await service.wait(service.spawn(pool.confirm(removed)))
