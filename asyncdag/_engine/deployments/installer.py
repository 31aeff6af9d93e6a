"""`Installer`, which installs a plan's partitions on actors, and the `Program`, `Placement` and `Route` that it uses.

A partition is installed on a replica once, when an attempt first chooses that replica. The attempt's choice of replicas
travels in its messages, so the cost of installing grows with the sum of the pools' sizes, and not with their product.
"""

from __future__ import annotations

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Collection, Mapping
from typing import Protocol

from ..._plan.plan import GRAPH_IDS, Plan
from ..._plan.templates import Constant
from ..._runtime.edges import Edges, Outlet
from ..._transport import service
from ..._transport.hub import Hub
from ..._transport.link import Link
from ..._wire.addresses import CALLER_LOOP_PORT, LOOP_PORT, Address, LoopAddress, Replicas
from ..._wire.credit import EDGE_WINDOW, SendWindow
from ..._wire.failures import Failure
from ..._wire.messages import Connect, Install
from ..._wire.values import encode
from .endpoint import Endpoint

_MAX_ROUTES = 4096
"""At this many routes, those with no queue are pruned. A route only refers to placements, so making it again sends no
message."""


class GraphIdentity(Protocol):
    """The graph to which a program belongs, as the actors know it."""

    id: int
    owner: str
    """The process that starts the graph's executions."""

    @property
    def closed(self) -> bool: ...


class Program:
    """A plan in the form in which it is installed: each partition's part is encoded once, for all deployments."""

    def __init__(self, plan: Plan, *, direct: bool, caches_outputs: bool, within: GraphIdentity | None = None) -> None:
        """`direct` marks the plan of a direct call. The program of a subgraph is `within` that of the whole graph."""
        self.id = secrets.randbelow(GRAPH_IDS)
        self.owner = service.PROCESS
        self.plan = plan
        self.waits_for_ready = not direct and (within is None or len(plan.partitions) > 1)
        """Whether attempts wait for each partition to answer `Install` with `Ready`. If not, there is only one
        partition, and attempts simply follow `Install` down the same link."""
        self._within = within
        self.caches_outputs = caches_outputs
        """Whether the loops cache their nodes' outputs for retries."""
        self.closed = False
        self.partition_plans = [encode(partition_plan, True) for partition_plan in plan.partition_plans(caches_outputs)]

    @property
    def graph(self) -> GraphIdentity:
        return self._within or self

    def can_repeat(self, partition: int) -> bool:
        """Return whether it is safe to resend an attempt that this partition has not begun.

        It is safe if the graph has retries, so that its nodes may run again, or if no other node can have started.
        """
        return self.caches_outputs or self.plan.starts_only_at(partition)

    def close(self) -> None:
        """Drop the plan's constants, which may be large or may keep other objects alive."""
        self.closed = True
        nodes = tuple(node._replace(method=node.name, args=(), kwargs={}) for node in self.plan.nodes)
        self.plan = dataclasses.replace(self.plan, nodes=nodes, result=Constant(None))
        self.partition_plans = [None] * len(self.partition_plans)


class Placement:
    """One partition of the plan, on one actor. A partition that the caller runs itself has no endpoint."""

    def __init__(self, partition: int, group: str | None, port: int, endpoint: Endpoint | None) -> None:
        self.partition = partition
        self.group = group
        self.port = port
        self.link: Link | None = None
        """The caller's link to the partition's loop, once the actor has been reached."""
        # The reference is weak, because a deployment is kept for later calls and must not keep their actors alive.
        self._endpoint = endpoint and weakref.ref(endpoint)

    @property
    def endpoint(self) -> Endpoint | None:
        return self._endpoint() if self._endpoint else None

    @property
    def address(self) -> Address | None:
        return self.link.address if self.link else None

    @property
    def ended_incarnation(self) -> str:
        """The incarnation on which the partition was installed if that is known to have ended, or else empty."""
        address, endpoint = self.address, self.endpoint
        return address.incarnation if address and endpoint and endpoint.has_outlived(address) else ""


class Route:
    """The placements that one choice of replicas uses."""

    def __init__(self, replicas: Replicas, placements: list[Placement]) -> None:
        self.replicas = replicas
        self.placements = placements
        """By partition."""
        self.installed = False
        """Whether the placements are installed and connected."""
        self.ready = False
        """Whether the route is installed, and the deployment has not been retired."""
        self.known_open = False
        """Whether the route is known to be open with no attempt queued, so that `Runner.start` can skip the checks.
        Anything that could make this untrue must reset it."""
        self.feeds: list[Outlet] = []
        """The outlet of each edge from the caller."""
        self.abandoned = SendWindow(EDGE_WINDOW)
        """Counts the cancelled attempts that have not drained. Each still has messages in transit, so too many of them
        close the route."""
        self.queued = 0
        """How many attempts are waiting for this route in the `LaunchQueue`."""
        self.unlinked = set(placements)
        """The placements whose actors have not been reached yet."""
        self.unconfirmed: set[tuple[int, int]] = set()
        """The `Ready` messages that are still to come, as keys of `Installer._confirmed`."""

    def is_open(self) -> bool:
        """Return whether an attempt can be sent: the route is ready, and all of its windows have credit."""
        return self.ready and not self.abandoned.full and not any(outlet.full for outlet in self.feeds)


class InstallEvents(Protocol):
    """What an `Installer` reports to its deployment."""

    def placed(self, placement: Placement, outcome: Link | Failure) -> None:
        """A placement's actor has been reached, or has turned out to be unreachable or dead."""

    def route_ready(self) -> None: ...


class Installer:
    """Prepares one deployment's routes.

    Each new placement is sent `Install` when its actor has been reached. When all of a route's placements have links,
    each is sent `Connect` for the others that it sends to. The route is ready when `Ready` has come for all of those.
    """

    def __init__(
        self, program: Program, hub: Hub, edges: Edges, retrying: Collection[int], events: InstallEvents
    ) -> None:
        self.placements: dict[int, Placement] = {}
        """By port."""
        self.routes: dict[Replicas, Route] = {}
        self.stopped = self.closed = False
        """A stopped installer opens no route to new attempts. A closed one installs nothing at all."""
        self._program = program
        self._hub = hub
        self._edges = edges
        self._retrying = retrying
        self._events = events
        self._preparing: dict[Route, None] = {}
        """The routes that are not ready yet, as an ordered set."""
        self._confirmed: dict[tuple[int, int], bool] = {}
        """Whether `Ready` has come, by a pair of ports: `(port, port)` for an `Install`, and `(port, peer_port)` for a
        `Connect`."""

    def add_route(self, replicas: Replicas, endpoints: Mapping[int, Endpoint]) -> Route:
        """Begin to prepare a route, and return it. `endpoints` has the actor of each partition, but the caller's."""
        new, placements = [], []
        for partition, place in enumerate(self._program.plan.partitions):
            port = self._edges.ports.of(partition, replicas)
            if port not in self.placements:
                self.placements[port] = Placement(partition, place.group, port, endpoints.get(partition))
                new.append(self.placements[port])
            placements.append(self.placements[port])
        if len(self.routes) >= _MAX_ROUTES:
            for key in [key for key, route in self.routes.items() if route.ready and not route.queued]:
                del self.routes[key]
        route = self.routes[replicas] = Route(replicas, placements)
        self._preparing[route] = None
        route.unlinked = {placement for placement in placements if placement.link is None}
        if not route.unlinked:
            self._connect(route)
        for placement in new:
            reached = functools.partial(self._reached, placement)
            if endpoint := placement.endpoint:
                endpoint.reach(self._hub, placement.group, reached)
            else:
                reached(self._hub.itself)
        return route

    def _reached(self, placement: Placement, link: Link | Failure) -> None:
        self._events.placed(placement, link)
        if self.closed or self._program.closed or isinstance(link, Failure):
            return
        program = self._program
        placement.link = self._edges.links[placement.port] = link
        port = CALLER_LOOP_PORT if program.plan.partitions[placement.partition].target is None else LOOP_PORT
        retrying = list(self._retrying) if program.caches_outputs else None
        plan = program.partition_plans[placement.partition]
        self._confirmed[placement.port, placement.port] = not program.waits_for_ready
        ports = port, self._edges.ports.base, placement.port
        link.send_now(Install(*ports, program.graph.id, program.id, program.graph.owner, retrying, plan))
        for route in list(self._preparing):
            if placement in route.unlinked:
                route.unlinked.remove(placement)
                if not route.unlinked:
                    self._connect(route)

    def _connect(self, route: Route) -> None:
        """Tell each placement to connect to those that it sends to, unless it has been told for another route."""
        plan, placements = self._program.plan, route.placements
        needed = {(placement.port, placement.port) for placement in placements}
        for partition, peer in plan.partition_pairs:
            source, target = placements[partition], placements[peer]
            needed.add(pair := (source.port, target.port))
            if pair not in self._confirmed:
                self._confirmed[pair] = False
                address = LoopAddress.pack(target.address, target.group) if target.address else b""
                assert source.link is not None
                source.link.send_now(Connect(source.port, target.port, address))
        route.unconfirmed = {pair for pair in needed if not self._confirmed[pair]}
        self._open_if_confirmed(route)

    def confirm(self, partition_port: int, peer_port: int) -> None:
        """Record a `Ready` message, and open the routes that were waiting only for it."""
        self._confirmed[partition_port, peer_port] = True
        for route in list(self._preparing):
            if (partition_port, peer_port) in route.unconfirmed:
                route.unconfirmed.remove((partition_port, peer_port))
                self._open_if_confirmed(route)

    def _open_if_confirmed(self, route: Route) -> None:
        if route.unconfirmed:
            return
        del self._preparing[route]
        route.installed = True
        if not self.stopped:
            route.feeds = [self._edges.outlet(edge, route.replicas) for edge in self._program.plan.feeds]
            route.ready = True
            self._events.route_ready()

    def stop(self) -> None:
        """Open no more routes, and close those that are open. Any thread may call this."""
        self.stopped = True
        for route in list(self.routes.values()):
            route.ready = route.known_open = False
