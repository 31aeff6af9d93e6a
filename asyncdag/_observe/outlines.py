"""The `Outline` of a graph whose function awaits: all the nodes and edges that its executions have had so far.

Such a graph has no single plan, but pictures and statistics need one. In an outline, all the binds of one method on one
loop are a single node, so a loop in the function appears as a cycle.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from .._plan.placeholders import ForeignCallee
from .._plan.plan import CALLER, TEE, Carries, Edge, Node, Partition, Plan
from .._plan.shapes import MethodUse
from .diagrams import is_drawn

_MAX_APART = 500
"""How many actors and pools get labels of their own. Later ones share the label of the first of their class."""


class Outline:
    """Accumulates the nodes and edges of an awaiting graph's subgraphs, and gives the nodes their names."""

    def __init__(self, empty: Plan, group: str | None) -> None:
        self._empty = empty
        self._group = group
        self._labels: dict[Hashable, str] = {}
        """The label of each actor and pool, by its key."""
        self._names: dict[tuple[str, str, str | None], str] = {}
        """The name of each node, by its actor's label, its method and its concurrency group."""
        self._counts: Counter[str] = Counter()
        self._nodes: dict[str, Node] = {}
        self._partitions: dict[Partition, int] = {}
        self._arrows: dict[tuple[str | None, str | None, Carries], None] = {}
        """An ordered set of edges, each as the names of its ends and its kind. The name `None` is the caller."""
        self.pools: dict[str, int] = {}
        """The size of each pool when it was last seen, by its label."""
        self._targets: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"

    def name(self, use: MethodUse) -> str:
        """Return the name of the node that stands for a use of a method, adding the node if it is new."""
        if isinstance(use.callee, ForeignCallee):
            label, group, batching, ranks = use.callee.label, None, None, 0
        else:
            target, method = use.callee
            if target.key not in self._labels and len(self._labels) < _MAX_APART:
                self._labels[target.key] = self._numbered(target.spec.name)
            label = self._targets[target] = self._labels.get(target.key, target.spec.name)
            group = next((name for name in (use.group, method.group, self._group) if name is not None), None)
            batching, ranks = method.batching, target.spec.ranks
            if target.pooled:
                self.pools[label] = len(target.replicas)
        if (key := (label, use.name, group)) not in self._names:
            name = self._names[key] = self._numbered(use.name)
            place = Partition(None if use.target is None else 0, label, group, ranks=ranks)
            partition = self._partitions.setdefault(place, len(self._partitions))
            actor = use.callee.actor if isinstance(use.callee, ForeignCallee) else label
            self._nodes[name] = Node(
                len(self._nodes), name, actor, partition, name, (), {}, (), (), use.streams, batching
            )
        return self._names[key]

    def add_edges(self, subgraph: Plan) -> None:
        """Add a subgraph's edges. A recall node has the name of its value's producer, so its edges start there."""
        edges = [edge for node in subgraph.nodes if not node.is_internal for edge in node.inlets]
        outputs = [edge for edge in subgraph.outputs if subgraph.nodes[edge.source].method != TEE]
        for edge in filter(is_drawn, [*edges, *outputs]):
            source, target = (None if end == CALLER else subgraph.nodes[end].name for end in (edge.source, edge.target))
            self._arrows[source, target, edge.carries] = None

    def plan(self) -> Plan:
        """Return the outline as a plan that cannot be run. Its partitions' targets are dummies: use `targets`."""
        ids: dict[str | None, int] = {None: CALLER, **{name: node.id for name, node in self._nodes.items()}}
        inlets: dict[int, list[Edge]] = {node: [] for node in ids.values()}
        for number, (source, target, carries) in enumerate(self._arrows):
            inlets[ids[target]].append(Edge(number, ids[source], ids[target], 0, 0, carries, ((),)))
        nodes = tuple(node._replace(inlets=tuple(inlets[node.id])) for node in self._nodes.values())
        return dataclasses.replace(
            self._empty, partitions=tuple(self._partitions), nodes=nodes, outputs=tuple(inlets[CALLER])
        )

    def targets(self) -> list[tuple[str, Any]]:
        """Return the label and the object of each actor and pool that still has a handle."""
        return [(label, target) for target, label in self._targets.items()]
