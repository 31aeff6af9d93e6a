"""`GraphRecords`, what one loop remembers of each graph for inspection: its plans, counters and trace spans."""

from __future__ import annotations

import secrets
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple, TypeAlias

from .._plan.plan import PartitionPlan
from .histograms import NodeCounters

_MAX_UNUSED = 256
"""How many records a loop keeps of graphs that are open, but have no partition installed there."""
MAX_SPANS = 1_000_000
"""How many spans of one trace are kept for a graph on one loop."""

PartitionKey: TypeAlias = tuple[int, int]
"""Identifies a partition: the id of its plan, and the partition's position among a deployment's ports."""


class Span(NamedTuple):
    """One traced call. Its times are by the wall clock of the actor's machine."""

    execution: int
    attempt: int
    subgraph: int
    node: int
    queued: float
    started: float
    ended: float
    succeeded: bool


class GraphRecord:
    """One loop's record of one graph, shared by all the graph's partitions there and by all of its caller's loops."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(8)
        """Distinguishes these counters from those of an earlier record of the same graph, which has been dropped."""
        self.plans: dict[PartitionKey, PartitionPlan] = {}
        self.users: Counter[PartitionKey] = Counter()
        """How many deployments have each partition installed."""
        self.counters_by_node: dict[str, NodeCounters] = defaultdict(NodeCounters)
        """By the node's name."""
        self.spans: dict[int, list[Span]] = defaultdict(list)
        """By the trace's id."""

    def add_span(self, trace: int, span: Span) -> None:
        if len(self.spans[trace]) < MAX_SPANS:
            self.spans[trace].append(span)


class GraphRecords:
    """The records of all the graphs on one loop.

    A record outlives the graph's deployments, so statistics survive the end of the caller's loop. It is dropped when
    its graph is closed, or when too many other records have fallen out of use after it.
    """

    def __init__(self) -> None:
        self.by_graph: dict[int, GraphRecord] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()

    def use(self, graph: int, partition: PartitionKey) -> GraphRecord:
        """Note that a partition of a graph has been installed, and return the graph's record."""
        self._unused.pop(graph, None)
        record = self.by_graph.setdefault(graph, GraphRecord())
        record.users[partition] += 1
        return record

    def release(self, graph: int, partition: PartitionKey, closed: bool) -> None:
        """Undo one `use`. `closed` says that the graph has been closed, so that its record need not be kept."""
        record = self.by_graph[graph]
        record.users[partition] -= 1
        if not record.users[partition]:
            del record.users[partition]
            record.plans.pop(partition, None)
        if record.users:
            return
        if closed:
            del self.by_graph[graph]
            return
        self._unused[graph] = None
        if len(self._unused) > _MAX_UNUSED:
            del self.by_graph[self._unused.popitem(last=False)[0]]
