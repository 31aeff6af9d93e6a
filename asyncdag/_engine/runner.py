"""`Runner`, which makes the attempts at one plan on behalf of any driver."""

from __future__ import annotations

import functools
from asyncio import AbstractEventLoop
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from .._plan.templates import fill
from .._transport import service
from .._wire.addresses import Replicas
from .._wire.failures import Cause, Failure, unreadable
from .._wire.values import decode
from .deployments.attempt import Attempt
from .deployments.deployment import Deployment, InputSource
from .deployments.endpoint import Callee, Endpoint, Targets
from .deployments.installer import Route
from .deployments.losses import RETIRED
from .executor import Executor
from .rebalancer import Rebalancer
from .recovery import Crash, FailureReport
from .replica_choice import ReplicaChoice
from .replicas import NoReplica, Pins, ReplicaSet
from .retry_budget import RetryBudget
from .stalls import NO_ROUTE

_NO_POOLS: Replicas = ()
_MAX_RESENDS = 10
"""Resending an attempt costs no retry, so it needs a limit of its own. Each spare replica allows one resend more."""


class History:
    """What a runner remembers of its earlier attempts. It exists only if there are retries, or after a failure."""

    __slots__ = ("cached_on", "generation", "resends", "round", "sent", "sent_at")

    def __init__(self) -> None:
        self.sent = self.resends = 0
        """How many attempts `note_sent` has recorded, and how many failed before any node had run. The second
        count leaves out `RETIRED` failures."""
        self.generation = 0
        """As `AttemptContext.generation`: incrementing it makes the outputs that the loops have cached out of date."""
        self.cached_on: tuple[Route, ...] = ()
        """The routes whose loops have cached outputs for this runner."""
        self.round = 0
        """The value of `RetryBudget.round` when the latest attempt was sent."""
        self.sent_at = 0.0
        """When the latest attempt was sent, by `perf_counter`."""


class Runner:
    """Makes the attempts at one plan: for a fixed execution, for one subgraph, or for one mesh call.

    `start` chooses the replicas of an attempt and hands it to the running loop's deployment. The driver waits for the
    outcome. After a success it calls `result`. After a failure it gets a verdict on the `failure_report`, and may call
    `reconsider_replicas` and then `start` again. It calls `close` at the end.
    """

    __slots__ = (
        "attempt",
        "choice",
        "deployment",
        "executor",
        "history",
        "number",
        "pins",
        "plan",
        "stalled_by",
        "targets",
    )

    deployment: Deployment
    """The deployment of the latest attempt that had a route."""

    def __init__(self, executor: Executor, targets: Targets, number: int = 0, pins: Pins | None = None) -> None:
        self.executor = executor
        self.plan = executor.plan  # Closing the graph replaces `executor.plan` with one that has no constants.
        self.targets = targets
        self.number = number
        """The id of the first attempt, under which loops cache outputs. By default it is the execution's number."""
        self.attempt: Attempt | None = None
        """The latest attempt."""
        self.pins = pins
        self.choice = ReplicaChoice(executor, pins) if executor.pool_targets else None
        self.history = History() if executor.caches_outputs else None
        self.stalled_by: ReplicaSet | None = None
        """The pool that had no replica for the latest attempt, which is then only a stand-in."""

    def switch(self, executor: Executor, targets: Targets, pins: Pins | None) -> None:
        """Make the next attempts at another plan of the same nodes."""
        self._end_stall()
        self.executor, self.plan, self.targets, self.pins = executor, executor.plan, targets, pins
        if self.choice is not None:
            self.choice.switch(executor)
        self.choice = (self.choice or ReplicaChoice(executor, pins)) if executor.pool_targets else None

    def start(
        self, source: InputSource | None, execution: int, waiter: service.Waiter, loop: AbstractEventLoop
    ) -> Attempt:
        """Make an attempt, which is sent as soon as its route is open, and return it without waiting.

        Args:
            source: Supplies the inputs at the moment of sending. With `None`, nothing is sent, and the attempt
                concludes once its route is open.
            execution: The execution's number.
            waiter: Is woken when the attempt concludes, which may be before this returns, or when its stream begins.
            loop: The running loop. The drivers have it already, and on Python 3.11 asking for it is a system call.
        """
        executor, replicas = self.executor, _NO_POOLS
        if self.choice is not None:
            if self.stalled_by is not None:
                self._end_stall()
            try:
                replicas = self.choice.make(self.targets)
            except NoReplica as none:
                return self._stall(none.pool, execution, waiter, loop)
        if self.pins is not None and (lost := self._lost_state()):
            return self._refuse(lost[0].death or Failure.died(lost[0].spec.name), execution, waiter)
        deployment = executor.latest()
        route = None if deployment is None or deployment.loop is not loop else deployment.routes.get(replicas)
        if deployment is None or route is None or not route.known_open:
            found = executor.route(self.targets, replicas, self.choice.members if self.choice else ())
            if isinstance(found, Failure):
                return self._refuse(found, execution, waiter)
            deployment, route = found
        attempt = self.make_attempt(deployment, route, execution, waiter)
        if self.choice is not None:
            if deployment.rebalancer is None:
                deployment.rebalancer = Rebalancer(deployment)
            deployment.rebalancer.watch(self.choice, self, source)
        if route.known_open:
            deployment.send(attempt, source)
        else:
            deployment.submit(attempt, source)
        return attempt

    def make_attempt(self, deployment: Deployment, route: Route, execution: int, waiter: service.Waiter) -> Attempt:
        """Return the next attempt, on a route that has been chosen, without sending it."""
        self.number = number = self.number or execution
        attempt_id = number if self.attempt is None else self.executor.scopes.new_number()
        self.deployment = deployment
        self.attempt = Attempt(attempt_id, execution, route, self.executor.output_count, waiter)
        return self.attempt

    def _refuse(self, failure: Failure, execution: int, waiter: service.Waiter) -> Attempt:
        """Return an attempt that has failed before it had a route."""
        self.attempt = attempt = Attempt(0, execution, NO_ROUTE, 0, waiter)
        attempt.conclude(failure)
        return attempt

    def _stall(self, pool: ReplicaSet, execution: int, waiter: service.Waiter, loop: AbstractEventLoop) -> Attempt:
        """Return a stand-in attempt that waits until a pool has a replica, or one that has failed if it never will."""
        self.executor.check_open()
        if (failure := pool.failure) is not None:
            return self._refuse(failure, execution, waiter)
        self.attempt = attempt = Attempt(0, execution, NO_ROUTE, 0, waiter)
        self.stalled_by = pool
        self.executor.stalls.add(attempt, loop)
        pool.stalls.add(attempt, loop)
        # Another thread may just have ended the stalls of either.
        pool.review_stalls()
        if self.executor.closed:
            self.executor.stalls.end_all()
        return attempt

    def _end_stall(self) -> None:
        if self.stalled_by is not None and self.attempt is not None:
            self.executor.stalls.discard(self.attempt)
            self.stalled_by.stalls.discard(self.attempt)
            self.stalled_by = None

    def note_move(self, route: Route) -> None:
        """Record that the latest attempt, which has been sent, goes on along another route."""
        if self.history is not None and self.history.cached_on:
            self.history.cached_on += (route,)

    def _needed(self) -> set[Callee]:
        """Return the actors and pools that run users' nodes of the plan."""
        partitions = {self.plan.partitions[node.partition].target for node in self.plan.nodes if not node.is_internal}
        return {self.targets[index] for index in partitions if index is not None}

    def _tied(self, pins: Pins) -> list[Endpoint]:
        """Return the actors on which this runner's nodes share state with the execution's other runners."""
        tied = [member.endpoint for member in self.choice.pinned()] if self.choice else []
        return tied + [one for one in self._needed() if isinstance(one, Endpoint)] if pins.with_actors else tied

    def _lost_state(self) -> list[Endpoint]:
        """Return the tied actors that have died or restarted since the execution left state on them."""
        pins = self.pins
        return [endpoint for endpoint in self._tied(pins) if pins.has_lost(endpoint)] if pins and pins.used else []

    def note_sent(self, attempt: Attempt, budget: RetryBudget | None) -> History:
        """Record that an attempt with retries is being sent, so that its loops cache their outputs until `close`."""
        history = self.history
        assert history is not None
        history.cached_on += (attempt.route,)
        self.deployment.caller.retrying.add(self.number)
        history.sent += 1
        history.sent_at = perf_counter()
        if budget is not None:
            history.round = budget.round
            if budget.suspect is not None:
                budget.suspect.note_sent()
        return history

    def result(self, attempt: Attempt) -> Any:
        """Decode the result of a successful attempt: the value of a `Return`, or else the plan's outputs."""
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

    # After a failure

    def failure_report(self, attempt: Attempt, *, delivered: bool = False) -> FailureReport:
        """Describe a failed attempt for `decide`. `delivered` says whether the caller has had an item of its stream."""
        failure, history = attempt.failure, self.history or History()
        assert failure is not None
        self.history = history
        self.remove_from_load()
        if _is_stand_in(attempt):
            return FailureReport(failure, needs_retry=False, delivered=delivered, round=history.round)
        needed = self._needed()
        dead = [death for target in needed if (death := target.failure)]
        if dead and failure is RETIRED:
            failure = dead[0]
        failure_report = FailureReport(failure, hopeless=bool(dead), delivered=delivered, round=history.round)
        if attempt.may_have_run:
            ended = {
                placement.ended_incarnation: placement.endpoint
                for placement in attempt.route.placements
                if placement.ended_incarnation
            }
            crashes = [
                describe_crash(one, incarnation, attempt.execution, history)
                for incarnation, one in ended.items()
                if one
            ]
            crash = next(filter(None, crashes), None) if failure.cause is Cause.DIED else None
            return failure_report._replace(incarnations=ended.keys(), crash=crash)
        # Nothing of the attempt has run, so it can usually be resent without spending a retry.
        history.resends += failure is not RETIRED
        if history.resends >= _MAX_RESENDS + sum(len(target.replicas[1:]) for target in needed):
            failure_report = failure_report._replace(hopeless=True)
        if lost := self._lost_state():
            incarnations = {self.pins.used[one]: one for one in lost} if self.pins else {}
        else:
            incarnations = {one.last_incarnation: one for one in self.choice.stranded()} if self.choice else {}
        # If the execution's state has died with an actor, though, going on without that state needs a retry.
        for incarnation, endpoint in incarnations.items():
            crash = describe_crash(endpoint, incarnation, attempt.execution, history)
            death = endpoint.death or Failure.died(endpoint.spec.name)
            return failure_report._replace(failure=death, incarnations=incarnations.keys(), crash=crash)
        return failure_report._replace(needs_retry=False)

    def reconsider_replicas(self, attempt: Attempt, *, retrying: bool) -> None:
        """Decide which of an attempt's replicas the next attempt leaves. `retrying` is false for a mere resend."""
        if retrying and self.pins is not None:
            # The retry pays for the lost state, so the next attempt may go on without it.
            for endpoint in set(self._lost_state()):  # One replica may be at several positions.
                del self.pins.used[endpoint]
        if self.choice is not None and not _is_stand_in(attempt):
            self.remove_from_load()
            self.choice.reconsider_replicas(self.targets, attempt, retrying=retrying)

    def remove_from_load(self) -> None:
        """Stop counting the latest attempt in its replicas' load."""
        if self.choice is not None:
            self.choice.remove_from_load(self.attempt)

    def must_drain(self, attempt: Attempt) -> bool:
        """Return whether the next attempt has to wait until this one has drained.

        That is so if the attempt failed because a replica is stopping. The replica that takes over cannot see when the
        old calls have ended, so the caller waits for them. A damaged deployment's attempts may never drain.
        """
        faulted = attempt.failure is not None and attempt.failure.is_fault
        return faulted and bool(attempt.route.replicas) and attempt.in_flight and not self.deployment.damaged

    async def drain(self, attempt: Attempt) -> None:
        if self.must_drain(attempt):
            drained = self.deployment.loop.create_future()
            attempt.when_drained(functools.partial(service.wake, drained))
            await drained

    # Ending. Each of these methods is idempotent, because a signal handler can raise in the middle of one.

    def abandon(self, *, keep_items: bool = False) -> None:
        """Cancel what is left of the latest attempt. Its stream's unread items are dropped, unless `keep_items`."""
        attempt = self.attempt
        self._end_stall()
        if attempt is not None and attempt.route is not NO_ROUTE and not self.deployment.loop.is_closed():
            if attempt.inbox is not None and not keep_items:
                attempt.inbox.left = True
                attempt.inbox.items.clear()
            self.deployment.abandon(attempt)

    def release(self) -> None:
        """Release the leases, and record in the execution's pins where the attempt's nodes may have left state."""
        attempt, pins = self.attempt, self.pins
        if pins is not None and attempt is not None and attempt.may_have_run:
            for endpoint in self._tied(pins):
                if endpoint not in pins.used:
                    for placement in attempt.route.placements:
                        if placement.endpoint is endpoint and placement.address is not None:
                            pins.used[endpoint] = placement.address.incarnation
        if self.choice is not None:
            self.choice.release(attempt)

    def close(self) -> None:
        """Release the leases, and tell the loops to drop their cached outputs."""
        if self.choice is not None:
            self.choice.release(self.attempt)
        if self.history is not None:
            for route in self.history.cached_on:
                self.deployment.caller.forget(route, self.number)
            self.history.cached_on = ()


def _is_stand_in(attempt: Attempt) -> bool:
    """Return whether an attempt did nothing but wait for a pool, and that wait is over."""
    return attempt.failure is RETIRED and attempt.route is NO_ROUTE


def describe_crash(endpoint: Endpoint, incarnation: str, execution: int, history: History | None) -> Crash | None:
    """Describe the end of an incarnation as one execution sees it, or return `None` if no execution is suspected.

    If this execution had no attempt in flight on the actor, but only a value or some state, the result is a `Crash`
    only if an execution with retries was in flight there. Only such an execution runs again, and so can be a suspect.
    """
    there = endpoint.in_flight_at_loss.get(incarnation, {})
    if execution not in there and not any(there.values()):
        return None
    age = perf_counter() - history.sent_at if history and execution in there else None
    is_final = endpoint.death is not None or not endpoint.spec.restarts
    return Crash(endpoint.spec.name, len(there) > (execution in there), age, is_final)
