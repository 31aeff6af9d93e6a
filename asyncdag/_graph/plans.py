"""A plan is a checked graph, as data.

Every edge carries exactly one message for each attempt: a value, or a skip if its source did not run or failed.
Every node has a path to the caller. So once the caller has heard from all of its own edges, nothing of that attempt
is still running or on its way.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .._routing.keys import OpenKey
from .placeholders import Path
from .specs import Batching, MethodSpec
from .templates import Slot, Template

CALLER = -1
"""Stands for the caller, in place of the number of a node or of a site."""

RECALL, TEE = "_recall", "_tee"
"""The methods of the library's own nodes. One gives what its loop holds, and the other holds a stream."""
PASS = "_pass"
"""That of one which gives what it takes, if anything, once all of its inputs have come."""


class Carries(enum.IntEnum):
    VALUE = 0
    STREAM = 1
    SIGNAL = 2
    """That the source has succeeded."""
    ORDER = 3
    """That the source is over, however it ended."""
    TURN = 4
    """The same, but to the next execution."""
    HOLD = 5
    """The value, to its own loop, which holds it for readers that are named later."""


class Edge(NamedTuple):
    id: int
    source: int
    target: int
    source_site: int
    target_site: int
    carries: Carries
    parts: tuple[Path, ...]
    """What is selected from the source's value. Several parts travel as one tuple."""
    source_name: str = ""
    late: bool = False
    """A stream whose reader may not start until the stream has ended, and so must not hold it up."""
    readonly: bool = False
    """Whether its reader does not write to what it gets."""
    has_gaps: bool = False
    """Whether its value can be decoded only around those of its reader's other inputs."""
    to_mesh: bool = False


class RanksCaller(NamedTuple):
    """What the ranks know of the site where their mesh's node is."""

    deployment: int
    keeps: bool
    address: bytes
    """Of its loop, which unlike theirs has a link from the caller."""


class RankSite(NamedTuple):
    """What a site is to the node of a mesh that it runs one rank of."""

    number: int
    caller: RanksCaller
    only_held: bool
    """Whether no reader has asked for its result yet, so that a result which does not pickle is no failure."""
    stored: bool
    """Whether a large result goes to its readers through the backend's store, and not by way of rank 0."""


class Site(NamedTuple):
    """A loop that runs some of a plan's nodes."""

    target: int | None
    """Which of the graph's actors and pools. `None` is the caller's own loop, which calls plain Ray actors."""
    actor: str
    group: str | None
    pool: int | None = None
    """Which of an attempt's choices of a replica, if its target is a pool."""
    ranks: int = 0
    """How many its target has, if that is a mesh or a pool of them."""
    rank: RankSite | None = None


class Node(NamedTuple):
    """One bound method call, with its place in the plan."""

    id: int
    name: str
    actor: str
    site: int
    method: str | Callable[..., Any]
    args: tuple[Template, ...] | None
    """`None` if the one inlet brings `(args, kwargs)`."""
    kwargs: dict[str, Template]
    inlets: tuple[Edge, ...]
    """Those that bring data come first."""
    outlets: tuple[Edge, ...]
    streams: bool = False
    batching: Batching | None = None
    copy: bool = True
    gaps: tuple[Template, ...] = ()
    """What goes in the gaps of the inlet that has some."""

    @property
    def is_internal(self) -> bool:
        return self.method in (RECALL, TEE, PASS)


Key: TypeAlias = int | OpenKey
"""A digest, or a key whose sources are each the id of a node, or `CALLER`, with a path."""


class SitePlan(NamedTuple):
    """One site's part of a plan."""

    site: int
    nodes: tuple[Node, ...]
    is_whole: bool
    """Whether one node is all that its executions have, as a direct call's is."""
    pools: Mapping[int, int]
    """As `Plan.pools`."""
    keeps: bool
    """Whether outputs are kept for a later attempt."""
    rank: RankSite | None = None


@dataclass(frozen=True)
class Plan:
    name: str
    signature: inspect.Signature | None
    """`None` for a DAG of Ray's, whose one input stands for all the arguments."""
    sites: tuple[Site, ...]
    nodes: tuple[Node, ...]
    feeds: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    result: Template
    sequential: bool = False
    spreads: tuple[tuple[int, ...], ...] = ()
    """For each pool that has spread nodes: their choices of a replica, any of which will do for any of them."""
    keys: Mapping[int, Key] = dataclasses.field(default_factory=dict)
    """For each choice of a replica that goes by a key."""
    twins: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """For each choice on a pool that was made of the same actors as another: the choice on that other."""
    awaits: bool = False
    """Whether it is a piece of a graph whose function awaits, or the outline of one, which may have cycles."""

    @property
    def streams(self) -> bool:
        return any(edge.carries is Carries.STREAM for edge in self.outputs)

    @property
    def runs_on(self) -> bool:
        """Whether an attempt that has failed or been abandoned is left to finish."""
        return self.sequential or any(site.rank for site in self.sites)

    @functools.cached_property
    def pools(self) -> Mapping[int, int]:
        """The pool of each site that is on one."""
        return {index: site.pool for index, site in enumerate(self.sites) if site.pool is not None}

    @functools.cached_property
    def site_pairs(self) -> set[tuple[int, int]]:
        """Each site that sends to another, with that other."""
        pairs = {(edge.source_site, edge.target_site) for node in self.nodes for edge in node.outlets}
        return {(source, target) for source, target in pairs if target not in (source, CALLER)}

    def starts_only_at(self, site: int) -> bool:
        """Return whether a site has just one node, and no other node can start before that one has."""
        first = [node for node in self.nodes if all(edge.source == CALLER for edge in node.inlets)]
        return len(first) == 1 and [node.id for node in self.nodes if node.site == site] == [first[0].id]

    def site_plans(self, keeps: bool) -> list[SitePlan]:
        nodes: list[list[Node]] = [[] for _ in self.sites]
        for node in self.nodes:
            nodes[node.site].append(node)
        is_whole = len(self.nodes) == 1 and not self.awaits
        return [
            SitePlan(site, tuple(some), is_whole, self.pools, keeps, self.sites[site].rank)
            for site, some in enumerate(nodes)
        ]

    def exits(self, site: int) -> list[Edge]:
        """Return the edges that leave a site. An attempt that has had them all has no more need of it."""
        return [edge for node in self.nodes if node.site == site for edge in node.outlets if edge.target_site != site]


def call_plan(actor: str, method: MethodSpec, group: str | None, *, pooled: bool, packed: bool) -> Plan:
    """Return the plan of a direct call. Its one input is the only argument, or `(args, kwargs)` if `packed`."""
    name = f"{actor}.{method.name}"
    feed = Edge(0, CALLER, 0, CALLER, 0, Carries.VALUE, (((False, 0),),))
    outputs: tuple[Edge, ...] = (
        Edge(1, 0, CALLER, 0, CALLER, Carries.STREAM if method.streams else Carries.VALUE, ((),), name),
    )
    if method.streams:
        outputs += (Edge(2, 0, CALLER, 0, CALLER, Carries.SIGNAL, ()),)
    args = None if packed else (Slot(0, 0),)
    node = Node(0, name, actor, 0, method.name, args, {}, (feed,), outputs, method.streams, method.batching)
    return Plan(name, None, (Site(0, actor, group, 0 if pooled else None),), (node,), (feed,), outputs, Slot(0, 0))
