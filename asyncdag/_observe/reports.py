"""The records that `statistics` and `pending` give."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from .._actor.histograms import percentile
from .._actor.records import Tally
from .._graph.plans import Plan
from .diagrams import loop_name, one_line, table
from .probes import Sighting

_MAX_SHOWN = 50


@dataclass(frozen=True)
class NodeStatistics:
    actor: str
    group: str | None
    calls: int
    """Those that have ended, in any way."""
    errors: int
    queued: float
    """Seconds, over all calls, from having their inputs to having a slot."""
    running: float
    """Seconds, over all calls, from start to end."""
    p50: float
    p90: float
    p99: float
    """Seconds from start to end that this percentage of the calls took at most, to within a third."""
    replicas: Mapping[str, NodeStatistics] = field(hash=False)
    """If it runs on a pool, the same for each replica."""


@dataclass(frozen=True, repr=False)
class Statistics:
    nodes: Mapping[str, NodeStatistics]
    unanswered: tuple[str, ...]
    """For each actor whose figures are missing, why."""

    def __repr__(self) -> str:
        rows = [("node", "calls", "errors", "mean queued", "mean running", "p99 running")]
        for name, node in self.nodes.items():
            means = [
                f"{1000 * total / node.calls:.3f} ms" if node.calls else "" for total in (node.queued, node.running)
            ]
            tail = f"{1000 * node.p99:.3f} ms" if node.calls else ""
            rows.append((one_line(name), str(node.calls), str(node.errors), means[0], means[1], tail))
        return "\n".join([table(rows), *self.unanswered])


def sum_tallies(
    plan: Plan, tallies: Mapping[str, Iterable[tuple[str, Tally]]], pools: Container[str], unanswered: tuple[str, ...]
) -> Statistics:
    """`tallies` has those of each actor, by its name."""
    by_node: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for actor, some in tallies.items():
        for name, tally in some:
            by_node[name][actor].add(tally)
    nodes = {}
    for node in plan.nodes:
        place, by_actor = (node.actor, plan.sites[node.site].group), by_node[node.name]
        replicas = {actor: _figures(actor, place[1], tally, {}) for actor, tally in by_actor.items()}
        total = functools.reduce(Tally.add, by_actor.values(), Tally())
        nodes[node.name] = _figures(*place, total, replicas if node.actor in pools else {})
    return Statistics(MappingProxyType(nodes), unanswered)


def _figures(actor: str, group: str | None, tally: Tally, replicas: dict[str, NodeStatistics]) -> NodeStatistics:
    p50, p90, p99 = (percentile(tally.buckets, share) for share in (0.5, 0.9, 0.99))
    totals = tally.calls, tally.errors, tally.queued, tally.running
    return NodeStatistics(actor, group, *totals, p50, p90, p99, replicas)


@dataclass(frozen=True)
class PendingNode:
    name: str
    actor: str
    loop: str
    state: str
    file: str | None = None
    line: int | None = None
    function: str | None = None

    def __str__(self) -> str:
        place = f', at File "{self.file}", line {self.line}, in {self.function}' if self.file else ""
        return one_line(f"{self.name} ({self.actor}, {self.loop}): {self.state}{place}")


def pending_node(plan: Plan, sighting: Sighting) -> PendingNode:
    node = plan.nodes[sighting.node]
    file, line, function = sighting.place or (None, None, None)
    return PendingNode(node.name, node.actor, loop_name(plan.sites[node.site]), sighting.state, file, line, function)


@dataclass(frozen=True)
class PendingExecution:
    execution: str
    """The same as its nodes' `current().execution`."""
    state: str
    nodes: tuple[PendingNode, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join([f"Execution {self.execution}: {self.state}", *map(str, self.nodes)])


@dataclass(frozen=True, repr=False)
class Pending:
    """A sequence of the executions in flight, oldest first."""

    executions: tuple[PendingExecution, ...]
    unanswered: tuple[str, ...]
    """For each actor whose nodes are missing, why."""

    def __len__(self) -> int:
        return len(self.executions)

    def __iter__(self) -> Iterator[PendingExecution]:
        return iter(self.executions)

    def __getitem__(self, index: int) -> PendingExecution:
        return self.executions[index]

    def __repr__(self) -> str:
        lines = [str(execution) for execution in self.executions[:_MAX_SHOWN]] or ["No execution is in flight."]
        if len(self) > _MAX_SHOWN:
            lines.append(f"And {len(self) - _MAX_SHOWN:,} more.")
        return "\n".join([*lines, *self.unanswered])
