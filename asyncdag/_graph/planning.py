"""From traced bindings to a plan: sites, edges, and the checks on both."""

from __future__ import annotations

import graphlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from .._codec.payloads import Payload
from .._codec.values import capture
from .._errors import CompileError
from .._routing.keys import OpenKey
from .placeholders import Binding, Foreign, Path, Target, origin
from .plans import CALLER, Carries, Edge, Key, Node, Plan, Site
from .templates import Hole, Slot, Template, holes, substitute
from .tracing import Traced

LANES = 32
"""The most choices of a replica that a plan makes for one pool's spread nodes, unless the pool is larger. Further
nodes take turns with them, as every message of an attempt carries all of its choices."""

Lane: TypeAlias = tuple[str, int] | None
"""The nodes on a pool that share a choice of a replica. `None` is for all that ask for nothing else."""
SPREAD, KEYED, RECALLED = "spread", "keyed", "recalled"


@dataclass
class _Inlet:
    position: int
    carries: Carries
    parts: list[Path] = field(default_factory=list)


def make_plan(traced: Traced, group: str | None, sequential: bool) -> tuple[Plan, list[Target]]:
    """Return the plan, and the actors and pools that its sites refer to."""
    planner = Planner(traced)
    return planner.plan(group, sequential), planner.targets


class Planner:
    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._bindings = traced.bindings
        self._ids = {binding: index for index, binding in enumerate(self._bindings)}
        self._names = _numbered([binding.name for binding in self._bindings])
        self.targets: list[Target] = []
        """A pool is there once for each choice of a replica."""
        self._target_ids: dict[tuple[Hashable, Lane], int] = {}
        """By key and lane."""
        self._spread: Counter[Hashable] = Counter()
        self._keys: list[Key] = []
        self._key_lanes: dict[Payload, int] = {}
        self._sites: dict[tuple[int | None, str | None], int] = {}
        # For each node, and the caller: what it takes from each source.
        self._inlets: dict[int, dict[tuple[int, bool], _Inlet]] = defaultdict(dict)

    def plan(self, group: str | None, sequential: bool) -> Plan:
        places = [self._place(binding, group) for binding in self._bindings]
        arguments = [self._connect_node(node, binding) for node, binding in enumerate(self._bindings)]
        result = self._connect(CALLER, self._traced.result)
        self._check_result(result)
        self._add_sinks()
        if sequential:
            self._add_order()
        self._add_triggers()
        inlets, outlets = self._edges(places)
        names = {target.key: target.spec.name for target in self.targets}
        label_of = dict(zip(names, _numbered(list(names.values())), strict=True))
        labels = [label_of[target.key] for target in self.targets]
        pooled = [index for index, target in enumerate(self.targets) if target.pooled]
        pools: dict[int | None, int] = {target: pool for pool, target in enumerate(pooled)}
        sites = tuple(
            Site(None, "plain Ray actors", group)
            if target is None
            else Site(target, labels[target], group, pools.get(target), self.targets[target].spec.ranks)
            for target, group in self._sites
        )
        nodes = []
        for node, binding in enumerate(self._bindings):
            callee, site = binding.callee, places[node]
            ends = (*arguments[node], tuple(inlets[node]), tuple(outlets[node]))
            if isinstance(callee, Foreign):
                nodes.append(Node(node, self._names[node], callee.actor, site, callee.call, *ends))
            else:
                method = callee[1]
                traits = method.streams, method.batching, binding.copy
                nodes.append(Node(node, self._names[node], sites[site].actor, site, method.name, *ends, *traits))
        feeds, outputs = tuple(outlets[CALLER]), tuple(inlets[CALLER])
        name, signature = self._traced.name, self._traced.signature
        return Plan(name, signature, sites, tuple(nodes), feeds, outputs, result, sequential, *self._choices(pools))

    def _choices(
        self, pools: dict[int | None, int]
    ) -> tuple[tuple[tuple[int, ...], ...], dict[int, Key], dict[int, int]]:
        """Return the plan's `spreads`, `keys` and `twins`."""
        spreads: dict[Hashable, tuple[int, ...]] = defaultdict(tuple)
        keys, twins = {}, {}
        firsts: dict[Hashable, int] = {}
        for (pool, lane), target in self._target_ids.items():
            if (position := pools.get(target)) is None:
                continue
            if lane is None and (first := firsts.setdefault(self.targets[target].likeness, position)) != position:
                twins[position] = first
            elif lane is not None and lane[0] == SPREAD:
                spreads[pool] += (position,)
            elif lane is not None and lane[0] == KEYED:
                keys[position] = self._keys[lane[1]]
        return tuple(spreads.values()), keys, twins

    def _place(self, binding: Binding, default: str | None) -> int:
        if isinstance(binding.callee, Foreign):
            if default is not None:
                raise CompileError(
                    f"{binding.name} belongs to a plain Ray actor, which Ray kills if it lacks the concurrency group "
                    f"{default!r}. Leave out compile(concurrency_group=...), and set the group on each node."
                )
            return self._sites.setdefault((None, None), len(self._sites))
        target, method = binding.callee
        group = next((name for name in (binding.group, method.group, default) if name is not None), None)
        target.spec.check_group(method.name, group)
        key = target.key, self._lane(binding, target)
        if key not in self._target_ids:
            self._target_ids[key] = len(self.targets)
            self.targets.append(target)
        return self._sites.setdefault((self._target_ids[key], group), len(self._sites))

    def _lane(self, binding: Binding, target: Target) -> Lane:
        if not target.pooled or (binding.key is None and not binding.spread):
            return None
        if binding.key is None:
            self._spread[target.key] += 1
            return SPREAD, (self._spread[target.key] - 1) % max(LANES, len(target.replicas))
        key = binding.key
        if isinstance(key, OpenKey):
            origins = map(origin, key.sources)
            key = OpenKey(
                key.skeleton, [(self._ids[s] if isinstance(s, Binding) else CALLER, path) for s, path in origins]
            )
        if (lane := self._key_lanes.setdefault(capture(key), len(self._keys))) == len(self._keys):
            self._keys.append(key)
        return KEYED, lane

    def _inlet(self, source: int, target: int, carries: Carries) -> _Inlet:
        """Find or add an edge. One that brings a value is a signal too; a stream or a turn is not."""
        inlets = self._inlets[target]
        key = source, carries in (Carries.STREAM, Carries.TURN)
        if key not in inlets:
            inlets[key] = _Inlet(len(inlets), carries)
        return inlets[key]

    def _connect_node(self, node: int, binding: Binding) -> tuple[tuple[Template, ...], dict[str, Template]]:
        args = tuple([self._connect(node, template) for template in binding.args])
        kwargs = {name: self._connect(node, template) for name, template in binding.kwargs.items()}
        for template in binding.after:
            for hole in holes(template):
                source, _ = origin(hole.node)
                if isinstance(source, Binding):
                    self._inlet(self._ids[source], node, Carries.SIGNAL)
        return args, kwargs

    def _connect(self, target: int, template: Template) -> Template:
        def slot(hole: Hole) -> Slot:
            source, path = origin(hole.node)
            if not isinstance(source, Binding):
                inlet = self._inlet(CALLER, target, Carries.VALUE)
            elif source.streams:
                inlet = self._inlet(self._ids[source], target, Carries.STREAM)
                self._check_reader(source, target, path, again=bool(inlet.parts))
            else:
                inlet = self._inlet(self._ids[source], target, Carries.VALUE)
            inlet.parts.append(path)
            return Slot(inlet.position, len(inlet.parts) - 1)

        return substitute(template, slot)

    def _check_reader(self, stream: Binding, target: int, path: Path, again: bool) -> None:
        reader = "the graph's result" if target == CALLER else self._names[target]
        if path:
            raise CompileError(f"{stream.name} is a stream, so {reader} cannot select from it. Select from each item.")
        if again:
            raise CompileError(f"{reader} takes the stream {stream.name} twice, but can read it only once.")
        callee = None if target == CALLER else self._bindings[target].callee
        if callee is not None and (isinstance(callee, Foreign) or callee[1].batching or callee[0].spec.ranks):
            raise CompileError(
                f"{reader} cannot read the stream {stream.name}: it is a batch method or a plain Ray actor's, "
                "or runs on a mesh. Reduce the stream in another node first."
            )

    def _check_result(self, result: Template) -> None:
        for (source, _), inlet in self._inlets[CALLER].items():
            if inlet.carries is Carries.STREAM and not isinstance(result, Slot):
                raise CompileError(
                    f"The stream {self._names[source]} is inside the graph's result, but a stream can only be the "
                    "whole result. Return it alone, or reduce it in another node."
                )

    def _add_sinks(self) -> None:
        awaited = {source for inlets in self._inlets.values() for source, is_stream in inlets if not is_stream}
        for node in range(len(self._bindings)):
            if node not in awaited:
                self._inlet(node, CALLER, Carries.SIGNAL)

    def _add_order(self) -> None:
        actors: dict[Hashable, list[int]] = defaultdict(list)
        for node, binding in sorted(enumerate(self._bindings), key=lambda pair: pair[1].order):
            callee = binding.callee
            if not isinstance(callee, Foreign) and (callee[0].pooled or callee[1].streams or callee[1].batching):
                what = "runs on a pool" if callee[0].pooled else "is a stream" if binding.streams else "is a batch"
                raise CompileError(
                    f"{binding.name} {what}, which a sequential graph cannot keep in order. Leave out sequential=True."
                )
            actors[callee.key if isinstance(callee, Foreign) else callee[0].key].append(node)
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
        for node in range(len(self._bindings)):
            if all(inlet.carries is Carries.TURN for inlet in self._inlets[node].values()):
                self._inlet(CALLER, node, Carries.SIGNAL)

    def _edges(self, places: list[int]) -> tuple[dict[int, list[Edge]], dict[int, list[Edge]]]:
        inlets: dict[int, list[Edge]] = defaultdict(list)
        outlets: dict[int, list[Edge]] = defaultdict(list)
        sites = [*places, CALLER]  # so that sites[CALLER] is CALLER
        late = self._late_readers()
        ids = itertools.count()
        for target, sources in self._inlets.items():
            for (source, _), inlet in sources.items():
                ends = source, target, sites[source], sites[target]
                name = "the caller" if source == CALLER else self._names[source]
                traits = (source, target) in late, target != CALLER and self._bindings[target].readonly
                to_mesh = target != CALLER and self._bindings[target].on_mesh
                edge = Edge(next(ids), *ends, inlet.carries, tuple(inlet.parts), name, *traits, to_mesh=to_mesh)
                inlets[target].append(edge)
                outlets[source].append(edge)
        return inlets, outlets

    def _late_readers(self) -> set[tuple[int, int]]:
        """Find each reader of a stream that waits for the end of a stream which a waiting reader is holding up."""
        waiting, held_up = [], 0
        # For each node, as bits: the streams upstream of it, and those that may have to end before it starts.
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
    """Tell apart the names that occur more than once."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        counts[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return numbered
