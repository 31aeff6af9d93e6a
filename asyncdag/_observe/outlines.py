"""The nodes and edges that an awaiting graph has had so far, as one plan. A method that is bound often is one node."""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from .._graph.placeholders import Foreign
from .._graph.plans import CALLER, TEE, Carries, Edge, Node, Plan, Site
from .._graph.shapes import Use
from .diagrams import is_drawn

_MAX_APART = 500
"""Past this many actors and pools, new ones are shown as the first of their class."""


class Outline:
    def __init__(self, empty: Plan, group: str | None) -> None:
        self._empty = empty
        self._group = group
        self._labels: dict[Hashable, str] = {}
        """Of actors and pools, by key."""
        self._names: dict[tuple[str, str, str | None], str] = {}
        """Of nodes, by actor's label, method and group."""
        self._counts: Counter[str] = Counter()
        self._nodes: dict[str, Node] = {}
        self._sites: dict[Site, int] = {}
        self._arrows: dict[tuple[str | None, str | None, Carries], None] = {}
        self.pools: dict[str, int] = {}
        """The size that each had when it was last seen, by its name."""
        self._targets: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"

    def name(self, use: Use) -> str:
        """Return the name of a use's node, adding that if it is new."""
        label, group, batching, ranks = "plain Ray actors", None, None, 0
        if not isinstance(use.callee, Foreign):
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
            place = Site(None if use.target is None else 0, label, group, ranks=ranks)
            site = self._sites.setdefault(place, len(self._sites))
            actor = use.callee.actor if isinstance(use.callee, Foreign) else label
            self._nodes[name] = Node(len(self._nodes), name, actor, site, name, (), {}, (), (), use.streams, batching)
        return self._names[key]

    def add_edges(self, piece: Plan) -> None:
        """A recall has the name of the node whose value it gives, so its edges are that node's."""
        edges = [edge for node in piece.nodes if not node.is_internal for edge in node.inlets]
        outputs = [edge for edge in piece.outputs if piece.nodes[edge.source].method != TEE]
        for edge in filter(is_drawn, [*edges, *outputs]):
            source, target = (None if end == CALLER else piece.nodes[end].name for end in (edge.source, edge.target))
            self._arrows[source, target, edge.carries] = None

    def plan(self) -> Plan:
        """Its sites' targets are of no use: `targets` has them by name."""
        ids: dict[str | None, int] = {None: CALLER, **{name: node.id for name, node in self._nodes.items()}}
        inlets: dict[int, list[Edge]] = {node: [] for node in ids.values()}
        for number, (source, target, carries) in enumerate(self._arrows):
            inlets[ids[target]].append(Edge(number, ids[source], ids[target], 0, 0, carries, ((),)))
        nodes = tuple(node._replace(inlets=tuple(inlets[node.id])) for node in self._nodes.values())
        return dataclasses.replace(self._empty, sites=tuple(self._sites), nodes=nodes, outputs=tuple(inlets[CALLER]))

    def targets(self) -> list[tuple[str, Any]]:
        """Return the actors and pools that still have handles, with their names."""
        return [(label, target) for target, label in self._targets.items()]
