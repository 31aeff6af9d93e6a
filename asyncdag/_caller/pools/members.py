"""One replica, as a member of one pool."""

from __future__ import annotations

import concurrent.futures
from typing import Literal, TypeAlias

from ..._routing.keys import digest
from ..._routing.routers import DEAD, DOWN, Candidate, Router
from ..._transport import service
from ..deployments.endpoints import Endpoint

State: TypeAlias = Literal["starting", "ready", "failing", "draining", "dead"]


class Member(Candidate):
    router: Router[Member]

    def __init__(self, endpoint: Endpoint, slot: int, position: int, *, made: bool) -> None:
        super().__init__(digest(endpoint.ref.id) or 0)
        self.endpoint = endpoint
        self.slot = slot
        """Its number in messages, which no other member will ever have."""
        self.position = position
        """Its number for people, which a later member takes over."""
        self.made = made
        """Whether leaving the pool's `async with` stops it."""
        self.joining = self.draining = False
        self.claims = 0
        """How many of this process's attempts, executions and held values need it."""
        self.unclaimed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.gone: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Both are for when it is draining."""

    def load(self) -> int:
        endpoint = self.endpoint
        if endpoint.address is not None and not endpoint.suspect:
            return endpoint.busy
        if endpoint.death is not None:
            return DEAD + endpoint.busy
        if endpoint.address is None:
            endpoint.locating()
        return DOWN + endpoint.busy

    def unclaim(self) -> None:
        self.claims -= 1
        if self.draining and not self.claims:
            service.resolve(self.unclaimed, None)

    @property
    def state(self) -> State:
        if self.endpoint.death is not None:
            return "dead"
        if self.draining:
            return "draining"
        if self.joining or self.endpoint.address is None:
            return "starting"
        return "failing" if self.failing or self.endpoint.suspect else "ready"
