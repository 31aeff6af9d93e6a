"""An executor is a plan that this process can execute: a graph's, or a direct call's."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import weakref
from asyncio import get_running_loop
from collections.abc import Callable, Iterable, Sequence

from ..._actor.limits import UNLIMITED, Limiter
from ..._actor.packing import packer
from ..._actor.propagation import Propagation
from ..._codec.failures import Failure
from ..._errors import OverloadedError
from ..._graph.plans import Plan
from ..._graph.retries import Policy
from ..._graph.templates import Slot
from ..._observe.observers import Meter, Observers
from ..._observe.timelines import Piece, Pieces
from ..._parts import parts
from ..._protocol.addresses import Replicas
from ..._routing.outliers import Pace
from ..._transport import service
from ..._transport.hubs import current_hub
from ..._weak import WeakTable
from ..deployments.deployments import Deployment
from ..deployments.endpoints import Callee, Endpoint, Targets
from ..deployments.installing import GraphIdentity, Program, Route
from ..pools.members import Member
from .scopes import Scopes


def check_alive(endpoints: Iterable[Endpoint]) -> None:
    for endpoint in endpoints:
        if endpoint.death is not None:
            raise endpoint.death.error()


class Executor:
    """It holds no actor, so that a direct call's executor can be kept. Each execution is given its targets."""

    def __init__(
        self,
        plan: Plan,
        policy: Policy,
        *,
        direct: bool = False,
        max_in_flight: int = UNLIMITED,
        within: GraphIdentity | None = None,
    ) -> None:
        self.plan = plan
        self.keeps = policy.retries > 0
        self.program = Program(plan, direct=direct, keeps=self.keeps, within=within)
        self.policy = policy
        self.max_in_flight = max_in_flight
        self.admission = Limiter(max_in_flight)
        self.unadmitted: dict[int, str] = {}
        """What each execution is waiting for, if it has yet to make an attempt."""
        self.entering = 0
        """How many executions of a sequential graph wait to get in line for a place."""
        self.backing_off: set[asyncio.Future[None]] = set()
        self.draining = False
        self.drained: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.meter: Meter | None = None
        self.trace = 0
        self.pack = packer(plan.feeds, f"An argument of {plan.name}")
        self.output_count = len(plan.outputs)
        self.one_result = isinstance(plan.result, Slot) and len(plan.outputs[0].parts) == 1
        """Whether the result is just what its first output brings."""
        pools = {site.pool: site.target for site in plan.sites if site.pool is not None and site.target is not None}
        self.pool_targets = [pools[pool] for pool in sorted(pools)]
        """Which of the targets are pools."""
        working = {plan.sites[node.site].pool for node in plan.nodes if not node.is_internal}
        self.working = [position for position in range(len(pools)) if position in working]
        """The choices of a replica that run users' methods."""
        self.pace = Pace()
        self.twins = plan.twins
        self.spreads = [positions for positions in plan.spreads if len(positions) > 1]
        self.detailed = self.keeps or bool(pools) or plan.sequential
        """Whether its executions need more than their arguments, wherever they are begun."""
        self.scopes, self.propagation, self.observers = parts[Scopes], parts[Propagation], parts[Observers]
        # Weakly, so that a loop which is dropped can take its deployments with it.
        self._current: dict[int, weakref.ref[Deployment]] = {}
        """By the id of the loop."""
        self.latest: Callable[[], Deployment | None] = lambda: None
        """Returns the one that `route` last chose."""
        self._deployments: WeakTable[int, Deployment] = WeakTable()

    @property
    def closed(self) -> bool:
        return self.program.closed

    def check_open(self) -> None:
        if self.closed:
            raise Failure.closed(self.plan.name).error()

    @property
    def waiting(self) -> int:
        return self.admission.queued + self.entering

    def check_room(self) -> None:
        """Raise if a new execution, which has no place yet, is not to wait for one."""
        if self.draining:
            raise Failure.closed(self.plan.name).error()
        limit = self.policy.max_waiting
        if limit is not None and self.waiting >= limit + max(self.admission.free, 0):
            self.check_open()
            raise OverloadedError(
                f"The graph {self.plan.name} has {self.max_in_flight:,} executions in flight and {limit:,} waiting, "
                "which are its limits. Try again later."
            )

    def drain(self) -> None:
        """Resolve `drained` when the executions that have a place, or wait for one, have ended."""
        self.admission.when_idle(self.max_in_flight, functools.partial(service.resolve, self.drained, None))

    def deployments(self) -> list[Deployment]:
        return self._deployments.snapshot()

    # What there is to inspect

    def outline(self) -> Plan:
        return self.plan

    def named(self, targets: Targets) -> list[tuple[str, Callee]]:
        """Return the actors and pools, with their names."""
        return [(site.actor, targets[site.target]) for site in self.plan.sites if site.target is not None]

    def members(self) -> list[Executor]:
        """Return the executors that make its attempts."""
        return [self]

    def begun(self) -> dict[int, str]:
        """Return the state of each execution that can be in flight without an attempt."""
        return {}

    def take_pieces(self) -> Pieces:
        """Return what the spans of the trace that has just ended refer to."""
        piece = Piece(self.plan)
        return lambda _: piece

    # Deployments

    def route(self, targets: Targets, replicas: Replicas, members: Sequence[Member]) -> tuple[Deployment, Route]:
        """Return the running loop's deployment, and its route to these replicas, which may not be ready yet."""
        reference = self._current.get(id(get_running_loop()))
        deployment = reference() if reference else None
        if deployment is None or deployment.retired:
            deployment = None
        elif replicas in deployment.routes:
            self.latest = weakref.ref(deployment)
            return deployment, deployment.routes[replicas]
        self.check_open()
        chosen = {index: member.endpoint for index, member in zip(self.pool_targets, members, strict=True)}
        endpoints = [chosen.get(index) or target.replicas[0] for index, target in enumerate(targets)]
        if not self.plan.sequential:  # whose attempts are made on a thread that must not unpickle the cause
            check_alive(endpoints)
        deployment = deployment or self._deploy()
        return deployment, deployment.add_route(replicas, endpoints)

    def _deploy(self) -> Deployment:
        deployment = Deployment(self.program, current_hub())
        current, key = self._current, id(deployment.loop)
        self._deployments[deployment.port] = deployment
        current[key] = weakref.ref(deployment, lambda dead: current.get(key) is dead and current.pop(key, None))
        if self.closed:  # by another thread, which may have missed this one
            deployment.close(Failure.closed(self.plan.name))
            self.check_open()
        return deployment

    def close(self, here: asyncio.AbstractEventLoop | None = None) -> None:
        """From any thread or finaliser. The deployments of the loop `here`, which must be running, close at once."""
        self.program.close()
        self.plan = self.program.plan
        failure = Failure.closed(self.plan.name)
        for deployment in self.deployments():
            deployment.retired = True
            deployment.installer.stop()
            if deployment.loop is here:
                deployment.close(failure)
            else:
                service.post(deployment.loop, deployment.close, failure)
        for sleeper in list(self.backing_off):
            service.post(sleeper.get_loop(), service.wake, sleeper)
        service.resolve(self.drained, None)
        # A paused stream keeps its place, so those that wait for one are let in, to find the graph closed.
        if self.admission.free <= 0:
            service.post(service.loop(), self.admission.lift)
