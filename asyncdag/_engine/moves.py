"""`MoveCandidate`, an attempt that is waiting for a replica of a pool, with the methods that move it to another.

A move is not a new attempt. The attempt keeps its id and whatever its other nodes have done, and only its route
changes. `Rebalancer` decides what to move.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from .._plan.plan import CALLER, Plan
from .._wire.messages import Put
from .deployments.attempt import Attempt
from .deployments.deployment import Deployment
from .deployments.endpoint import Targets
from .deployments.installer import Route
from .replica_choice import ReplicaChoice
from .replicas import Replica, ReplicaSet


class MovableRunner(Protocol):
    """What a move needs of a `Runner`, which cannot be imported here without a cycle."""

    attempt: Attempt | None
    deployment: Deployment
    plan: Plan
    targets: Targets

    def note_move(self, route: Route) -> None: ...


@runtime_checkable
class ResultKeeper(Protocol):
    """An `InputSource` whose attempt leaves a held value on its replica. `Sender` documents the methods."""

    def companions(self, position: int) -> Sequence[ReplicaChoice] | None: ...

    def before_move(self) -> None: ...

    def after_move(self, attempt: Attempt, position: int) -> None: ...


class MoveCandidate(NamedTuple):
    """One attempt, and the position whose replica may be changed. `Executor` explains positions."""

    attempt: Attempt
    position: int
    pool: ReplicaSet
    choice: ReplicaChoice
    runner: MovableRunner
    source: object
    """The attempt's `InputSource`."""

    def can_move(self) -> bool:
        """Return whether the attempt is still wanted, and nothing ties it to its replica."""
        if self.attempt.concluded or self.runner.attempt is not self.attempt or not self.choice.chosen_at:
            return False
        companions = self.source.companions(self.position) if isinstance(self.source, ResultKeeper) else ()
        return companions is not None and self.choice.can_move(self.runner.targets, self.position, companions)

    def route_to(self, replica: Replica) -> Route | None:
        """Return the attempt's route with another replica, as `Deployment.other_route` does."""
        if self.choice.avoids(replica):
            return None
        return self.runner.deployment.other_route(self.attempt.route, self.position, replica.wire_id, replica.endpoint)

    def sent_inputs(self) -> list[Put] | None:
        """Return the messages that the replica was sent, or `None` unless the caller sent them all and kept copies."""
        plan, sent = self.runner.plan, self.attempt.sent
        entrance = plan.entrances[self.position]
        if sent is None or any(edge.source != CALLER for edge in entrance):
            return None
        envelope, payloads = sent
        by_edge = {edge.id: payload for edge, payload in zip(plan.feeds, payloads, strict=True)}
        return [Put(0, edge.id, 0, *envelope, by_edge[edge.id]) for edge in entrance]

    def move_unsent(self, replica: Replica) -> bool:
        """Move an attempt that is in the `LaunchQueue`, and return whether that was possible."""
        queue = self.runner.deployment.caller.queue
        route = self.route_to(replica)  # Adding a route may send the attempt, so look in the queue only afterwards.
        if route is None or not queue.has(self.attempt) or not self._lease(replica):
            return False
        queue.reroute(self.attempt, route)
        return True

    def move_sent(self, replica: Replica, inputs: list[Put]) -> bool:
        """Send `replica` the `inputs` that the old replica has offered, and return whether the attempt has moved."""
        if not self.can_move() or (route := self.route_to(replica)) is None or not route.installed:
            return False
        placement = route.placements[self.runner.plan.entrances[self.position][0].target_partition]
        assert placement.link is not None
        if not self.runner.deployment.has_credit(placement.link) or not self._lease(replica):
            return False
        self.attempt.route = route
        self.runner.note_move(route)
        if isinstance(self.source, ResultKeeper):
            self.source.after_move(self.attempt, self.position)
        for put in inputs:
            # The message costs no credit. Its sender has been charged already, and the old replica acknowledges that.
            placement.link.send(put._replace(port=placement.port, cost=0, replicas=route.replicas))
        return True

    def _lease(self, replica: Replica) -> bool:
        """Give the attempt's position to `replica`, unless `replica` has begun to leave its pool."""
        if not replica.try_to_lease():
            return False
        if isinstance(self.source, ResultKeeper):
            self.source.before_move()
        self.choice.move(self.runner.targets, self.position, replica)
        return True
