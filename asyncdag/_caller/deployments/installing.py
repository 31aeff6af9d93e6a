"""Installing a plan on the actors that attempts choose, each site once and when it is first needed.

An attempt's choice of replicas travels in its messages, so pools cost the sum of their replicas and not the product.
"""

from __future__ import annotations

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Collection, Sequence
from typing import Protocol

from ..._actor.edges import Edges, Outlet
from ..._codec.failures import Failure
from ..._codec.values import encode
from ..._graph.plans import Plan
from ..._graph.templates import Constant
from ..._protocol.addresses import CALLER_LOOP_PORT, LOOP_PORT, Address, LoopAddress, Replicas
from ..._protocol.credit import EDGE_WINDOW, SendWindow
from ..._protocol.messages import Connect, Install
from ..._transport import service
from ..._transport.hubs import Hub
from ..._transport.links import Link
from .endpoints import Endpoint

_MAX_ROUTES = 4096
"""A route is only a view of the placements, and costs no message to make again."""


class GraphIdentity(Protocol):
    """The graph that a program is run for, as its sites know it."""

    id: int
    owner: str
    """The process whose executions they run."""

    @property
    def closed(self) -> bool: ...


class Program:
    """A plan, ready to be installed."""

    def __init__(self, plan: Plan, *, direct: bool, keeps: bool, within: GraphIdentity | None = None) -> None:
        """The program of an awaiting graph's shape is `within` that of the graph."""
        self.id = secrets.randbits(62)
        self.owner = service.PROCESS
        self.plan = plan
        self.awaited = not direct and (within is None or len(plan.sites) > 1)
        """Whether attempts wait for its sites to have it. If not, they follow it down the one link."""
        self._within = within
        self.keeps = keeps
        self.closed = False
        self.site_plans = [encode(site_plan, True) for site_plan in plan.site_plans(keeps)]

    @property
    def graph(self) -> GraphIdentity:
        return self._within or self

    def close(self) -> None:
        """Let go of the constants, which may be large or hold references."""
        self.closed = True
        nodes = tuple(node._replace(method=node.name, args=(), kwargs={}) for node in self.plan.nodes)
        self.plan = dataclasses.replace(self.plan, nodes=nodes, result=Constant(None))
        self.site_plans = [None] * len(self.site_plans)


class Placement:
    """One site of the plan, on one actor."""

    def __init__(self, site: int, group: str | None, port: int, endpoint: Endpoint | None) -> None:
        self.site = site
        self.group = group
        self.port = port
        self.link: Link | None = None
        # Weakly, since a deployment is kept for later calls and must not keep their actors alive.
        self._endpoint = endpoint and weakref.ref(endpoint)

    @property
    def endpoint(self) -> Endpoint | None:
        return self._endpoint() if self._endpoint else None

    @property
    def address(self) -> Address | None:
        return self.link.address if self.link else None


class Route:
    """The placements that one choice of replicas uses."""

    def __init__(self, replicas: Replicas, placements: list[Placement]) -> None:
        self.replicas = replicas
        self.placements = placements
        """By site."""
        self.ready = False
        self.clear = False
        """Whether it is known to be open, with none queued. Whatever could make that untrue resets it."""
        self.feeds: list[Outlet] = []
        self.abandoned = SendWindow(EDGE_WINDOW)
        """Counts its attempts that are over but have not drained, as each still has messages on their way."""
        self.queued = 0
        self.unlinked = set(placements)
        self.unconfirmed: set[tuple[int, int]] = set()

    def is_open(self) -> bool:
        """Return whether an attempt can be sent now."""
        return self.ready and not self.abandoned.full and not any(outlet.full for outlet in self.feeds)


class InstallEvents(Protocol):
    def placed(self, placement: Placement, outcome: Link | Failure) -> None:
        """A placement's actor has been reached, or cannot be."""

    def route_ready(self) -> None: ...


class Installer:
    def __init__(
        self, program: Program, hub: Hub, edges: Edges, retrying: Collection[int], events: InstallEvents
    ) -> None:
        self.placements: dict[int, Placement] = {}
        """By port."""
        self.routes: dict[Replicas, Route] = {}
        self.stopped = False
        self._program = program
        self._hub = hub
        self._edges = edges
        self._retrying = retrying
        self._events = events
        self._preparing: dict[Route, None] = {}
        self._confirmed: dict[tuple[int, int], bool] = {}
        """For each site's port with its own, and with each of its peers' that it was asked to reach."""

    def add_route(self, replicas: Replicas, endpoints: Sequence[Endpoint]) -> Route:
        """Start on a route to these actors, one for each of the plan's targets."""
        new, placements = [], []
        for site, place in enumerate(self._program.plan.sites):
            port = self._edges.ports.of(site, replicas)
            if port not in self.placements:
                self.placements[port] = Placement(
                    site, place.group, port, None if place.target is None else endpoints[place.target]
                )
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
        if self.stopped or isinstance(link, Failure):
            return
        program = self._program
        placement.link = self._edges.links[placement.port] = link
        port = CALLER_LOOP_PORT if program.plan.sites[placement.site].target is None else LOOP_PORT
        retrying = list(self._retrying) if program.keeps else None
        plan = program.site_plans[placement.site]
        self._confirmed[placement.port, placement.port] = not program.awaited
        ports = port, self._edges.ports.base, placement.port
        link.send_now(Install(*ports, program.graph.id, program.id, program.graph.owner, retrying, plan))
        for route in list(self._preparing):
            if placement in route.unlinked:
                route.unlinked.remove(placement)
                if not route.unlinked:
                    self._connect(route)

    def _connect(self, route: Route) -> None:
        """Have each site reach those that it sends to, unless it has for another route."""
        plan, placements = self._program.plan, route.placements
        needed = {(placement.port, placement.port) for placement in placements}
        for site, peer in plan.site_pairs:
            source, target = placements[site], placements[peer]
            needed.add(pair := (source.port, target.port))
            if pair not in self._confirmed:
                self._confirmed[pair] = False
                address = LoopAddress.pack(target.address, target.group) if target.address else b""
                assert source.link is not None
                source.link.send_now(Connect(source.port, target.port, address))
        route.unconfirmed = {pair for pair in needed if not self._confirmed[pair]}
        self._open_if_confirmed(route)

    def confirm(self, site_port: int, peer_port: int) -> None:
        self._confirmed[site_port, peer_port] = True
        for route in list(self._preparing):
            if (site_port, peer_port) in route.unconfirmed:
                route.unconfirmed.remove((site_port, peer_port))
                self._open_if_confirmed(route)

    def _open_if_confirmed(self, route: Route) -> None:
        if not route.unconfirmed and not self.stopped:
            del self._preparing[route]
            route.feeds = [self._edges.outlet(edge, route.replicas) for edge in self._program.plan.feeds]
            route.ready = True
            self._events.route_ready()

    def stop(self) -> None:
        """Open no more routes, and close those that are open. Any thread may call this."""
        self.stopped = True
        for route in list(self.routes.values()):
            route.ready = route.clear = False
