"""The plan of one piece of an awaiting execution, made from the piece's shape.

A piece is some nodes that stand or fall together. What it takes from an earlier piece comes from a *recall*: a node of
the library's, on the loop that holds that value. So such values travel along ordinary edges.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._codec.values import capture, restore
from .._routing.keys import OpenKey
from .placeholders import Binding, Foreign, Inputs, Path, Placeholder, Target
from .planning import RECALLED, Lane, Planner
from .plans import CALLER, RECALL, TEE, Carries, Edge, Node, Plan
from .specs import MethodSpec
from .templates import Hole, Nest, Template
from .tracing import Traced

NODE, CONSTANT, GAP, AFTER = "ncga"
"""A call's form has a letter for each argument, then one for each node inside its constants, and for each `after=`."""

FrozenPath: TypeAlias = tuple[tuple[bool | None, Any], ...]
"""A `Path` that can be hashed. `(None, payload)` stands for a key that is neither an `int` nor a `str`."""
Form: TypeAlias = str | tuple[str, ...]
"""The letters, followed by the names of the keyword arguments if there are any."""
Source: TypeAlias = tuple[int, FrozenPath]
"""The index of a call, or that of a recall inverted, and what is selected from its value."""
Words: TypeAlias = tuple[Any, ...]
"""The `Source`s that the function takes, after their number. Then for each call, last first: the key of its `Use`,
its `Form`, and the `Source`s of the nodes that it takes. It is flat, as it is made and hashed for every piece."""
RecallShape: TypeAlias = tuple[str, int | None, bool]
"""The key of the held node's `Use`, a lane if it is off the execution's replica, and if it is a shared stream."""
Shape: TypeAlias = tuple[Words, bool, tuple[RecallShape, ...]]
"""The second says whether the last call's value is held."""


@dataclass(slots=True, eq=False)
class Use:
    """A method, with its options."""

    key: str
    """It is the same for uses that are alike, and keeps no actor alive."""
    callee: tuple[Target, MethodSpec] | Foreign
    name: str
    target: Any = None
    """Its actor or pool, unless that is a plain Ray actor."""
    streams: bool = False
    group: str | None = None
    copy: bool = True
    readonly: bool = False
    spread: bool = False
    keyed: bool = False
    eager: bool = False
    """For a stream: whether it runs to its end even if nothing reads it, as in a fixed graph."""


class Binder(Protocol):
    """An awaiting execution, as the code of its function finds it."""

    def bind(self, use: Use, args: tuple[Any, ...], kwargs: dict[str, Any], after: tuple[object, ...]) -> Any: ...

    def set_key(self, node: Any, key: int | OpenKey | None) -> None:
        """Give a node that has just been bound its key."""

    def adopt(self, foreign: object) -> Any:
        """Return a node, or a list of values, for a node of the backend's own kind of graph."""

    def owns(self, scope: object) -> bool:
        """Return whether this is its scope, as opposed to one that its function has opened."""


BINDER: ContextVar[Binder | None] = ContextVar("asyncdag.binder", default=None)


def freeze(key: object) -> tuple[bool | None, Any]:
    # Within a tuple, or `True` would be its own payload, and equal to `1.0`.
    return (False, key) if type(key) is int or type(key) is str else (None, capture((key,)))


def thaw(path: FrozenPath) -> Path:
    return tuple([(False, restore(key)[0]) if kind is None else (kind, key) for kind, key in path])


class PiecePlan(NamedTuple):
    """Its nodes are the recalls and then the calls, first first. A held stream's tee follows them."""

    plan: Plan
    target_nodes: list[int]
    """A node on each of the plan's targets."""
    pinned: list[tuple[int, int]]
    """The choices of a replica that are the execution's, each with the index of its target."""
    recalled: list[tuple[int, int]]
    """Those that follow a held node's, each with the index of its recall."""
    keyed: list[tuple[int, int]]
    """Those that go by a key, each with the index of its call, last first."""


def plan_piece(
    title: str, shape: Shape, uses: Sequence[Use], name: Callable[[Use], str], group: str | None
) -> PiecePlan:
    """`uses` has that of each recall's held node, and then those of the calls, first first."""
    return _PiecePlanner(title, shape, uses, name).plan_piece(group)


class _PiecePlanner(Planner):
    def __init__(self, title: str, shape: Shape, uses: Sequence[Use], name: Callable[[Use], str]) -> None:
        words, self._holds, recalls = shape
        outputs, calls = _parse(words)
        self._inputs: Placeholder[Any] = Placeholder(Inputs(None))
        self._recalls = [_binding(use, (Hole(self._inputs[0]),), {}, method=RECALL) for use in uses[: len(recalls)]]
        lanes = [None if lane is None else (RECALLED, lane) for _, lane, _ in recalls]
        self._lanes: dict[Binding, Lane] = dict(zip(self._recalls, lanes, strict=True))
        self._may_be_held_up = any(shared for _, _, shared in recalls)
        self._gaps: dict[Binding, tuple[Template, ...]] = {}
        self._gap_slots: dict[int, tuple[Template, ...]] = {}
        self._calls: dict[int, Binding] = {}
        for index in reversed(range(len(calls))):
            self._calls[index] = self._call(uses[-1 - index], *calls[index])
            if uses[-1 - index].keyed:
                self._calls[index].key = index  # in place of its digest, which each execution has its own of
        bindings, names = [*self._recalls, *self._calls.values()], [name(use) for use in uses]
        self._tee = None
        if self._holds and uses[-1].streams:
            self._tee = _binding(uses[-1], (self._hole((0, ())),), {}, method=TEE)
            bindings.append(self._tee)
            names.append(names[-1])
        wanted = tuple(map(self._hole, outputs)) if self._tee is None else (Hole(Placeholder(self._tee)),)
        super().__init__(Traced(title, None, bindings, wanted[0] if len(wanted) == 1 else Nest(list, None, wanted)))
        self._names = names

    def _hole(self, source: Source) -> Hole:
        index, path = source
        return Hole(Placeholder(self._calls[index] if index >= 0 else self._recalls[~index], thaw(path)))

    def _call(self, use: Use, form: str, keywords: list[str], sources: list[Source]) -> Binding:
        holes: Iterator[Hole] = map(self._hole, sources)
        count = len(form.rstrip(GAP + AFTER))
        values = [next(holes) if form[at] == NODE else Hole(self._inputs[at]) for at in range(count)]
        positional = count - len(keywords)
        binding = _binding(use, tuple(values[:positional]), dict(zip(keywords, values[positional:], strict=True)))
        self._gaps[binding] = tuple([next(holes) for _ in range(form.count(GAP))])
        binding.after = tuple(holes)
        return binding

    def _lane(self, binding: Binding, target: Target) -> Lane:
        if binding not in self._lanes:
            self._lanes[binding] = (
                self._lanes[self._calls[0]] if binding is self._tee else super()._lane(binding, target)
            )
        return self._lanes[binding]

    def _connect_node(self, node: int, binding: Binding) -> tuple[tuple[Template, ...], dict[str, Template]]:
        # First, since the edges that bring values come before those of `after=`.
        self._gap_slots[node] = tuple([self._connect(node, hole) for hole in self._gaps.get(binding, ())])
        return super()._connect_node(node, binding)

    def _late_readers(self) -> set[tuple[int, int]]:
        late = super()._late_readers()
        if self._may_be_held_up:  # what a reader waits for may need that stream to end, in another piece
            for node, inlets in self._inlets.items():
                if any(source != CALLER and not is_stream for source, is_stream in inlets):
                    late |= {(source, node) for source, is_stream in inlets if is_stream}
        return late

    def plan_piece(self, group: str | None) -> PiecePlan:
        plan = self.plan(group, sequential=False)
        nodes = [self._with_gaps(node) for node in plan.nodes]
        if self._holds and self._tee is None:
            last = nodes[-1]
            # It goes first, so that the value is held by the time that the caller hears.
            hold = Edge(-1, last.id, last.id, last.site, last.site, Carries.HOLD, ((),))
            nodes[-1] = last._replace(outlets=(hold, *last.outlets))
        firsts = {plan.sites[node.site].target: node.id for node in reversed(nodes)}
        pooled = [(lane, target) for (_, lane), target in self._target_ids.items() if self.targets[target].pooled]
        return PiecePlan(
            dataclasses.replace(plan, nodes=tuple(nodes), keys={}, awaits=True),
            [firsts[target] for target in range(len(self.targets))],
            [(position, target) for position, (lane, target) in enumerate(pooled) if lane is None],
            [
                (position, firsts[target])
                for position, (lane, target) in enumerate(pooled)
                if lane and lane[0] == RECALLED
            ],
            [(position, key) for position, key in plan.keys.items() if isinstance(key, int)],
        )

    def _with_gaps(self, node: Node) -> Node:
        if not (gaps := self._gap_slots[node.id]):
            return node
        inlets = [edge._replace(has_gaps=edge.source == CALLER) for edge in node.inlets]
        return node._replace(gaps=gaps, inlets=tuple(inlets))


def _parse(words: Words) -> tuple[list[Source], list[tuple[str, list[str], list[Source]]]]:
    """Return what the function takes, and each call's letters, keywords and sources."""
    rest = iter(words)

    def sources(count: int) -> list[Source]:
        return [(next(rest), next(rest)) for _ in range(count)]

    outputs = sources(next(rest))
    calls = []
    for _key in rest:
        form: Form = next(rest)
        letters, *keywords = (form,) if isinstance(form, str) else form
        calls.append((letters, keywords, sources(len(letters) - letters.count(CONSTANT))))
    return outputs, calls


def _binding(use: Use, args: tuple[Template, ...], kwargs: dict[str, Template], method: str | None = None) -> Binding:
    """With a `method`, it is a node of the library's, on the loop that the use's own would be on."""
    callee = use.callee
    if method is None:
        return Binding(callee, args, kwargs, (), use.group, use.copy, use.readonly, use.spread, trace=None)
    if isinstance(callee, Foreign):
        return Binding(dataclasses.replace(callee, call=method), args, kwargs, trace=None)
    target, spec = callee
    spec = dataclasses.replace(spec, name=method, streams=use.streams and method == RECALL, batching=None)
    return Binding((target, spec), args, kwargs, (), use.group, use.copy, trace=None)
