"""The counts that a Prometheus scrape reads, kept in the caller's process.

As Prometheus expects, counters never decrease and the number of distinct labels is bounded.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from .._errors import Error
from .._runtime.histograms import BucketFinder, NodeCounters

EXPORTED_BOUNDS = [float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5)]
"""The upper bounds of the exported histograms' buckets, in seconds. Each is also a bound of the finer buckets in
`NodeCounters`, so those can be merged exactly."""
MAX_GRAPHS, MAX_POOLS, MAX_NODES = 256, 256, 2048
"""The most distinct labels for graphs, pools and nodes."""
OTHER = "other"
"""The label that everything beyond those limits shares."""


class GraphMeter:
    """Counts the executions of all the graphs with one name, or the direct calls of one method."""

    __slots__ = ("_finder", "buckets", "failures", "refused", "retries", "seconds", "started", "succeeded")

    def __init__(self) -> None:
        self.started = self.succeeded = self.retries = self.refused = 0
        self.seconds = 0.0
        self.buckets = [0] * (len(EXPORTED_BOUNDS) + 1)
        self.failures = {"error": 0, "cancelled": 0}
        self._finder = BucketFinder(EXPORTED_BOUNDS)

    def end(self, seconds: float, error: BaseException | None, admitted: bool) -> None:
        """Count an execution that has ended. One that the graph turned away counts as refused, and is not timed."""
        if error is None:
            self.succeeded += 1
        elif not admitted and isinstance(error, Error):
            self.refused += 1
            return
        else:
            self.failures["error" if isinstance(error, Exception) else "cancelled"] += 1
        self.buckets[self._finder.find(seconds)] += 1
        self.seconds += seconds

    @property
    def in_flight(self) -> int:
        """The number of executions that have started and not ended, including those that wait to be admitted."""
        ended = self.succeeded + self.refused + sum(self.failures.values())
        return self.started - ended


class NodeLabels(NamedTuple):
    """The Prometheus labels of one node's series. `replica` is empty unless the node runs on a pool."""

    graph: str
    node: str
    replica: str


class MetricStore:
    """All the counts of one process, by label. `_api/graphs/metrics.py` updates them, and the collector reads them."""

    def __init__(self) -> None:
        self.graphs: dict[str, GraphMeter] = {}
        self.pools: set[str] = set()
        """The labels that pools have been given."""
        self.nodes: dict[NodeLabels, NodeCounters] = defaultdict(NodeCounters)
        self.nodes_in_flight: Counter[NodeLabels] = Counter()

    def graph_label(self, name: str) -> str:
        """Return the label for a graph's name, which is `OTHER` past the limit, and make sure that it has a meter."""
        label = name if name in self.graphs or len(self.graphs) < MAX_GRAPHS else OTHER
        self.graphs.setdefault(label, GraphMeter())
        return label

    def pool_label(self, name: str) -> str:
        """Return the label for a pool's name, which is `OTHER` past the limit."""
        label = name if name in self.pools or len(self.pools) < MAX_POOLS else OTHER
        self.pools.add(label)
        return label

    def node_labels(self, graph: str, node: str, replica: int | None) -> NodeLabels:
        """Return the labels for a node on one replica, which are `OTHER` past the limit."""
        node_labels = NodeLabels(graph, node, "" if replica is None else str(replica))
        return node_labels if node_labels in self.nodes or len(self.nodes) < MAX_NODES else NodeLabels(OTHER, OTHER, "")
