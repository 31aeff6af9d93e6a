"""The records that `statistics` and `pending` give."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType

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


@dataclass(frozen=True, repr=False)
class Statistics:
    nodes: Mapping[str, NodeStatistics]
    unanswered: tuple[str, ...]
    """For each actor whose figures are missing, why."""

    def __repr__(self) -> str:
        rows = [("node", "calls", "errors", "mean queued", "mean running")]
        for name, node in self.nodes.items():
            means = [
                f"{1000 * total / node.calls:.3f} ms" if node.calls else "" for total in (node.queued, node.running)
            ]
            rows.append((one_line(name), str(node.calls), str(node.errors), means[0], means[1]))
        return "\n".join([table(rows), *self.unanswered])


def sum_tallies(plan: Plan, tallies: Iterable[tuple[str, Tally]], unanswered: tuple[str, ...]) -> Statistics:
    by_node: dict[str, list[Tally]] = defaultdict(list)
    for name, tally in tallies:
        by_node[name].append(tally)
    nodes = {
        node.name: NodeStatistics(
            node.actor,
            plan.sites[node.site].group,
            sum(tally.calls for tally in by_node[node.name]),
            sum(tally.errors for tally in by_node[node.name]),
            sum(tally.queued for tally in by_node[node.name]),
            sum(tally.running for tally in by_node[node.name]),
        )
        for node in plan.nodes
    }
    return Statistics(MappingProxyType(nodes), unanswered)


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
