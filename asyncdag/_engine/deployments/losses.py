"""`Losses`: the placements that one deployment has lost, and what that means for each of its attempts."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Protocol, TypeAlias

from ..._plan.plan import CALLER
from ..._transport import service
from ..._transport.hub import Hub
from ..._wire.failures import Cause, Failure
from .attempt import Attempt, AttemptTable
from .diagnosis import Receipts, examine, still_needs
from .installer import Placement, Program, Route
from .sweeps import Sweeps

RETIRED = Failure(Cause.LINK_LOST, "The plan is being installed anew.")
"""The failure of an unsent attempt whose own actors have not failed. Either its deployment was retired while it was
queued, or its wait for a pool's members has ended. The driver makes another attempt without spending a retry."""

Ends: TypeAlias = frozenset[Placement]
"""The placements at the ends of a link: one if the link is the caller's, and two if it is between actors."""


class DamagedDeployment(Protocol):
    """What `Losses` needs of its `Deployment`, which this module cannot import."""

    hub: Hub
    attempts: AttemptTable
    damaged: bool

    def retire(self) -> None: ...

    def wind_down(self) -> None: ...

    def close(self, failure: Failure) -> None: ...


class Losses:
    """Handles one deployment's lost links and failed placements.

    `lose` retires the deployment and starts a diagnosis on the service loop. When the cause is known, `_examined` fails
    the attempts that still needed the lost placement. The deployment stays open until then.
    """

    def __init__(self, program: Program) -> None:
        self.sweeps = Sweeps()
        self._program = program
        self._examining: dict[Ends, bool] = {}
        """For each link that was lost: whether its diagnosis is still running."""
        self._failures: list[tuple[Ends, Failure]] = []
        """Each known failure, with the placements that a route must include to be affected by it."""

    @property
    def is_examining(self) -> bool:
        return any(self._examining.values())

    def failure_of_queued(self, route: Route) -> Failure | None:
        """Return the failure for the attempts queued on a route of the retired deployment.

        That is the failure that the route has met, or `RETIRED` if it has met none. It is `None` while a diagnosis that
        concerns the route is running, and the attempts then go on waiting.
        """
        if met := [failure for ends, failure in self._failures if ends.issubset(route.placements)]:
            return met[0]
        unknown = any(ends.issubset(route.placements) for ends, examining in self._examining.items() if examining)
        return None if unknown else RETIRED

    def lose(self, deployment: DamagedDeployment, placement: Placement, reporter: Placement) -> None:
        """Handle a lost link to `placement`. The link was the caller's if `reporter` is the same placement.

        Otherwise it was the link from `reporter`, which has sent `PeerLost`.
        """
        ends = frozenset([placement, reporter])
        if ends in self._examining or frozenset([placement]) in self._examining:
            return
        plan, endpoint, address = self._program.plan, placement.endpoint, placement.address
        if address is None:
            deployment.close(Failure.link_lost(plan.partitions[placement.partition].actor))
            return
        if endpoint is None:  # Nothing refers to the actor any more, as when it has left its pool.
            self.fail(deployment, placement, Failure.link_lost(plan.partitions[placement.partition].actor), ends)
            return
        # This must come before any of the executions in flight on the actor is failed.
        endpoint.note_loss(address.incarnation)
        self._examining[ends] = deployment.damaged = endpoint.link_in_doubt = True
        deployment.retire()
        routes = {attempt.route for attempt in deployment.attempts.by_id.values()}
        readers = {edge.target_partition for edge in plan.exits(placement.partition)} - {CALLER} if routes else set()
        witnesses = [
            route.placements[partition] for route in routes if ends.issubset(route.placements) for partition in readers
        ]
        examined = functools.partial(service.post, deployment.hub.loop, self._examined, deployment, placement, ends)
        work = examine(endpoint, address, {witness.port: witness.endpoint for witness in witnesses})
        service.start(work).add_done_callback(examined)

    def _examined(
        self,
        deployment: DamagedDeployment,
        placement: Placement,
        ends: Ends,
        future: concurrent.futures.Future[tuple[Failure, Receipts]],
    ) -> None:
        """When a diagnosis is over: fail the attempts that still needed the lost placement."""
        plan = self._program.plan
        actor, exits = plan.partitions[placement.partition].actor, plan.exits(placement.partition)
        receipts: Receipts = set()
        if future.cancelled():
            failure = Failure.died(actor, "asyncdag was shut down")
        elif future.exception():
            failure = Failure.link_lost(actor)
        else:
            failure, receipts = future.result()
        self._examining[ends] = False
        # Before a mesh cuts its links, it lists the attempts that it may have begun. The others cannot have run.
        if (news := placement.link and placement.link.collapsing) and self._program.can_repeat(placement.partition):
            for attempt in deployment.attempts.by_id.values():
                if not attempt.concluded and ends.issubset(attempt.route.placements):
                    attempt.may_have_run = news.has_begun(placement.port, attempt.id)
        self.fail(deployment, placement, failure, ends, lambda one: still_needs(one, exits, plan.outputs, receipts))

    def fail(
        self,
        deployment: DamagedDeployment,
        lost: Placement,
        failure: Failure,
        ends: Ends | None = None,
        chosen: Callable[[Attempt], bool] = lambda _: True,
    ) -> None:
        """Retire the deployment, and fail each `chosen` attempt whose route has all of `ends`, by default just `lost`.

        An attempt with a late listener leaves its other nodes running, and a sweep finds out when they have ended.
        """
        ends, attempts = ends or frozenset([lost]), deployment.attempts
        deployment.damaged = True
        self._failures.append((ends, failure))
        deployment.retire()
        for attempt in list(attempts.by_id.values()):
            if ends.issubset(attempt.route.placements) and chosen(attempt):
                attempts.fail(attempt, failure, lost.link if len(ends) == 1 else None)
                if attempt.late_listener is not None and not self.sweeps.start(
                    self._program.plan, attempt, lost.partition
                ):
                    attempts.abandon(attempt)
        deployment.wind_down()
