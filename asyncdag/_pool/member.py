"""`Member`: one replica, as a member of one pool."""

from __future__ import annotations

import concurrent.futures
from typing import Literal, TypeAlias

from .._engine.deployments.endpoint import Endpoint
from .._plan.keys import digest
from .._transport import service
from .._wire.addresses import Address
from .gate import StickyGate
from .router import DEAD, DOWN, Candidate, Router

State: TypeAlias = Literal["starting", "ready", "failing", "draining", "dead"]
"""A replica's state, as `ReplicaStatistics` shows it."""


class Member(Candidate):
    """A replica's place in one pool. It implements the engine's `Replica` protocol, which documents several methods."""

    router: Router[Member]

    def __init__(self, endpoint: Endpoint, wire_id: int, number: int, *, made: bool) -> None:
        super().__init__(digest(endpoint.ref.id) or 0)
        self.endpoint = endpoint
        self.wire_id = wire_id
        """The member's number in messages. The pool never gives it to another member."""
        self.number = number
        """The member's number as users see it. After the member has gone, a later one takes the number over."""
        self.made = made
        """Whether leaving the pool's `async with` block stops the actor."""
        self.joining = self.draining = False
        """A joining member's actor is still starting, and a draining member has been removed. Neither is chosen."""
        self.stopping = False
        """Whether the pool has begun to stop the actor, after removing it."""
        self.gate: StickyGate | None = None
        """If the pool has sticky broadcasts: the gate that holds work back until the replica has had them."""
        self.leases = 0
        """How many leases this process's attempts, executions and held values have on the member."""
        self.leases_released: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when the last lease on a draining member has been released."""
        self.gone: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when a draining member has left `Pool.members`."""

    def load(self) -> int:
        endpoint = self.endpoint
        if endpoint.address is not None and not endpoint.link_in_doubt:
            return endpoint.busy
        if endpoint.death is not None:
            return DEAD + endpoint.busy
        if endpoint.address is None:
            endpoint.locating()
        return DOWN + endpoint.busy

    def add_gate(self, gate: StickyGate) -> Address | None:
        """Give the member its gate. Return the replica's address if this process had accepted one without the gate."""
        self.gate = gate
        return self.endpoint.add_gate(gate)

    def try_to_lease(self) -> bool:
        """Take a lease unless the member is draining, and return whether one was taken."""
        self.leases += 1
        # Lease first and check second. A removal does the reverse, so one of the two threads sees the other.
        if not self.draining:
            return True
        self.release_lease()
        return False

    def release_lease(self) -> None:
        self.leases -= 1
        if self.draining and not self.leases:
            service.resolve(self.leases_released, None)

    def note_failure(self, key: int | None) -> None:
        self.router.failed(self, key)

    def note_end(self, key: int | None, finished: bool, slowness: float | None) -> None:
        router = self.router
        if finished:
            router.succeeded(self, key)
        # A replica that hangs finishes nothing, so a cancelled attempt counts too if it was slower than usual there.
        if slowness is not None and (finished or slowness > self.pace.mean):
            router.note_slowness(self, slowness)

    @property
    def state(self) -> State:
        if self.endpoint.death is not None:
            return "dead"
        if self.draining:
            return "draining"
        if self.joining or self.endpoint.address is None:
            return "starting"
        return "failing" if self.failing or self.endpoint.link_in_doubt else "ready"
