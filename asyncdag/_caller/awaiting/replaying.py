"""Running a fixed graph in which a node's value is a key.

Its attempts could not know their replicas when they start. So each execution binds the plan's nodes anew, as an
awaiting function would, and a keyed node is sent when its key has come.
"""

from __future__ import annotations

from typing import Any

from ..._graph.placeholders import Foreign, select
from ..._graph.plans import CALLER, Carries, Edge, Node, Plan
from ..._graph.retries import Policy
from ..._graph.shapes import Use
from ..._graph.templates import fill
from ..._routing.keys import parse
from ..deployments.endpoints import Callee, Targets
from ..executions.executors import Executor, check_alive
from .executions import AwaitingExecution
from .executors import AwaitingExecutor


def has_node_keys(plan: Plan) -> bool:
    return any(source != CALLER for key in plan.keys.values() if not isinstance(key, int) for source, _ in key.sources)


class ReplayExecutor(AwaitingExecutor):
    """It is inspected as the fixed graph that it is."""

    def __init__(self, plan: Plan, policy: Policy, max_in_flight: int) -> None:
        super().__init__(plan, None, policy, max_in_flight)

    def _name(self, use: Use) -> str:
        return use.name

    def outline(self) -> Plan:
        return self.plan

    def named(self, targets: Targets) -> list[tuple[str, Callee]]:
        return Executor.named(self, targets)


class ReplayedExecution(AwaitingExecution):
    def __init__(self, executor: Any, targets: Targets, args: tuple[Any, ...]) -> None:
        super().__init__(executor, self._replay, args, {})
        self.targets = targets

    async def prepare(self) -> None:
        check_alive([target.replicas[0] for target in self.targets if not target.pooled])

    async def _replay(self, *args: Any) -> Any:
        plan = self.plan
        values: dict[int, Any] = {CALLER: args}
        for node in plan.nodes:
            inlets = _brought(node.inlets, values)
            signals = [edge for edge in node.inlets if edge.carries is Carries.SIGNAL and edge.source != CALLER]
            positional = tuple([fill(template, inlets) for template in node.args or ()])
            named = {name: fill(template, inlets) for name, template in node.kwargs.items()}
            use = _use(plan, node, self.targets)
            values[node.id] = self.bind(use, positional, named, tuple([values[edge.source] for edge in signals]))
            if use.keyed:
                key = plan.keys[plan.pools[node.site]]
                parts = [] if isinstance(key, int) else [select(path, values[source]) for source, path in key.sources]
                self.set_key(values[node.id], key if isinstance(key, int) else parse(key.filled(parts)))
        return fill(plan.result, _brought(plan.outputs, values))

    def end(self) -> None:
        super().end()
        self._function = id  # which was a cycle


def _brought(edges: tuple[Edge, ...], values: dict[int, Any]) -> list[list[Any]]:
    return [[select(path, values[edge.source]) for path in edge.parts] for edge in edges]


def _use(plan: Plan, node: Node, targets: Targets) -> Use:
    site = plan.sites[node.site]
    if site.target is None or not isinstance(node.method, str):
        return Use(node.name, Foreign(node.id, node.actor, node.name, node.method), node.name)
    target = targets[site.target]
    spread = any(site.pool in positions for positions in plan.spreads)
    options = site.group, node.copy, any(edge.readonly for edge in node.inlets), spread, site.pool in plan.keys
    return Use(node.name, (target, target.spec.methods[node.method]), node.name, target, node.streams, *options, True)
