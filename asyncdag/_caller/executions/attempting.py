"""Making the attempts at one plan: choosing their replicas, and handing them to the running loop's deployment."""

from __future__ import annotations

import concurrent.futures
import operator
from asyncio import Event, Future, get_running_loop
from collections.abc import Collection, Mapping, Sequence
from time import perf_counter
from types import MappingProxyType
from typing import Any, cast

from ..._codec.failures import Cause, unreadable
from ..._codec.values import decode
from ..._graph.plans import Plan
from ..._graph.templates import fill
from ..._protocol.addresses import Replicas
from ..._transport import service
from ..deployments.attempts import Attempt
from ..deployments.deployments import RETIRED, InputSource
from ..deployments.endpoints import Targets
from ..deployments.installing import Route
from ..pools.members import Member
from .executors import Executor

_NO_POOLS: Replicas = ()
_slot = operator.attrgetter("slot")
_MAX_NOT_TAKEN = 10
"""An attempt that was not taken costs no retry, but that cannot go on for ever."""


class Attempter:
    executor: Executor
    plan: Plan
    targets: Targets
    number: int
    attempt: Attempt | None
    detailed: bool

    # It pays for setting and testing these only if it is `detailed`.
    replicas: Replicas = ()
    members: Sequence[Member] = ()
    """The replicas of its latest attempt, on each of which it has a claim."""
    given: Mapping[int, Member] = MappingProxyType({})
    """The choices of a replica that are not its own to make."""
    keys: Mapping[int, int | None] = MappingProxyType({})
    """The digests of those that go by a key."""
    avoided: Collection[Member] = ()
    """The replicas on which its nodes have failed."""
    loaded_at = 0.0
    """When its latest attempt began to count against its replicas, if it still does."""
    times_not_taken = 0
    cached_on: tuple[Route, ...] = ()
    """The route of each attempt so far, if their loops keep its outputs."""

    def start_attempt(self, source: InputSource | None, waiter: Future[None] | None = None) -> Attempt:
        executor, attempt_id, replicas = self.executor, self.number, _NO_POOLS
        if self.detailed:
            if executor.pool_targets:
                targets = self.targets
                for index in executor.pool_targets:
                    if (catching_up := targets[index].catching_up) is not None:
                        return _stalled(catching_up, waiter)
                replicas = self._choose_replicas(targets)
            if self.attempt is not None:
                attempt_id = executor.scopes.new_number()
        deployment, loop = executor.latest(), get_running_loop()
        route = None if deployment is None or deployment.loop is not loop else deployment.routes.get(replicas)
        if deployment is None or route is None or not route.clear:
            deployment, route = executor.route(self.targets, replicas, self.members)
        self.deployment = deployment
        waiter = waiter or loop.create_future()
        self.attempt = attempt = Attempt(attempt_id, self.number, route, executor.output_count, waiter)
        if route.clear:
            deployment.send(attempt, source)
        else:
            deployment.submit(attempt, source)
        return attempt

    def _choose_replicas(self, pools: Sequence[Any]) -> Replicas:
        if self.loaded_at:
            self.unload()
        previous, given, keys, executor = self.members, self.given, self.keys, self.executor
        members: list[Member] = []
        self.members = members
        self.loaded_at = perf_counter()
        try:
            for position, index in enumerate(executor.pool_targets):
                if position in given:
                    member = given[position]
                    member.claims += 1
                elif position in executor.twins and (twin := _twin(pools, executor, position, members)):
                    member = twin
                else:
                    before = previous[position] if previous else None
                    member = pools[index].claim(before, self.avoided, keys.get(position) if keys else None)
                members.append(member)
                member.endpoint.busy += 1
        finally:
            for member in previous:
                member.unclaim()
        if not previous:
            for positions in executor.spreads:  # in one order, so that there are few routes
                ordered = sorted([members[position] for position in positions], key=_slot)
                for position, member in zip(positions, ordered, strict=True):
                    members[position] = member
        self.replicas = tuple(map(_slot, members))
        return self.replicas

    def unload(self) -> None:
        """Stop counting the latest attempt against its replicas, and tell their pools how it went."""
        began, self.loaded_at = self.loaded_at, 0.0
        if not began:
            return
        for member in self.members:
            member.endpoint.busy -= 1
        attempt, executor = self.attempt, self.executor
        if attempt is None or not attempt.taken or attempt.route.replicas != self.replicas:
            return
        if attempt.failure is not None or attempt.blamed is not None:
            self._blame(attempt)
            return
        finished = not attempt.cancelled or attempt.returned is not None
        # A wait for an actor to start, or for the caller to read, is not the replica's.
        timed = attempt.dequeued is None and attempt.inbox is None
        slowness = executor.pace.compare(perf_counter() - began) if timed else 0.0
        for position in executor.working:
            member = self.members[position]
            if finished:
                member.router.succeeded(member, self.keys.get(position) if self.keys else None)
            if timed and (finished or slowness > member.pace.mean):  # one that hangs has only cancellations to show
                member.router.took(member, slowness)

    def _blame(self, attempt: Attempt) -> None:
        there = {p.endpoint for p in attempt.route.placements if p.link is attempt.blamed and p.link is not None}
        blamed = {
            self.members[at]: self.keys.get(at) for at in self.executor.working if self.members[at].endpoint in there
        }
        self.avoided = {*self.avoided, *blamed}
        if attempt.failure is None or attempt.failure.cause is Cause.RAISED:  # a fault is dealt with as such
            for member, key in blamed.items():
                member.router.failed(member, key)

    def release_replicas(self) -> None:
        self.unload()
        members, self.members = self.members, ()
        for member in members:
            member.unclaim()

    def result(self, attempt: Attempt) -> Any:
        """Decode what a successful attempt brought."""
        edge = None
        try:
            if attempt.returned is not None:
                return decode(attempt.returned[0])
            if self.executor.one_result:
                return decode(attempt.values[0])
            inlets: list[Sequence[Any]] = []
            for edge in self.plan.outputs:
                value = decode(attempt.values[len(inlets)])
                inlets.append((value,) if len(edge.parts) == 1 else value)
        except Exception as error:
            source = "the node that raised Return" if attempt.returned else (edge or self.plan.outputs[0]).source_name
            raise unreadable(f"The result of {source}", error) from error
        return fill(self.plan.result, inlets)

    def may_go_elsewhere(self, attempt: Attempt) -> bool:
        """Return whether an attempt that failed before it was taken is to be followed by another."""
        assert attempt.failure is not None
        self.times_not_taken += attempt.failure is not RETIRED
        pools = {target for target in self.targets if target.pooled}
        chances = _MAX_NOT_TAKEN + sum(len(pool.replicas) - 1 for pool in pools)
        return attempt.failure.is_fault and self.times_not_taken < chances

    def must_drain(self, attempt: Attempt) -> bool:
        """Return whether a replica is stopping. The one that takes over cannot see when the old calls have ended."""
        faulted = attempt.failure is not None and attempt.failure.is_fault
        return faulted and bool(self.replicas) and attempt.in_flight and not self.deployment.damaged

    def keep_outputs(self, attempt: Attempt) -> None:
        self.cached_on += (attempt.route,)
        self.deployment.caller.retrying.add(self.number)

    def forget_outputs(self) -> None:
        for route in self.cached_on:
            self.deployment.caller.forget(route, self.number)
        self.cached_on = ()

    def abandon(self) -> None:
        attempt = self.attempt
        if attempt is not None and not self.deployment.loop.is_closed():
            if attempt.inbox is not None:
                attempt.inbox.left = True
                attempt.inbox.items.clear()
            self.deployment.abandon(attempt)


def _twin(pools: Sequence[Any], executor: Executor, position: int, chosen: Sequence[Member]) -> Member | None:
    """Claim the replica that an equal pool has chosen. Two pools of the same actors are one, until either changes."""
    earlier = executor.twins[position]
    pool, other = pools[executor.pool_targets[position]], pools[executor.pool_targets[earlier]]
    twin: Member | None = pool.claim_same(chosen[earlier]) if pool.is_like(other) else None
    return twin


def _stalled(catching_up: concurrent.futures.Future[None], waiter: Future[None] | None) -> Attempt:
    """Return an attempt that has no route, and that turns out not to have been taken once a pool has caught up."""
    loop = get_running_loop()
    attempt = Attempt(0, 0, cast(Route, None), 0, waiter or loop.create_future())
    attempt.dequeued = dequeued = Event()

    def conclude() -> None:
        attempt.conclude(RETIRED)
        dequeued.set()

    catching_up.add_done_callback(lambda _: service.post(loop, conclude))
    return attempt
