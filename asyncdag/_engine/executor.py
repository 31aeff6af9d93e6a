"""`Executor`: a plan that this process can execute, for a graph or for the direct calls of one method."""

from __future__ import annotations

import asyncio
import weakref
from asyncio import get_running_loop
from collections.abc import Callable, Sequence

from .._observe.meters import GraphMeter
from .._observe.observers import Observers
from .._observe.timelines import Subgraph, Subgraphs
from .._parts import parts
from .._plan.plan import Plan
from .._plan.templates import InletPart
from .._runtime.pace import Pace
from .._runtime.packer import packer
from .._runtime.propagation import Propagation
from .._transport import service
from .._transport.hub import current_hub
from .._weak import WeakTable
from .._wire.addresses import Replicas
from .._wire.failures import Failure
from .admission import NO_LIMITS, Admission, Limits
from .deployments.deployment import Deployment
from .deployments.endpoint import Callee, Targets
from .deployments.installer import GraphIdentity, Program, Route
from .recovery import RetryPolicy
from .replicas import Replica
from .scopes import Scopes
from .stalls import Stalls


class Executor:
    """What all the executions of one plan share: the retry policy, the admission limits and the deployments.

    An executor refers to no actor, so a cached executor for direct calls keeps no actor alive. Each execution is given
    its *targets* instead: the actors and pools that `Partition.target` indexes.

    An attempt chooses one replica for each *position*. A plan has a position for each group of nodes on a pool that
    share a replica, and `Partition.pool` is the position of a partition.
    """

    def __init__(
        self,
        plan: Plan,
        policy: RetryPolicy,
        limits: Limits = NO_LIMITS,
        *,
        callee: str | None = None,
        within: GraphIdentity | None = None,
    ) -> None:
        """Prepare a plan for installation.

        For a direct call, `callee` is the alias of the target. For a subgraph, `within` is the enclosing graph.
        """
        self.plan = plan
        self.caches_outputs = policy.retries > 0
        """Whether the actors' loops cache their nodes' outputs for later attempts: true if there are retries."""
        self.program = Program(plan, direct=callee is not None, caches_outputs=self.caches_outputs, within=within)
        self.policy = policy
        self.admission = Admission(plan.name, limits)
        self.target_name = plan.name if callee is None else f"{callee} {plan.name}"
        """The name under which a node counts the executions of this plan that it starts, to derive their step ids."""
        self.stalls = Stalls()
        """The attempts that are waiting for a pool to have a replica."""
        self.meter: GraphMeter | None = None
        self.trace = 0
        """The id of the `Graph.trace` that is recording, or 0."""
        self.pack = packer(plan.feeds, f"An argument of {plan.name}")
        """Encodes an execution's arguments as one payload for each of the plan's feeds."""
        self.output_count = len(plan.outputs)
        self.one_result = isinstance(plan.result, InletPart) and len(plan.outputs[0].parts) == 1
        """Whether the result is simply the value of the first output edge, with no structure to build around it."""
        pools = {
            partition.pool: partition.target
            for partition in plan.partitions
            if partition.pool is not None and partition.target is not None
        }
        self.pool_targets = [pools[pool] for pool in sorted(pools)]
        """By position: the index of its pool among the targets."""
        working = {plan.partitions[node.partition].pool for node in plan.nodes if not node.is_internal}
        self.working_positions = dict.fromkeys([position for position in range(len(pools)) if position in working])
        """The positions that run users' methods, and not only internal nodes. The dict serves as an ordered set."""
        self.pace = Pace()
        """How long this plan's attempts usually take. A replica's slowness is measured against this."""
        self.twins = plan.twins
        self.spread = frozenset().union(*plan.spreads)
        """The positions of all the spread nodes."""
        self.spreads = [positions for positions in plan.spreads if len(positions) > 1]
        """For each pool with several spread positions: those positions, which are interchangeable."""
        self.scopes, self.propagation, self.observers = parts[Scopes], parts[Propagation], parts[Observers]
        # Deployments are held weakly, so that a loop which is dropped takes its deployments with it.
        self._current: dict[int, weakref.ref[Deployment]] = {}
        """By the `id` of a caller loop: the deployment that the loop's new attempts use."""
        self.latest: Callable[[], Deployment | None] = lambda: None
        """Returns the deployment in which `route` last found an existing route. `Runner.start` tries that one first."""
        self._deployments: WeakTable[int, Deployment] = WeakTable()
        """By port: every deployment, including the retired ones that are still finishing attempts."""

    @property
    def closed(self) -> bool:
        return self.program.closed

    def check_open(self) -> None:
        if self.closed:
            raise Failure.closed(self.plan.name).error()

    def deployments(self) -> list[Deployment]:
        return self._deployments.snapshot()

    # Inspection. `DynamicExecutor` overrides these methods.

    def outline(self) -> Plan:
        """Return the plan that pictures and statistics of the graph show."""
        return self.plan

    def named(self, targets: Targets) -> list[tuple[str, Callee]]:
        """Return the actor or pool of each partition, with its name in the plan."""
        return [
            (partition.actor, targets[partition.target])
            for partition in self.plan.partitions
            if partition.target is not None
        ]

    def members(self) -> list[Executor]:
        """Return the executors that make this graph's attempts. A graph that awaits has one for each subgraph shape."""
        return [self]

    def begun(self) -> dict[int, str]:
        """By execution number: the state of each execution that can be in flight without an attempt."""
        return {}

    def take_subgraphs(self) -> Subgraphs:
        """When a trace has ended: return a function that finds the subgraph to which one of its spans refers."""
        subgraph = Subgraph(self.plan)
        return lambda _: subgraph

    # Deployments

    def route(
        self, targets: Targets, replicas: Replicas, members: Sequence[Replica]
    ) -> tuple[Deployment, Route] | Failure:
        """Return the running loop's deployment and its route to the chosen replicas, making either if need be.

        `replicas` are the wire ids of `members`. The route may not be ready yet. If a new route would need an actor
        that is known to be dead, return that actor's death instead.
        """
        reference = self._current.get(id(get_running_loop()))
        deployment = reference() if reference else None
        if deployment is None or deployment.retired:
            deployment = None
        elif replicas in deployment.routes:
            self.latest = weakref.ref(deployment)
            return deployment, deployment.routes[replicas]
        self.check_open()
        endpoints = {
            number: targets[partition.target].replicas[0]
            if partition.pool is None
            else members[partition.pool].endpoint
            for number, partition in enumerate(self.plan.partitions)
            if partition.target is not None
        }
        if death := next((endpoint.death for endpoint in endpoints.values() if endpoint.death), None):
            return death
        deployment = deployment or self._deploy()
        return deployment, deployment.add_route(replicas, endpoints)

    def _deploy(self) -> Deployment:
        deployment = Deployment(self.program, current_hub())
        current, key = self._current, id(deployment.loop)
        self._deployments[deployment.port] = deployment
        current[key] = weakref.ref(deployment, lambda dead: current.get(key) is dead and current.pop(key, None))
        if self.closed:  # Another thread has just closed the graph, and may have missed this deployment.
            deployment.close(Failure.closed(self.plan.name))
            self.check_open()
        return deployment

    def close(self, here: asyncio.AbstractEventLoop | None = None) -> None:
        """Fail the executions in flight, and close every deployment. Any thread or finaliser may call this.

        `here` is the running loop, if there is one. Its deployments close at once, and the others close soon, each on
        its own loop.
        """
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
        self.admission.close()
        self.stalls.end_all()
