"""Plans for the subgraphs of a function that awaits, and the interface through which `.bind` reaches such an execution.

A subgraph is a group of nodes that are sent together. Its *shape* is a hashable description of its methods and edges,
without its constants. The engine caches plans by shape, and calls `plan_subgraph` only for a shape that it lacks.

A subgraph reads a value of an earlier subgraph through a *recall node*: an internal node on the loop that holds the
value. From there the value travels along ordinary edges.

In this module, a subgraph's "calls" are the nodes that the user bound, as opposed to its internal nodes. A shape
indexes them in reverse, so call 0 is the last one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._wire.values import capture, restore
from .keys import OpenKey
from .placeholders import Binding, ForeignCallee, GraphInputs, Path, Placeholder, Target
from .plan import CALLER, RECALL, TEE, Carries, Edge, Node, Plan
from .planner import RECALLED, Affinity, Planner
from .specs import MethodSpec
from .templates import Container, Hole, Template
from .tracer import TracedGraph

NODE, CONSTANT, GAP, AFTER = "ncga"
"""The letters of a `Form`. Each argument is a `NODE` or a `CONSTANT`. Then comes a `GAP` for each node that is nested
inside the constants, and an `AFTER` for each node of `after=`."""

FrozenPath: TypeAlias = tuple[tuple[bool | None, Any], ...]
"""A hashable `Path`. An item's key that is neither an `int` nor a `str` is encoded, as `(None, payload)`."""
Form: TypeAlias = str | tuple[str, ...]
"""The layout of one call's arguments: a string of letters or, if there are keyword arguments, a tuple of that string
and their names."""
Source: TypeAlias = tuple[bool, int, FrozenPath]
"""Where an input comes from: whether from a recall node (or else from a call), that node's index, and a path."""
FlatCalls: TypeAlias = tuple[Any, ...]
"""A subgraph's calls and edges, as one flat tuple, because it is built and hashed for every subgraph that is sent.

It starts with the number of values that the function awaits, and a `Source` for each. Then come the calls, in reverse.
Each has its `MethodUse.key`, its `Form`, and a `Source` for each letter but `CONSTANT`. A `Source` takes three items.
"""
RecallShape: TypeAlias = tuple[str, int | None, bool, bool]
"""Describes one recall node, in four items:

- the `MethodUse.key` of the node that produced the held value;
- an affinity number if the value may be on another replica than the execution's default one, and otherwise `None`;
- whether the value is a stream that is shared with other readers;
- whether the caller holds the value in place of its producer.
"""
Shape: TypeAlias = tuple[FlatCalls, tuple[Carries, ...], tuple[RecallShape, ...]]
"""Everything that a subgraph's plan depends on.

The second item lists the last call's `FOR_LATER` edges: none, or a `HOLD` and perhaps a `BACKUP` or a `DIGEST`.
"""


@dataclass(slots=True, eq=False)
class MethodUse:
    """A method of one actor or pool, with the options that it is bound with: a `Binding` without the arguments."""

    key: str
    """Equal for uses of the same target, method and options. It is a string, so cached shapes keep no actor alive."""
    callee: tuple[Target, MethodSpec] | ForeignCallee
    name: str
    target: Any = None
    """The actor or pool, or `None` for a `ForeignCallee`."""
    streams: bool = False
    group: str | None = None
    copy: bool = True
    readonly: bool = False
    spread: bool = False
    keyed: bool = False
    """Whether the node runs on a pool and has a routing key."""
    eager: bool = False
    """For a stream, whether it runs to its end even if nothing reads it, as it would in a fixed graph."""

    @property
    def loop(self) -> tuple[Hashable, str | None]:
        """A value that is equal for two uses whose nodes may run on the same loop."""
        if isinstance(self.callee, ForeignCallee):
            return None, None
        target, method = self.callee
        return target.key, self.group or method.group


class Binder(Protocol):
    """The running execution of a function that awaits, as `.bind` and other code inside the function see it.

    `_engine/dynamic/binder.py` implements it. The protocol is here so that the layers below the engine can use it.
    """

    def bind(self, use: MethodUse, args: tuple[Any, ...], kwargs: dict[str, Any], after: tuple[object, ...]) -> Any:
        """Add a node to the execution, and return the awaitable that stands for its result."""

    def set_key(self, node: Any, key: int | OpenKey | None) -> None:
        """Set the routing key of the node that has just been bound."""

    def adopt(self, foreign: object) -> Any:
        """Translate a foreign node into a node of this execution, or into a list if it only gathers other values."""

    def owns(self, scope: object) -> bool:
        """Return whether a scope is the execution's own, as opposed to one that its function has opened."""

    def is_within(self, admission: object) -> bool:
        """Return whether this `Admission` has admitted the execution, or a running execution that encloses it."""

    def as_parent(self) -> Any:
        """Return the `Parent` that gives ids to the work that the function starts. It may be `None` after the end."""


BINDER: ContextVar[Binder | None] = ContextVar("asyncdag.binder", default=None)
"""The binder of the awaiting function that runs in this context, if any."""


def freeze(key: object) -> tuple[bool | None, Any]:
    """Return the element of a `FrozenPath` that selects the item with this key."""
    # The key is wrapped in a tuple to get a pickle. Otherwise `True` would be its own payload, and equal to `1.0`.
    return (False, key) if type(key) is int or type(key) is str else (None, capture((key,)))


def thaw(path: FrozenPath) -> Path:
    """Return the `Path` that a frozen path stands for."""
    return tuple([(False, restore(key)[0]) if kind is None else (kind, key) for kind, key in path])


def shape_of_call(use: MethodUse, positional: int, keywords: Collection[str]) -> Shape:
    """Return the shape of one call whose arguments are all constants, and whose result goes only to the caller."""
    letters = CONSTANT * (positional + len(keywords))
    return (1, False, 0, (), use.key, (letters, *keywords) if keywords else letters), (), ()


class SubgraphPlan(NamedTuple):
    """The plan for one shape, and what the engine needs to choose its actors and replicas.

    The plan's nodes are the recall nodes, then the calls in the order in which they were bound, and last a tee node if
    the subgraph's result is a held stream.
    """

    plan: Plan
    target_nodes: list[int]
    """For each of the plan's targets, the id of a node that runs on it."""
    recalled: list[tuple[int, int]]
    """The replica choices that must be the holder of a value: each choice's position, and its recall node's index."""
    keyed: list[tuple[int, int]]
    """The replica choices that are routed by a key: each choice's position, and its call's index in the shape."""


def plan_subgraph(
    title: str, shape: Shape, uses: Sequence[MethodUse], name: Callable[[MethodUse], str], group: str | None
) -> SubgraphPlan:
    """Make the plan for a shape.

    `uses` has, for each recall node, the use that produced its value, and then the calls' uses in the order in which
    they were bound. `name` returns the name to show for a use's node, and `group` is the default concurrency group.
    """
    return _SubgraphPlanner(title, shape, uses, name).plan_subgraph(group)


class _SubgraphPlanner(Planner):
    """Rebuilds bindings from a shape, and plans them as if they had been traced.

    Constants are not part of a shape, so they are planned as inputs, which the caller sends along each node's feed.
    """

    def __init__(self, title: str, shape: Shape, uses: Sequence[MethodUse], name: Callable[[MethodUse], str]) -> None:
        flat_calls, self._for_later, recalls = shape
        outputs, calls = _parse(flat_calls)
        self._inputs: Placeholder[Any] = Placeholder(GraphInputs(None))
        self._recalls = [
            _binding(_on_the_caller(use) if moved else use, (Hole(self._inputs[0]),), {}, method=RECALL)
            for use, (_, _, _, moved) in zip(uses, recalls, strict=False)
        ]
        affinities = [None if affinity is None else (RECALLED, affinity) for _, affinity, _, _ in recalls]
        self._affinities: dict[Binding, Affinity] = dict(zip(self._recalls, affinities, strict=True))
        self._may_be_held_up = any(shared for _, _, shared, _ in recalls)
        self._gap_holes: dict[Binding, tuple[Template, ...]] = {}
        self._gap_templates: dict[int, tuple[Template, ...]] = {}
        self._calls: dict[int, Binding] = {}
        for index in reversed(range(len(calls))):
            self._calls[index] = self._call(uses[-1 - index], *calls[index])
            if uses[-1 - index].keyed:
                self._calls[index].key = index  # The real digest differs between executions.
        bindings, names = [*self._recalls, *self._calls.values()], [name(use) for use in uses]
        self._tee = None
        if self._for_later and uses[-1].streams:
            self._tee = _binding(uses[-1], (self._hole((False, 0, ())),), {}, method=TEE)
            bindings.append(self._tee)
            names.append(names[-1])
        wanted = tuple(map(self._hole, outputs)) if self._tee is None else (Hole(Placeholder(self._tee)),)
        super().__init__(
            TracedGraph(title, None, bindings, wanted[0] if len(wanted) == 1 else Container(list, None, wanted))
        )
        self._names = names

    def _hole(self, source: Source) -> Hole:
        is_recall, index, path = source
        return Hole(Placeholder(self._recalls[index] if is_recall else self._calls[index], thaw(path)))

    def _call(self, use: MethodUse, form: str, keywords: list[str], sources: list[Source]) -> Binding:
        """Return the binding of one call, given its entry in the shape."""
        holes: Iterator[Hole] = map(self._hole, sources)
        count = len(form.rstrip(GAP + AFTER))
        values = [next(holes) if form[at] == NODE else Hole(self._inputs[at]) for at in range(count)]
        positional = count - len(keywords)
        binding = _binding(use, tuple(values[:positional]), dict(zip(keywords, values[positional:], strict=True)))
        self._gap_holes[binding] = tuple([next(holes) for _ in range(form.count(GAP))])
        binding.after = tuple(holes)
        return binding

    def _affinity(self, binding: Binding, target: Target) -> Affinity:
        if binding not in self._affinities:
            self._affinities[binding] = (
                self._affinities[self._calls[0]] if binding is self._tee else super()._affinity(binding, target)
            )
        return self._affinities[binding]

    def _connect_node(self, node: int, binding: Binding) -> tuple[tuple[Template, ...], dict[str, Template]]:
        # Connect the gaps first, because the inlets that bring data must come before the signals of `after=`.
        self._gap_templates[node] = tuple([self._connect(node, hole) for hole in self._gap_holes.get(binding, ())])
        return super()._connect_node(node, binding)

    def _late_readers(self) -> set[tuple[int, int]]:
        late = super()._late_readers()
        # A shared stream also has readers in other subgraphs, so any node that a reader waits for may need it to end.
        if self._may_be_held_up:
            for node, inlets in self._inlets.items():
                if any(source != CALLER and not is_stream for source, is_stream in inlets):
                    late |= {(source, node) for source, is_stream in inlets if is_stream}
        return late

    def _add_sinks(self) -> None:
        # A backup or a digest also tells the caller that the node has finished, so the node then needs no signal.
        for carries in self._for_later[1:]:
            self._inlet(len(self._bindings) - 1, CALLER, carries).parts.append(())
        super()._add_sinks()

    def plan_subgraph(self, group: str | None) -> SubgraphPlan:
        plan = self.plan(group, sequential=False)
        nodes = [self._with_gaps(node) for node in plan.nodes]
        if self._for_later and self._tee is None:
            last = nodes[-1]
            # This outlet comes first, so that the value is already held when the caller hears that the node has ended.
            hold = Edge(-1, last.id, last.id, last.partition, last.partition, Carries.HOLD, ((),))
            nodes[-1] = last._replace(outlets=(hold, *last.outlets))
        firsts = {plan.partitions[node.partition].target: node.id for node in reversed(nodes)}
        pooled = [
            (affinity, target) for (_, affinity), target in self._target_ids.items() if self.targets[target].pooled
        ]
        return SubgraphPlan(
            dataclasses.replace(plan, nodes=tuple(nodes), keys={}, awaits=True),
            [firsts[target] for target in range(len(self.targets))],
            [
                (position, firsts[target])
                for position, (affinity, target) in enumerate(pooled)
                if affinity and affinity[0] == RECALLED
            ],
            [(position, key) for position, key in plan.keys.items() if isinstance(key, int)],
        )

    def _with_gaps(self, node: Node) -> Node:
        """If nodes are nested in a node's constants, set `Node.gaps` and mark the feed that brings the constants."""
        if not (gaps := self._gap_templates[node.id]):
            return node
        inlets = [edge._replace(has_gaps=edge.source == CALLER) for edge in node.inlets]
        return node._replace(gaps=gaps, inlets=tuple(inlets))


def _parse(flat_calls: FlatCalls) -> tuple[list[Source], list[tuple[str, list[str], list[Source]]]]:
    """Return the sources of the awaited values, and each call's letters, keywords and sources."""
    rest = iter(flat_calls)

    def sources(count: int) -> list[Source]:
        return [(next(rest), next(rest), next(rest)) for _ in range(count)]

    outputs = sources(next(rest))
    calls = []
    for _key in rest:
        form: Form = next(rest)
        letters, *keywords = (form,) if isinstance(form, str) else form
        calls.append((letters, keywords, sources(len(letters) - letters.count(CONSTANT))))
    return outputs, calls


def _on_the_caller(use: MethodUse) -> MethodUse:
    """Return a use that places a recall node on the caller's own loop, for a value that the caller holds."""
    return MethodUse(use.key, ForeignCallee(None, "the caller", use.name, RECALL), use.name)


def _binding(
    use: MethodUse, args: tuple[Template, ...], kwargs: dict[str, Template], method: str | None = None
) -> Binding:
    """Return a binding for a use. Given a `method`, bind that internal method instead, on the loop of the use."""
    callee = use.callee
    if method is None:
        return Binding(callee, args, kwargs, (), use.group, use.copy, use.readonly, use.spread, trace=None)
    streams = use.streams and method == RECALL
    if isinstance(callee, ForeignCallee):
        return Binding(dataclasses.replace(callee, call=method, streams=streams), args, kwargs, trace=None)
    target, spec = callee
    spec = dataclasses.replace(spec, name=method, streams=streams, batching=None)
    return Binding((target, spec), args, kwargs, (), use.group, use.copy, trace=None)
