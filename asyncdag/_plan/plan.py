"""The `Plan`, which is a checked graph as plain data, and its nodes, edges and partitions.

Two invariants make a plan simple to run:

- Every edge carries exactly one message for each attempt: a value, or a skip if its source failed or did not run.
- Every node has a path to the caller.

So once the caller has heard from all of its own edges, nothing of that attempt is still running or in transit.

For each attempt, the engine makes a numbered list of *replica choices*, each of which is one replica of one pool. Nodes
with the same affinity share a choice. `Partition.pool` and several fields of `Plan` refer to choices by their position
in that list.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .keys import OpenKey
from .placeholders import Path
from .specs import Batching, MethodSpec
from .templates import InletPart, Template

CALLER = -1
"""Stands for the caller wherever the id of a node or the index of a partition is expected."""

GRAPH_IDS = 1 << 62
"""The exclusive upper bound of graph ids, which are random numbers."""

RECALL, TEE = "_recall", "_tee"
"""The method names of two internal nodes. A recall node reads a value that its loop holds. A tee node holds a stream,
and passes each item on to the stream's recall nodes."""
PASS = "_pass"
"""The method name of an internal node that waits for all of its inputs, and then returns its argument, if any."""


class Carries(enum.IntEnum):
    """What an edge's message means."""

    VALUE = 0
    """The parts of the source's value that the reader uses."""
    STREAM = 1
    """The start of the source's stream. The items follow in messages of their own."""
    SIGNAL = 2
    """No data, only the news that the source has succeeded."""
    ORDER = 3
    """An ordering edge of a sequential graph: the source has ended, whether or not it succeeded."""
    TURN = 4
    """A turn edge of a sequential graph: like `ORDER`, but delivered to the next execution."""
    HOLD = 5
    """The value, to the source's own loop, which holds it for readers that are named later."""
    BACKUP = 6
    """A copy of a held value, to the caller, which then need not keep the inputs from which to recompute it."""
    DIGEST = 7
    """A digest of a held value, to the caller, which can then tell whether a rerun gives the same value."""


FOR_LATER = frozenset([Carries.HOLD, Carries.BACKUP, Carries.DIGEST])
"""The kinds of edge that no reader is waiting on yet. On them, a result that cannot be pickled is not a failure."""


class Edge(NamedTuple):
    """A dependency between two nodes, or between a node and the caller.

    `source` and `target` are each a node's id or `CALLER`. The target is also called the edge's *reader*.
    """

    id: int
    source: int
    target: int
    source_partition: int
    target_partition: int
    carries: Carries
    parts: tuple[Path, ...]
    """The path of each part of the source's value that the edge carries. Several parts travel as one tuple. An edge
    without parts carries no data."""
    source_name: str = ""
    """The name of the source, for error messages and `Graph.pending`."""
    late: bool = False
    """Whether this is a stream whose reader may be unable to start until the stream has ended. Backpressure from such a
    reader would be a deadlock."""
    readonly: bool = False
    """Whether the reader has promised not to write to what it receives, so that it can share memory."""
    has_gaps: bool = False
    """Whether the payload has gaps, and so can be decoded only with the reader's other inputs. See `Node.gaps`."""
    to_mesh: bool = False
    """Whether the reader runs on a mesh."""
    unbounded: bool = False
    """Whether the source never waits for credit. This keeps calls in order, as a waiting call could be overtaken."""


class MeshCaller(NamedTuple):
    """What a mesh's ranks know of the original caller, whose plan has the mesh as a single node."""

    deployment: int
    """The port of that caller's deployment."""
    caches_outputs: bool
    """Whether that caller has retries, so that the mesh call may be repeated."""
    address: bytes
    """The address of the loop on rank 0 that runs the mesh's node. That loop has a link from the caller, which the
    ranks' own loops lack."""


class RankPartition(NamedTuple):
    """The extra facts that a partition needs if it runs one rank of a mesh call."""

    number: int
    """The rank."""
    caller: MeshCaller
    only_held: bool
    """Whether no reader has asked for this rank's result yet, so that it is no failure if it cannot be pickled."""
    stored: bool
    """Whether a large result goes to its readers through the backend's object store, instead of through rank 0."""


class Partition(NamedTuple):
    """The loop on which some of a plan's nodes run. `PartitionPlan` has the nodes themselves."""

    target: int | None
    """An index into the graph's actors and pools, or `None` for the caller's own loop, which makes plain Ray calls."""
    actor: str
    """The name of the target, as users see it."""
    group: str | None
    """The concurrency group, or `None` for the default loop."""
    pool: int | None = None
    """If the target is a pool, the position of the replica choice that the partition follows."""
    ranks: int = 0
    """The number of ranks if the target is a mesh or a pool of meshes, and otherwise 0."""
    rank: RankPartition | None = None
    """Set only in the plan of a mesh call. See `ranks.py`."""


class Node(NamedTuple):
    """One bound method call, with its partition, its edges and the templates of its arguments."""

    id: int
    name: str
    actor: str
    partition: int
    method: str | Callable[..., Any]
    """The name of the actor's method or of an internal one, or a function that makes a plain Ray call."""
    args: tuple[Template, ...] | None
    """A template for each positional argument, or `None` if the first inlet brings the pair `(args, kwargs)`."""
    kwargs: dict[str, Template]
    inlets: tuple[Edge, ...]
    """The incoming edges. The edges that bring data come first."""
    outlets: tuple[Edge, ...]
    """The outgoing edges."""
    streams: bool = False
    batching: Batching | None = None
    copy: bool = True
    """If false, readers on the same loop get the result itself instead of a copy."""
    gaps: tuple[Template, ...] = ()
    """Only in a subgraph: a template for each node that was nested inside this node's constants. Their values fill the
    gaps in the payload of the inlet that `has_gaps`."""

    @property
    def is_internal(self) -> bool:
        """Whether the library added this node, which runs none of the user's methods."""
        return self.method in (RECALL, TEE, PASS)


Key: TypeAlias = int | OpenKey
"""A routing key in a plan: a digest, or an `OpenKey` whose sources are pairs of a node id (or `CALLER`) and a path."""


class PartitionPlan(NamedTuple):
    """The part of a plan that is sent to one loop and installed there."""

    partition: int
    nodes: tuple[Node, ...]
    is_single_node: bool
    """Whether an execution consists of a single node, as a direct call does."""
    pools: Mapping[int, int]
    """The same as `Plan.pools`."""
    caches_outputs: bool
    """Whether the loop caches its nodes' outputs, for a retry to reuse."""
    forked: Set[int]
    """If outputs are cached, the ids of this partition's inlets that are among `Plan.forked_edges`."""
    rank: RankPartition | None = None
    entrance: tuple[Edge, ...] = ()
    """The partition's edges in `Plan.entrances`, if an attempt that waits here can move to another replica."""


@dataclass(frozen=True)
class Plan:
    """A checked graph. It refers to actors and pools only by index, so it keeps none of them alive."""

    name: str
    signature: inspect.Signature | None
    """The signature of the graph's function, or `None` if there is no function. A Ray DAG has one input, which stands
    for all the arguments."""
    partitions: tuple[Partition, ...]
    nodes: tuple[Node, ...]
    feeds: tuple[Edge, ...]
    """The edges from the caller. They bring the graph's inputs, and start the nodes that depend on nothing else."""
    outputs: tuple[Edge, ...]
    """The edges to the caller."""
    result: Template
    """The template that builds the graph's result from the outputs."""
    sequential: bool = False
    spreads: tuple[tuple[int, ...], ...] = ()
    """For each pool that has spread nodes, the positions of their replica choices, which are interchangeable."""
    keys: Mapping[int, Key] = dataclasses.field(default_factory=dict)
    """The key of each replica choice that is routed by a key, by the choice's position."""
    twins: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """For pools that were created from the same actors: maps the position of each later pool's default choice to that
    of the first pool's, so that they can use the same replica."""
    awaits: bool = False
    """Whether the plan belongs to a graph whose function awaits. It is then either one subgraph or the graph's
    `Outline`, which is only displayed and may have cycles."""

    @property
    def streams(self) -> bool:
        """Whether the graph's result is a stream."""
        return any(edge.carries is Carries.STREAM for edge in self.outputs)

    @property
    def runs_to_completion(self) -> bool:
        """Whether an attempt that has failed or been abandoned is left to finish, instead of being cancelled."""
        return self.sequential or any(partition.rank for partition in self.partitions)

    @functools.cached_property
    def pools(self) -> Mapping[int, int]:
        """Maps each partition that is on a pool to the position of its replica choice."""
        return {index: partition.pool for index, partition in enumerate(self.partitions) if partition.pool is not None}

    @functools.cached_property
    def partition_pairs(self) -> set[tuple[int, int]]:
        """The `(sender, receiver)` pairs of different partitions that have an edge between them."""
        pairs = {(edge.source_partition, edge.target_partition) for node in self.nodes for edge in node.outlets}
        return {(source, target) for source, target in pairs if target not in (source, CALLER)}

    @functools.cached_property
    def tied_choices(self) -> Set[int]:
        """The replica choices that are never changed: those with a key, with a twin, or with a held value to read."""
        recalling = [self.pools.get(node.partition, -1) for node in self.nodes if node.method == RECALL]
        return {*self.keys, *self.twins, *self.twins.values(), *recalling}

    @functools.cached_property
    def entrances(self) -> Mapping[int, tuple[Edge, ...]]:
        """For each replica choice that can be changed after an attempt has been sent: the edges that lead into it.

        Once those edges have all delivered, and until a node starts, their payloads are all that the replica has of the
        attempt. So the attempt can go on elsewhere if the same payloads are sent there. That needs the edges to end in
        one partition, and to carry no stream.
        """
        by_choice: dict[int, list[Node]] = {}
        for node in self.nodes if self.pools else ():
            if (position := self.pools.get(node.partition)) is not None:
                by_choice.setdefault(position, []).append(node)
        entrances = {}
        for position, nodes in by_choice.items():
            if position not in self.tied_choices:
                inside = self._with_sole_dependants(nodes)
                edges = tuple(edge for node in nodes for edge in node.inlets if edge.source not in inside)
                has_stream = any(edge.carries is Carries.STREAM for edge in edges)
                if len({edge.target_partition for edge in edges}) == 1 and not has_stream:
                    entrances[position] = edges
        return entrances

    def _with_sole_dependants(self, nodes: list[Node]) -> set[int]:
        """Return the ids of these nodes, and of the nodes that get all their inputs from them, directly or not."""
        found, unvisited, inputs = {node.id for node in nodes}, list(nodes), Counter[int]()
        while unvisited:
            for edge in unvisited.pop().outlets:
                if edge.target != CALLER and edge.target not in found:
                    inputs[edge.target] += 1
                    if inputs[edge.target] == len((reader := self.nodes[edge.target]).inlets):
                        found.add(reader.id)
                        unvisited.append(reader)
        return found

    def starts_only_at(self, partition: int) -> bool:
        """Return whether a partition has exactly one node, and no other node can start before that node has."""
        first = [node for node in self.nodes if all(edge.source == CALLER for edge in node.inlets)]
        return len(first) == 1 and [node.id for node in self.nodes if node.partition == partition] == [first[0].id]

    def partition_plans(self, caches_outputs: bool) -> list[PartitionPlan]:
        """Split the plan into one `PartitionPlan` for each partition. `caches_outputs` is true if there are retries."""
        nodes: list[list[Node]] = [[] for _ in self.partitions]
        for node in self.nodes:
            nodes[node.partition].append(node)
        is_single_node = len(self.nodes) == 1 and not self.awaits
        forked = self.forked_edges() if caches_outputs else set()
        entrances = {edges[0].target_partition: edges for edges in self.entrances.values()}
        plans = []
        for partition, some in enumerate(nodes):
            here = {edge.id for node in some for edge in node.inlets if edge.id in forked} if forked else forked
            plans.append(
                PartitionPlan(
                    partition,
                    tuple(some),
                    is_single_node,
                    self.pools,
                    caches_outputs,
                    here,
                    self.partitions[partition].rank,
                    entrances.get(partition, ()),
                )
            )
        return plans

    def forked_edges(self) -> set[int]:
        """Return the ids of the edges whose values derive, directly or not, from a node that has several readers.

        Only along these edges can a retry mix two different results of one node.
        """
        forked: set[int] = set()
        for node in self.nodes:
            readers = [edge.id for edge in node.outlets if edge.parts]
            if len(readers) > 1 or any(edge.id in forked for edge in node.inlets):
                forked.update(readers)
        return forked

    def downstream(self, nodes: Iterable[int]) -> set[int]:
        """Return the ids of these nodes, and of all the nodes that depend on them, directly or not."""
        found = set(nodes)
        for node in self.nodes:  # One pass is enough, as the nodes are in topological order.
            if any(edge.source in found for edge in node.inlets):
                found.add(node.id)
        return found

    def exits(self, partition: int) -> list[Edge]:
        """Return the edges that leave a partition. Once they have all delivered, an attempt is done with it."""
        return [
            edge
            for node in self.nodes
            if node.partition == partition
            for edge in node.outlets
            if edge.target_partition != partition
        ]


def call_plan(actor: str, method: MethodSpec, group: str | None, *, pooled: bool, packed: bool, readonly: bool) -> Plan:
    """Return the plan of a direct call, which has one node.

    The plan has one input. That input is the call's only argument or, if `packed`, the pair `(args, kwargs)`.
    """
    name = f"{actor}.{method.name}"
    feed = Edge(0, CALLER, 0, CALLER, 0, Carries.VALUE, (((False, 0),),), readonly=readonly)
    outputs: tuple[Edge, ...] = (
        Edge(1, 0, CALLER, 0, CALLER, Carries.STREAM if method.streams else Carries.VALUE, ((),), name),
    )
    if method.streams:
        outputs += (Edge(2, 0, CALLER, 0, CALLER, Carries.SIGNAL, ()),)
    args = None if packed else (InletPart(0, 0),)
    node = Node(0, name, actor, 0, method.name, args, {}, (feed,), outputs, method.streams, method.batching)
    return Plan(
        name, None, (Partition(0, actor, group, 0 if pooled else None),), (node,), (feed,), outputs, InletPart(0, 0)
    )
