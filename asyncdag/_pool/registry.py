"""`Pools`, the session's table of pools, which makes new pools and the copies of other processes' pools."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Container, Sequence
from typing import NamedTuple

from .._engine.deployments.endpoint import Endpoint
from .._interfaces import ActorRef, Backend
from .._parts import parts
from .._transport import service
from .._weak import WeakTable
from .directory import Directories, Membership
from .pool import Pool, PoolOrigin, check_alike
from .subscriber import Subscriber, take_over

_LINGER_SECONDS = 1.0
"""How long a new copy is kept alive, so that a pool which is passed with every call need not catch up each time."""
_IN_TRANSIT_SECONDS = 10.0
"""How long a maker keeps a pool with sticky broadcasts after pickling it, so that the copy has time to subscribe."""


class SharedPool(NamedTuple):
    """A pool in the form in which it is pickled."""

    origin: PoolOrigin
    membership: Membership
    directory: ActorRef | None
    """It is `None` on the local backend, where all actors share the pool itself."""


class Pools(WeakTable[str, Pool]):
    """The session's pools, by id. Unpickling a pool in a process that already has it gives the same object."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()

    def make(self, replicas: Sequence[Endpoint], made: Container[Endpoint]) -> Pool:
        """Make a new pool. `made` has the replicas that leaving the pool's `async with` block is to stop."""
        spec = replicas[0].spec
        for replica in replicas:
            check_alike(spec, replica.spec)
        origin = PoolOrigin(secrets.token_hex(8), service.PROCESS, tuple(replica.key for replica in replicas), spec)
        pool = self[origin.id] = Pool(origin, replicas, made)
        return pool

    def revive(self, shared: SharedPool) -> Pool:
        """Return the pool that a pickle stands for. If this process lacks the pool, make a copy with a `Subscriber`."""
        origin, membership, directory = shared
        with self._lock:
            if (pool := self.get(origin.id)) is None:
                pool = Pool(origin, (), ())
                if directory is None:
                    take_over(pool, membership, None)
                else:
                    Subscriber(pool, directory, membership)
                    _keep_alive(pool, _LINGER_SECONDS)
                self[origin.id] = pool
            return pool


def share(pool: Pool) -> SharedPool:
    """Prepare a pool for another process. This may block while it starts the directory."""
    if pool.subscriber is None and not parts[Backend].is_one_process:
        directory = parts[Directories].own()
        with pool.lock:
            if pool.subscriber is None:
                Subscriber(pool, directory)
    if pool.sticky is not None and pool.subscriber is not None and not pool.subscriber.copies.exist:
        _keep_alive(pool, _IN_TRANSIT_SECONDS)
    return SharedPool(pool.origin, pool.membership(), pool.subscriber.directory if pool.subscriber else None)


def _keep_alive(pool: Pool, seconds: float) -> None:
    service.call_later(seconds, id, pool)
