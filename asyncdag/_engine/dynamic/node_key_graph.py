"""`NodeKeyExecutor` and `NodeKeyDriver`, which run a fixed graph in which a node's value is a routing key.

An attempt at a fixed graph chooses all its replicas when it starts, and such a key is not known by then. So each
execution binds the plan's nodes anew, as an awaiting function would, and a node is sent once its key has arrived.

Retries are counted as they are for any fixed graph. Since the function is the library's own and can safely run again,
the execution can also be recomputed from its inputs.
"""

from __future__ import annotations

from typing import Any, cast

from ..._plan.foreign import is_node
from ..._plan.keys import parse
from ..._plan.placeholders import ForeignCallee, select
from ..._plan.plan import CALLER, Carries, Edge, Node, Plan
from ..._plan.shapes import BINDER, MethodUse
from ..._plan.templates import fill
from ..._wire.failures import unsendable
from ..._wire.payloads import Payload
from ..._wire.values import capture, restore
from ..admission import Limits
from ..deployments.endpoint import Callee, Targets
from ..executor import Executor
from ..recovery import RetryPolicy
from .binder import Binder
from .driver import DynamicDriver
from .executor import DynamicExecutor


def has_node_keys(plan: Plan) -> bool:
    """Return whether any of a plan's routing keys depends on a node, and not only on constants and inputs."""
    return any(source != CALLER for key in plan.keys.values() if not isinstance(key, int) for source, _ in key.sources)


class NodeKeyExecutor(DynamicExecutor):
    """The executor of a fixed graph that runs on the dynamic engine. Inspecting it shows the fixed graph's plan."""

    is_fixed_graph = True

    def __init__(self, plan: Plan, policy: RetryPolicy, limits: Limits) -> None:
        super().__init__(plan, None, policy, limits)

    def _name(self, use: MethodUse) -> str:
        return use.name

    def outline(self) -> Plan:
        return self.plan

    def named(self, targets: Targets) -> list[tuple[str, Callee]]:
        return Executor.named(self, targets)


class _Inputs:
    """The parts of a fixed graph's arguments that its plan selects."""

    def __init__(self, plan: Plan, args: tuple[Any, ...]) -> None:
        self._plan = plan
        self._args = args
        self._captured: list[Payload] | None = None

    def capture(self) -> None:
        """Snapshot the selected parts, so that later changes to the arguments have no effect. This is idempotent."""
        if self._captured is None:
            try:
                self._captured = [capture(parts) for parts in self._select()]
            except Exception as error:
                raise unsendable(f"An argument of {self._plan.name}", error) from error
            self._args = ()

    def _select(self) -> list[list[Any]]:
        keys = [() if isinstance(key, int) else key.sources for key in self._plan.keys.values()]
        of_keys = [[path for source, path in sources if source == CALLER] for sources in keys]
        wanted = [*[edge.parts for edge in self._plan.feeds], *of_keys]
        return [[select(path, self._args) for path in paths] for paths in wanted]

    def take(self) -> tuple[dict[int, list[Any]], dict[int, list[Any]]]:
        """Return the parts that each feed carries, by edge id, and those in each key, by its place in the route."""
        parts = iter(self._select() if self._captured is None else map(restore, self._captured))
        return {edge.id: next(parts) for edge in self._plan.feeds}, dict(zip(self._plan.keys, parts, strict=True))


class NodeKeyDriver(DynamicDriver):
    """Runs one execution of a fixed graph, with `_bind_all` as its awaiting function."""

    __slots__ = ("_inputs",)

    def __init__(self, executor: NodeKeyExecutor, targets: Targets, args: tuple[Any, ...]) -> None:
        self._inputs = inputs = _Inputs(executor.plan, args)
        super().__init__(executor, _bind_all, (executor.plan, targets, inputs, executor.caches_outputs), {}, targets)

    def capture_early(self) -> None:
        """Capture the arguments before the execution begins, as their owner is about to change them."""
        self._inputs.capture()


async def _bind_all(plan: Plan, targets: Targets, inputs: _Inputs, may_start_over: bool) -> Any:
    """Bind every node of a fixed graph's plan, and return the graph's result with nodes in place of values."""
    if may_start_over:
        inputs.capture()
    binder, (fed, in_keys) = cast(Binder, BINDER.get()), inputs.take()
    values: dict[int, Any] = {}
    for node in plan.nodes:
        inlets = _edge_values(node.inlets, fed, values)
        signals = [edge for edge in node.inlets if edge.carries is Carries.SIGNAL and edge.source != CALLER]
        positional = tuple([fill(template, inlets) for template in node.args or ()])
        named = {name: fill(template, inlets) for name, template in node.kwargs.items()}
        use = _use(plan, node, targets)
        values[node.id] = binder.bind(use, positional, named, tuple([values[edge.source] for edge in signals]))
        if use.keyed:
            if not isinstance(key := plan.keys[plan.pools[node.partition]], int):
                given = iter(in_keys[plan.pools[node.partition]])
                parts = [next(given) if at == CALLER else select(path, values[at]) for at, path in key.sources]
            binder.set_key(values[node.id], key if isinstance(key, int) else parse(key.filled(parts), is_node))
    return fill(plan.result, _edge_values(plan.outputs, fed, values))


def _edge_values(edges: tuple[Edge, ...], fed: dict[int, list[Any]], values: dict[int, Any]) -> list[list[Any]]:
    """Return the parts that each edge carries: values if it comes from the caller, and otherwise nodes."""
    return [
        fed[edge.id] if edge.source == CALLER else [select(path, values[edge.source]) for path in edge.parts]
        for edge in edges
    ]


def _use(plan: Plan, node: Node, targets: Targets) -> MethodUse:
    """Rebuild the method and options that a node of the plan was bound with."""
    partition = plan.partitions[node.partition]
    if partition.target is None or not isinstance(node.method, str):
        callee = ForeignCallee(None, node.actor, node.name, node.method, node.streams)
        return MethodUse(node.name, callee, node.name, streams=node.streams, eager=True)
    target = targets[partition.target]
    spread = any(partition.pool in positions for positions in plan.spreads)
    options = (
        partition.group,
        node.copy,
        any(edge.readonly for edge in node.inlets),
        spread,
        partition.pool in plan.keys,
    )
    method = target.spec.methods[node.method].as_node(node.copy)
    return MethodUse(node.name, (target, method), node.name, target, node.streams, *options, True)
