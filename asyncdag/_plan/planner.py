"""Planning, the second stage of `compile`: from traced bindings to a `Plan`.

The planner assigns each node to a partition, and makes an edge for each dependency. It then adds the edges that the
invariants in `plan.py` need. A graph that could not run raises `CompileError` here.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from .._errors import CompileError
from .._wire.payloads import Payload
from .._wire.values import capture
from .keys import OpenKey
from .placeholders import Binding, ForeignCallee, Path, Target, source_and_path
from .plan import CALLER, TEE, Carries, Edge, Key, Node, Partition, Plan
from .specs import MethodSpec
from .templates import Hole, InletPart, Template, holes, substitute
from .tracer import TracedGraph

MAX_AFFINITIES = 32
"""The most replica choices that a plan makes for one pool's spread nodes, unless the pool has more replicas than this.

Further nodes reuse those choices in rotation. The limit exists because every message of an attempt carries all of the
attempt's choices.
"""

Affinity: TypeAlias = tuple[str, int] | None
"""Identifies the nodes on a pool that share one replica choice, by a kind and a number.

`None` is the default affinity, of all the nodes that ask for no other.
"""
SPREAD, KEYED, RECALLED = "spread", "keyed", "recalled"
"""The kinds of affinity: for `spread=True`, for `key=`, and for a recall node, which must run on the replica that holds
its value."""


@dataclass
class _DraftEdge:
    """An edge that is still being planned. It gains a part for each hole that it serves."""

    position: int
    """Its index among its reader's inlets."""
    carries: Carries
    parts: list[Path] = field(default_factory=list)


def make_plan(traced: TracedGraph, group: str | None, sequential: bool) -> tuple[Plan, list[Target]]:
    """Return the plan, and the list of actors and pools that `Partition.target` indexes.

    `group` is the concurrency group for the nodes that name none.
    """
    planner = Planner(traced)
    return planner.plan(group, sequential), planner.targets


def check_stream_reader(
    stream: str, reader: str, callee: tuple[Target, MethodSpec] | ForeignCallee | None, again: bool
) -> None:
    """Raise `CompileError` if a node cannot read a stream. `again` says that the node takes the stream more than once.

    `stream` and `reader` are names. `callee` is the reader's method, or `None` if the reader is the caller.
    """
    if again:
        raise CompileError(f"{reader} takes the stream {stream} twice, but can read it only once.")
    if callee is None or (isinstance(callee, ForeignCallee) and callee.call == TEE):
        return
    if isinstance(callee, ForeignCallee) or callee[1].batching or callee[0].spec.ranks:
        raise CompileError(
            f"{reader} cannot read the stream {stream}: it is a batch method or a plain Ray call, "
            "or runs on a mesh or a keyed actor. Reduce the stream in another node first."
        )


class Planner:
    """Makes one plan. A node's id is the index of its binding. `shapes.py` subclasses this to plan subgraphs."""

    def __init__(self, traced: TracedGraph) -> None:
        self._traced = traced
        self._bindings = traced.bindings
        self._ids = {binding: index for index, binding in enumerate(self._bindings)}
        self._names = _numbered([binding.name for binding in self._bindings])
        self.targets: list[Target] = []
        """The actors and pools. A pool appears once for each of its replica choices."""
        self._target_ids: dict[tuple[Hashable, Affinity], int] = {}
        """Indexes into `targets`, by the target's key and the affinity."""
        self._spread: Counter[Hashable] = Counter()
        """How many spread nodes have been placed on each pool."""
        self._keys: list[Key] = []
        """The distinct routing keys. The number of a `KEYED` affinity is an index into this list."""
        self._key_affinities: dict[Payload, int] = {}
        """Indexes into `_keys`, by the encoded key."""
        self._partitions: dict[tuple[int | None, str | None], int] = {}
        """The index of each partition, by its target's index and its concurrency group."""
        self._inlets: dict[int, dict[tuple[int, bool], _DraftEdge]] = defaultdict(dict)
        """The incoming edges of each node and of the caller, by their source and by whether the edge is a stream or a
        turn edge."""

    def plan(self, group: str | None, sequential: bool) -> Plan:
        partition_of = [self._place(binding, group) for binding in self._bindings]
        arguments = [self._connect_node(node, binding) for node, binding in enumerate(self._bindings)]
        result = self._connect(CALLER, self._traced.result)
        self._check_result(result)
        self._add_sinks()
        if sequential:
            self._add_order()
        self._add_triggers()
        inlets, outlets = self._edges(partition_of)
        names = {target.key: target.spec.name for target in self.targets}
        label_of = dict(zip(names, _numbered(list(names.values())), strict=True))
        labels = [label_of[target.key] for target in self.targets]
        pooled = [index for index, target in enumerate(self.targets) if target.pooled]
        pools: dict[int | None, int] = {target: pool for pool, target in enumerate(pooled)}
        foreign = {one.callee.label: None for one in self._bindings if isinstance(one.callee, ForeignCallee)}
        partitions = tuple(
            Partition(None, " and ".join(foreign), group)
            if target is None
            else Partition(target, labels[target], group, pools.get(target), self.targets[target].spec.ranks)
            for target, group in self._partitions
        )
        nodes = []
        for node, binding in enumerate(self._bindings):
            callee, partition = binding.callee, partition_of[node]
            ends = (*arguments[node], tuple(inlets[node]), tuple(outlets[node]))
            if isinstance(callee, ForeignCallee):
                nodes.append(Node(node, self._names[node], callee.actor, partition, callee.call, *ends, callee.streams))
            else:
                method = callee[1]
                traits = method.streams, method.batching, binding.copy
                nodes.append(
                    Node(node, self._names[node], partitions[partition].actor, partition, method.name, *ends, *traits)
                )
        feeds, outputs = tuple(outlets[CALLER]), tuple(inlets[CALLER])
        name, signature = self._traced.name, self._traced.signature
        return Plan(
            name, signature, partitions, tuple(nodes), feeds, outputs, result, sequential, *self._choices(pools)
        )

    def _choices(
        self, pools: dict[int | None, int]
    ) -> tuple[tuple[tuple[int, ...], ...], dict[int, Key], dict[int, int]]:
        """Return the plan's `spreads`, `keys` and `twins`. `pools` maps a target to its replica choice's position."""
        spreads: dict[Hashable, tuple[int, ...]] = defaultdict(tuple)
        keys, twins = {}, {}
        firsts: dict[Hashable, int] = {}
        for (pool, affinity), target in self._target_ids.items():
            if (position := pools.get(target)) is None:
                continue
            if affinity is None and (first := firsts.setdefault(self.targets[target].likeness, position)) != position:
                twins[position] = first
            elif affinity is not None and affinity[0] == SPREAD:
                spreads[pool] += (position,)
            elif affinity is not None and affinity[0] == KEYED:
                keys[position] = self._keys[affinity[1]]
        return tuple(spreads.values()), keys, twins

    def _place(self, binding: Binding, default: str | None) -> int:
        """Return the index of the partition that runs a binding. Add the partition and its target if they are new."""
        if isinstance(binding.callee, ForeignCallee):
            if default is not None and binding.callee.key is not None:
                raise CompileError(
                    f"{binding.name} belongs to a plain Ray actor or a keyed actor, which may lack the concurrency "
                    f"group {default!r}. Leave out compile(concurrency_group=...), and set the group on each node."
                )
            return self._partitions.setdefault((None, None), len(self._partitions))
        target, method = binding.callee
        group = next((name for name in (binding.group, method.group, default) if name is not None), None)
        target.spec.check_group(method.name, group)
        key = target.key, self._affinity(binding, target)
        if key not in self._target_ids:
            self._target_ids[key] = len(self.targets)
            self.targets.append(target)
        return self._partitions.setdefault((self._target_ids[key], group), len(self._partitions))

    def _affinity(self, binding: Binding, target: Target) -> Affinity:
        if not target.pooled or (binding.key is None and not binding.spread):
            return None
        if binding.key is None:
            self._spread[target.key] += 1
            return SPREAD, (self._spread[target.key] - 1) % max(MAX_AFFINITIES, len(target.replicas))
        key = binding.key
        if isinstance(key, OpenKey):
            # Take the key's sources from the end of `after`, where tracing has translated any foreign nodes among them.
            origins = [
                source_and_path(hole.node) for node in binding.after[-len(key.sources) :] for hole in holes(node)
            ]
            key = OpenKey(
                key.skeleton, [(self._ids[s] if isinstance(s, Binding) else CALLER, path) for s, path in origins]
            )
        if (affinity := self._key_affinities.setdefault(capture(key), len(self._keys))) == len(self._keys):
            self._keys.append(key)
        return KEYED, affinity

    def _inlet(self, source: int, target: int, carries: Carries) -> _DraftEdge:
        """Return the edge from a source to a target, adding it if there is none.

        An edge that brings a value also tells that its source has ended, so it doubles as a signal. A stream or a turn
        edge does not, and so is kept as a separate edge.
        """
        inlets = self._inlets[target]
        key = source, carries in (Carries.STREAM, Carries.TURN)
        if key not in inlets:
            inlets[key] = _DraftEdge(len(inlets), carries)
        return inlets[key]

    def _connect_node(self, node: int, binding: Binding) -> tuple[tuple[Template, ...], dict[str, Template]]:
        """Add the edges for a node's arguments and for its `after=`. Return the new templates of the arguments."""
        args = tuple([self._connect(node, template) for template in binding.args])
        kwargs = {name: self._connect(node, template) for name, template in binding.kwargs.items()}
        for template in binding.after:
            for hole in holes(template):
                source, _ = source_and_path(hole.node)
                if isinstance(source, Binding):
                    self._inlet(self._ids[source], node, Carries.SIGNAL)
        return args, kwargs

    def _connect(self, target: int, template: Template) -> Template:
        """Replace each hole in a template with an `InletPart`, adding the hole's path to an edge into `target`."""

        def to_inlet_part(hole: Hole) -> InletPart:
            source, path = source_and_path(hole.node)
            if not isinstance(source, Binding):
                inlet = self._inlet(CALLER, target, Carries.VALUE)
            elif source.streams:
                inlet = self._inlet(self._ids[source], target, Carries.STREAM)
                self._check_reader(source, target, path, again=bool(inlet.parts))
            else:
                inlet = self._inlet(self._ids[source], target, Carries.VALUE)
            inlet.parts.append(path)
            return InletPart(inlet.position, len(inlet.parts) - 1)

        return substitute(template, to_inlet_part)

    def _check_reader(self, stream: Binding, target: int, path: Path, again: bool) -> None:
        """Raise if `target` cannot read a stream in this way. `again` says that it already reads the stream."""
        reader = "the graph's result" if target == CALLER else self._names[target]
        if path:
            raise CompileError(f"{stream.name} is a stream, so {reader} cannot select from it. Select from each item.")
        check_stream_reader(stream.name, reader, None if target == CALLER else self._bindings[target].callee, again)

    def _check_result(self, result: Template) -> None:
        for (source, _), inlet in self._inlets[CALLER].items():
            if inlet.carries is Carries.STREAM and not isinstance(result, InletPart):
                raise CompileError(
                    f"The stream {self._names[source]} is inside the graph's result, but a stream can only be the "
                    "whole result. Return it alone, or reduce it in another node."
                )

    def _add_sinks(self) -> None:
        """Give every node a path to the caller, by adding a signal from each node whose end nothing waits for."""
        awaited = {source for inlets in self._inlets.values() for source, is_stream in inlets if not is_stream}
        for node in range(len(self._bindings)):
            if node not in awaited:
                self._inlet(node, CALLER, Carries.SIGNAL)

    def _add_order(self) -> None:
        """For a sequential graph, chain each actor's nodes with ordering edges, in the order in which they were bound.

        A turn edge leads from the actor's last node to its first node in the next execution.
        """
        actors: dict[Hashable, list[int]] = defaultdict(list)
        for node, binding in sorted(enumerate(self._bindings), key=lambda pair: pair[1].order):
            callee = binding.callee
            pooled = not isinstance(callee, ForeignCallee) and callee[0].pooled
            if pooled or binding.streams or (not isinstance(callee, ForeignCallee) and callee[1].batching):
                what = "runs on a pool" if pooled else "is a stream" if binding.streams else "is a batch"
                raise CompileError(
                    f"{binding.name} {what}, which a sequential graph cannot keep in order. Leave out sequential=True."
                )
            actors[callee.key if isinstance(callee, ForeignCallee) else callee[0].key].append(node)
        actors.pop(None, None)  # Ray's tasks have no order to keep.
        for nodes in actors.values():
            for earlier, later in itertools.pairwise(nodes):
                self._inlet(earlier, later, Carries.ORDER)
            self._inlet(nodes[-1], nodes[0], Carries.TURN)
        waits = {node: [s for s, is_turn in self._inlets[node] if not is_turn] for node in range(len(self._bindings))}
        try:
            graphlib.TopologicalSorter(waits).prepare()
        except graphlib.CycleError:
            raise CompileError(
                "The nodes of a plain Ray actor were bound on several handles, so their order is not known. "
                "Bind them all on one handle."
            ) from None

    def _add_triggers(self) -> None:
        """Add a signal from the caller to each node that no other edge of its own execution would start."""
        for node in range(len(self._bindings)):
            if all(inlet.carries is Carries.TURN for inlet in self._inlets[node].values()):
                self._inlet(CALLER, node, Carries.SIGNAL)

    def _edges(self, partition_of: list[int]) -> tuple[dict[int, list[Edge]], dict[int, list[Edge]]]:
        """Turn the drafts into `Edge`s. Return the inlets and the outlets of each node and of the caller."""
        inlets: dict[int, list[Edge]] = defaultdict(list)
        outlets: dict[int, list[Edge]] = defaultdict(list)
        partitions = [*partition_of, CALLER]  # CALLER is -1, so partitions[CALLER] is CALLER.
        late = self._late_readers()
        ids = itertools.count()
        for target, sources in self._inlets.items():
            for (source, _), inlet in sources.items():
                ends = source, target, partitions[source], partitions[target]
                name = "the caller" if source == CALLER else self._names[source]
                traits = (source, target) in late, target != CALLER and self._bindings[target].readonly
                to_mesh = target != CALLER and self._bindings[target].on_mesh
                edge = Edge(next(ids), *ends, inlet.carries, tuple(inlet.parts), name, *traits, to_mesh=to_mesh)
                inlets[target].append(edge)
                outlets[source].append(edge)
        return inlets, outlets

    def _late_readers(self) -> set[tuple[int, int]]:
        """Return the `(source, reader)` pairs of the stream edges on which backpressure could deadlock. See
        `Edge.late`.

        A reader that has to wait for some stream to end does not read its own stream meanwhile, and so holds up that
        stream and all the streams upstream of it. The reader is late if a stream that it waits for may be held up in
        that way, by itself or by another reader.
        """
        if not any(binding.streams for binding in self._bindings):
            return set()
        waiting, held_up = [], 0
        # Two bit sets for each node: the streams upstream of it, and the streams that may have to end before it starts.
        upstream = [0] * len(self._bindings)
        ended = [0] * len(self._bindings)
        bits: dict[int, int] = {}
        for node, binding in enumerate(self._bindings):
            sources = [(source, inlet) for (source, _), inlet in self._inlets[node].items() if source != CALLER]
            for source, inlet in sources:
                upstream[node] |= upstream[source]
                ended[node] |= ended[source] if inlet.carries is Carries.STREAM else upstream[source]
            for source, inlet in sources:
                if inlet.carries is Carries.STREAM and ended[node]:
                    waiting.append((source, node))
                    held_up |= upstream[source]
            if binding.streams:
                upstream[node] |= bits.setdefault(node, 1 << len(bits))
        return {(source, node) for source, node in waiting if ended[node] & held_up}


def _numbered(names: list[str]) -> list[str]:
    """Make names unique, by adding `#2`, `#3` and so on to the repeats."""
    counts: dict[str, int] = {}
    numbered = []
    for name in names:
        count = counts[name] = counts.get(name, 0) + 1
        numbered.append(name if count == 1 else f"{name}#{count}")
    return numbered
