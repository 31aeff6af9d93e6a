"""Making the attempts at one plan: choosing their replicas, and handing them to the running loop's deployment."""

from __future__ import annotations

from asyncio import Future, get_running_loop
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from ..._codec.failures import unreadable
from ..._codec.values import decode
from ..._graph.plans import Plan
from ..._graph.templates import fill
from ..._protocol.addresses import Replicas
from ..deployments.attempts import Attempt
from ..deployments.deployments import RETIRED, InputSource
from ..deployments.endpoints import Endpoint, Targets
from ..deployments.installing import Route
from .executors import Executor

_NO_POOLS: Replicas = ()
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
    given: Mapping[int, int] = MappingProxyType({})
    """The choices of a replica that are not its own to make."""
    times_not_taken = 0
    busy: Sequence[Endpoint] = ()
    """The replicas that it is counted on."""
    cached_on: tuple[Route, ...] = ()
    """The route of each attempt so far, if their loops keep its outputs."""

    def start_attempt(self, source: InputSource | None, waiter: Future[None] | None = None) -> Attempt:
        executor, attempt_id, replicas = self.executor, self.number, _NO_POOLS
        if self.detailed:
            if executor.pool_targets:
                replicas = self._choose_replicas()
            if self.attempt is not None:
                attempt_id = executor.scopes.new_number()
        deployment, loop = executor.latest(), get_running_loop()
        route = None if deployment is None or deployment.loop is not loop else deployment.routes.get(replicas)
        if deployment is None or route is None or not route.clear:
            deployment, route = executor.route(self.targets, replicas)
        self.deployment = deployment
        waiter = waiter or loop.create_future()
        self.attempt = attempt = Attempt(attempt_id, self.number, route, executor.output_count, waiter)
        if route.clear:
            deployment.send(attempt, source)
        else:
            deployment.submit(attempt, source)
        return attempt

    def _choose_replicas(self) -> Replicas:
        if self.busy:
            self.release_replicas()
        previous, given, targets = self.replicas, self.given, self.targets
        choices: list[int] = []
        self.busy = busy = []
        for position, index in enumerate(self.executor.pool_targets):
            if position in given:
                choices.append(given[position])
                continue
            pool = targets[index]
            choices.append(choice := pool.pick(previous[position] if previous else None))
            busy.append(replica := pool.replicas[choice])
            replica.busy += 1
        if not previous:
            for positions in self.executor.spreads:  # in one order, so that there are few routes
                for position, choice in zip(positions, sorted([choices[at] for at in positions]), strict=True):
                    choices[position] = choice
        self.replicas = tuple(choices)
        return self.replicas

    def release_replicas(self) -> None:
        busy, self.busy = self.busy, ()
        for replica in busy:
            replica.busy -= 1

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
