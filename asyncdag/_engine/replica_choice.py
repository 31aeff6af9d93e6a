"""`ReplicaChoice`: choosing the replicas of a runner's attempts, and deciding which ones to leave after a failure.

A node may leave state on a replica for later nodes. So an execution is *tied* to a replica on which its other nodes
have run. It leaves such a replica only after the replica has died, and then only by spending a retry.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from time import perf_counter
from types import MappingProxyType
from typing import Any, Protocol

from .._wire.addresses import Replicas
from .._wire.failures import Cause, Failure
from .deployments.attempt import Attempt
from .deployments.endpoint import Endpoint
from .executor import Executor
from .replicas import NoReplica, Pins, Replica

_NONE: Mapping[int, Any] = MappingProxyType({})
_wire_id = operator.attrgetter("wire_id")


class ChoiceWatcher(Protocol):
    """What a choice needs of the `Rebalancer`, which cannot be imported here without a cycle."""

    def forget(self, choice: ReplicaChoice, succeeded: bool) -> None: ...


class ReplicaChoice:
    """The replicas that one runner's attempts use, one for each position of the plan (see `Executor`).

    `make` leases the replicas and counts the attempt in their load. `remove_from_load` stops counting it, and tells
    the pools how it went. The leases last longer: until the next `make`, or until `release`.
    """

    __slots__ = (
        "_avoided",
        "_executor",
        "_leaving",
        "_loaded_at",
        "_pins",
        "_used",
        "given",
        "keys",
        "members",
        "watcher",
    )

    def __init__(self, executor: Executor, pins: Pins | None = None) -> None:
        """An execution with several runners passes its `pins`, so that the runners choose the same replicas."""
        self._executor = executor
        self._pins = pins
        self.members: Sequence[Replica] = ()
        """By position: the replicas of the latest attempt. This object holds a lease on each."""
        self.given = self.keys = _NONE
        """Both by position, and set by the driver. `given` has the replicas that must be used, because they hold values
        that the plan recalls. `keys` has the digests of the `key=` options."""
        self._loaded_at = 0.0
        """When the latest attempt began to count in its replicas' load, or 0 if it is not being counted."""
        self.watcher: ChoiceWatcher | None = None
        """Is told when the latest attempt stops counting in its replicas' load."""
        self._avoided: Collection[Replica] = ()
        """The replicas that this runner has left after a failure. The pools choose them only as a last resort."""
        self._used: Collection[Replica] = ()
        """The replicas on which an earlier attempt may have run."""
        self._leaving: Collection[int] = ()
        """The positions for which the next attempt chooses anew."""

    def switch(self, executor: Executor) -> None:
        """Go on with another plan. Its positions mean something else, so the present replicas are released."""
        if executor is not self._executor:
            self.release(None)
            self._executor = executor

    def make(self, pools: Sequence[Any]) -> Replicas:
        """Lease the replicas of a new attempt, and return their wire ids. `pools` are the plan's targets.

        Each position takes the first of these that applies: the replica that it is given, the execution's pinned
        replica, the previous attempt's replica, the replica of its twin position, or the pool's own choice. If a pool
        raises `NoReplica`, the previous attempt's replicas are kept.
        """
        if self._loaded_at:
            self.remove_from_load(None)
        executor, previous, given, pins = self._executor, self.members, self.given, self._pins
        members: list[Replica] = []
        self.members = members
        self._loaded_at = perf_counter()
        try:
            for position, index in enumerate(executor.pool_targets):
                if position in given:
                    member = given[position]
                    member.leases += 1
                elif pins is not None and position not in executor.spread:
                    member = pins.acquire_lease(pools[index], self._avoided, self.keys.get(position))
                    pins.in_flight[member] += position in executor.working_positions
                elif previous and position not in self._leaving:
                    member = previous[position]
                    member.leases += 1
                elif position in executor.twins and (twin := self._twin(pools, position)):
                    member = twin
                else:
                    member = pools[index].acquire_lease(self._avoided, self.keys.get(position) if self.keys else None)
                members.append(member)
                member.endpoint.busy += 1
        except NoReplica:
            self.remove_from_load(None)
            self.members, previous = previous, members
            raise
        finally:
            for member in previous:
                member.release_lease()
        self._leaving = ()
        if not previous:
            # Spread positions are interchangeable, so sorting keeps the number of distinct routes small.
            for positions in executor.spreads:
                ordered = sorted([members[position] for position in positions], key=_wire_id)
                for position, member in zip(positions, ordered, strict=True):
                    members[position] = member
        return tuple(map(_wire_id, members))

    def _twin(self, pools: Sequence[Any], position: int) -> Replica | None:
        """Lease the actor that an earlier position chose from an equal pool, or return `None`.

        Two pools that were made of the same actors count as one pool, until either of them changes.
        """
        executor = self._executor
        earlier = executor.twins[position]
        pool, other = pools[executor.pool_targets[position]], pools[executor.pool_targets[earlier]]
        twin: Replica | None = pool.acquire_twin_lease(self.members[earlier]) if pool.is_like(other) else None
        return twin

    def pinned(self) -> list[Replica]:
        """Return the replicas that run users' nodes for this runner, except at spread positions, which have no pin."""
        executor, members = self._executor, self.members
        return [members[at] for at in executor.working_positions if at not in executor.spread and at < len(members)]

    def remove_from_load(self, attempt: Attempt | None) -> None:
        """Stop counting the latest attempt in its replicas' load, and tell their pools how it went."""
        began, watcher = self._loaded_at, self.watcher
        if not began:
            return
        if watcher is not None:
            self.watcher = None
            watcher.forget(
                self, attempt is not None and attempt.may_have_run and not (attempt.missing or attempt.skipped)
            )
        self._loaded_at = 0.0
        for member in self.members:
            member.endpoint.busy -= 1
        if self._pins is not None:
            self._pins.in_flight.subtract(self.pinned())
        if attempt is None or not attempt.may_have_run:
            return
        if attempt.failure is not None or attempt.blamed is not None:
            # Only an exception counts against a replica. A pool learns of a fault from the replica's endpoint.
            if attempt.failure is None or attempt.failure.cause is Cause.RAISED:
                for position in self._blamed(attempt):
                    self.members[position].note_failure(self.keys.get(position))
            return
        finished = not attempt.cancelled or attempt.returned is not None
        # An attempt that was queued, or that streams, is not timed. Waiting for an actor to start, or for the caller to
        # read, says nothing about the replica's speed.
        timed = attempt.dequeued is None and attempt.inbox is None
        slowness = self._executor.pace.compare(perf_counter() - began) if timed else None
        for position in self._executor.working_positions:
            self.members[position].note_end(self.keys.get(position) if self.keys else None, finished, slowness)

    def _blamed(self, attempt: Attempt) -> list[int]:
        """Return one position for each replica on which the attempt failed."""
        there = {p.endpoint for p in attempt.route.placements if p.link is attempt.blamed and p.link is not None}
        members = self.members
        return [*{members[at]: at for at in self._executor.working_positions if members[at].endpoint in there}.values()]

    def release(self, attempt: Attempt | None) -> None:
        """Stop counting the latest attempt in its replicas' load, and release the leases."""
        self.remove_from_load(attempt)
        members, self.members = self.members, ()
        for member in members:
            member.release_lease()

    # Moving an attempt that has not started

    @property
    def chosen_at(self) -> float:
        """When the latest attempt was given its replicas or was last moved, by `perf_counter`."""
        return self._loaded_at

    def can_move(self, pools: Sequence[Any], position: int, companions: Sequence[ReplicaChoice]) -> bool:
        """Return whether nothing ties the latest attempt to a position's replica: no key, held value or other node.

        `companions` are the choices of the execution's other attempts that would move along with this one.
        """
        executor, member = self._executor, self.members[position]
        if position in executor.plan.tied_choices or self.keys.get(position) is not None or member in self._used:
            return False
        if self._pins is None or position in executor.spread:
            return True
        is_pinned = self._pins.of(pools[executor.pool_targets[position]]) is member
        moving = 1 + sum([other.pinned().count(member) for other in companions])
        return is_pinned and self._pins.in_flight[member] == moving and member.endpoint not in self._pins.used

    def avoids(self, member: Replica) -> bool:
        return member in self._avoided

    def move(self, pools: Sequence[Any], position: int, new: Replica) -> None:
        """Put another replica at a position, and take over a lease on it."""
        old = self.members[position]
        self.members = [*self.members[:position], new, *self.members[position + 1 :]]
        self._loaded_at = perf_counter()
        new.endpoint.busy += 1
        old.endpoint.busy -= 1
        if self._pins is not None and position not in self._executor.spread:
            self._pins.move(pools[self._executor.pool_targets[position]], old, new)
        old.release_lease()

    # After a failure

    def stranded(self) -> list[Endpoint]:
        """Return the replicas that have died for good while they may have held some of the execution's state."""
        dead = [
            at
            for at in self._executor.working_positions
            if self.members and self.members[at].endpoint.death is not None
        ]
        return [self.members[position].endpoint for position in dead if self._has_state(position, None)]

    def reconsider_replicas(self, pools: Sequence[Any], attempt: Attempt, *, retrying: bool) -> None:
        """Decide which replicas the next attempt leaves. `retrying` is false if the attempt is only being resent."""
        if not self.members:
            return
        executor, blamed = self._executor, {self.members[position] for position in self._blamed(attempt)}
        if attempt.may_have_run:
            self._used = {*self._used, *self.members}
        self._leaving = {at for at in executor.working_positions if self._leaves(at, attempt, blamed, retrying)}
        for position in self._leaving:
            member = self.members[position]
            self._avoided = {*self._avoided, member}
            if self._pins is not None and position not in executor.spread:
                self._pins.leave(pools[executor.pool_targets[position]], self.keys.get(position), member)

    def _leaves(self, position: int, attempt: Attempt, blamed: Collection[Replica], retrying: bool) -> bool:
        """Return whether the next attempt should choose anew for one position."""
        member = self.members[position]
        endpoint = member.endpoint
        if endpoint.death is not None:
            return retrying or not self._has_state(position, None)
        # A key stays with its replica, even through a restart.
        if self.keys.get(position) is not None:
            return False
        addresses = [p.address for p in attempt.route.placements if p.endpoint is endpoint and p.address]
        # The incarnation has ended, and the execution's state there has ended with it.
        if endpoint.address is None or any(map(endpoint.has_outlived, addresses)):
            return retrying or not self._is_tied(position, None)
        if endpoint.spec.ranks and attempt.may_have_run:  # Only this mesh knows whether its ranks are still in step.
            return False
        return (member in blamed or endpoint.link_in_doubt) and not self._is_tied(position, attempt.failure)

    def _is_tied(self, position: int, failure: Failure | None) -> bool:
        """Return whether the execution has another attempt in flight on a position's replica, or state there."""
        pins = None if position in self._executor.spread else self._pins
        return bool(pins and pins.in_flight[self.members[position]]) or self._has_state(position, failure)

    def _has_state(self, position: int, failure: Failure | None) -> bool:
        """Return whether a node, other than the one that failed, may have left state on a position's replica."""
        executor, member = self._executor, self.members[position]
        if self._pins is not None and position not in executor.spread and member.endpoint in self._pins.used:
            return True
        if member not in self._used:
            return False
        # A spread node neither relies on another node's state nor leaves any for another node.
        shared = [at for at in executor.working_positions if self.members[at] is member and at not in executor.spread]
        plan, positions = executor.plan, () if position in executor.spread else shared
        there = {
            node.id for node in plan.nodes if plan.partitions[node.partition].pool in positions and not node.is_internal
        }
        if len(there) <= 1:
            return False
        # If all the other nodes on the replica are downstream of the failed node, none of them counts as having run.
        return failure is None or failure.node not in there or not there <= plan.downstream([failure.node])
