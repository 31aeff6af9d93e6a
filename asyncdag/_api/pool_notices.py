"""`PoolNotices`, which tells the backend the members of this process's pools, for `asyncdag actors` to show."""

from __future__ import annotations

import concurrent.futures

from .._interfaces import Backend, ListedPool
from .._pool.registry import Pools
from .._transport import service


class PoolNotices:
    """Publishes the pools if they have changed. The service loop calls it at each tick, away from the path of a call.

    A snapshot cannot ask for this instead: a replica does not know that it is in a pool, and a script does not listen.
    Copies are reported too, because a pool can outlive its maker's handle.
    """

    def __init__(self, backend: Backend, pools: Pools) -> None:
        self._backend = backend
        self._pools = pools
        self._told: list[ListedPool] = []
        self._telling: concurrent.futures.Future[None] | None = None

    def __call__(self) -> None:
        if self._telling is not None and not self._telling.done():
            return
        pools = [
            ListedPool(pool.origin.id, pool.version, [replica.ref.id for replica in pool.serving])
            for pool in self._pools.snapshot()
        ]
        if pools != self._told:
            self._telling = service.start(self._tell(pools))

    async def _tell(self, pools: list[ListedPool]) -> None:
        if await self._backend.advertise_pools(pools):
            self._told = pools
