"""Adding and removing one member of a pool, in the maker's process. A change that is refused leaves no trace."""

from __future__ import annotations

from .._engine.deployments.endpoint import Endpoint
from .._errors import Error
from .._interfaces import Backend
from .._parts import parts
from .._runtime.context import CURRENT
from .._transport import service
from .member import Member
from .pool import Pool, check_alike
from .sticky import StickyKeeper


def check_is_maker(pool: Pool, copied: bool, action: str) -> None:
    """Raise `Error` unless this process made the pool. `copied` says whether the user's handle has been unpickled."""
    # On the local backend all actors share this process. Refuse a copy inside an actor there too, as Ray would.
    if not pool.is_own or (copied and parts[Backend].is_one_process and CURRENT.get() is not None):
        raise Error(
            f"This pool of {pool.spec.name} is a copy, and only the process that made a pool can {action}. "
            "Do that there, and this copy will follow."
        )


def enlist(pool: Pool, replica: Endpoint, made: bool) -> Member:
    """Begin to add a replica, and return its member, which the caller must then pass to `join`.

    `made` says whether leaving the pool's `async with` block stops the actor.
    """
    check_alike(pool.spec, replica.spec)
    _check_running(pool)
    with pool.lock:
        if any(member.endpoint.key == replica.key and not member.draining for member in pool.members):
            raise ValueError(f"That {replica.spec.name} is in the pool already.")
        member = pool.enlist(replica, made=made)
        member.joining = True
        return member


async def join(pool: Pool, member: Member) -> None:
    """Make an enlisted member serve, once its actor has started and has had the pool's sticky broadcasts.

    If that fails, or the wait is cancelled, the pool is left as it was.
    """
    replica = member.endpoint
    try:
        while member.joining:
            if (keeper := _keeper_of(pool, replica)) is not None and (failure := await service.wait(keeper.admitted)):
                raise failure.error()
            await _wait_until_up(replica)
            _check_running(pool)
            with pool.lock:
                if keeper is _keeper_of(pool, replica):  # Otherwise the first sticky broadcast has begun meanwhile.
                    member.joining = False
                    pool.announce()
    except BaseException:
        pool.delist(member)
        raise


def _keeper_of(pool: Pool, replica: Endpoint) -> StickyKeeper | None:
    return pool.sticky.keepers.get(replica.ref.id) if pool.sticky else None


async def _wait_until_up(replica: Endpoint) -> None:
    await replica.check_alive()
    while replica.address is None or replica.death is not None:
        if replica.death is not None:
            raise replica.death.error()
        await service.wait(replica.locating())


def _check_running(pool: Pool) -> None:
    if pool.stopped:
        raise Error(f"This pool of {pool.spec.name} has been stopped, so it takes no new replica. Make a new pool.")


def remove(pool: Pool, replica: Endpoint, *, even_the_last: bool = False) -> Member:
    """Begin to drain a replica, unless it is draining already, and return its member."""
    with pool.lock:
        members = [member for member in pool.members if member.endpoint.key == replica.key and not member.joining]
        if not members:
            raise ValueError(f"That {replica.spec.name} is not in the pool, or is still being added.")
        member = members[-1]
        if not member.draining:
            others = [other.endpoint for other in pool.router.members if other is not member]
            is_last = not others or (member.endpoint.death is None and all(other.death for other in others))
            if is_last and not even_the_last:
                raise ValueError(
                    f"That {replica.spec.name} is the pool's last replica. Add another before removing it."
                )
            pool.announce([member])
        return member


async def settled(pool: Pool, removed: Member | None) -> None:
    """Wait until every process has the pool's current membership, and no more work on the `removed` member.

    Cancelling the wait does not undo the change.
    """
    await service.wait(service.spawn(pool.confirm(removed)))
