"""The records that `statistics` and `pending` give."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from .._actor.histograms import percentile
from .._actor.records import Tally
from .._graph.plans import Plan, Site
from .._graph.ranks import rank_name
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
    ranks: tuple[NodeStatistics, ...] = ()
    """If it runs on a mesh, the same for each rank."""


@dataclass(frozen=True, repr=False)
class Statistics:
    nodes: Mapping[str, NodeStatistics]
    unanswered: tuple[str, ...]
    """For each actor whose figures are missing, why."""

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("node", "calls", "errors", "mean queued", "mean running", "p99 running")]
        for name, node in self.nodes.items():
            rows.append(_row(one_line(name), node))
            rows += [_row(f"  rank {number}", rank) for number, rank in enumerate(node.ranks)]
        return "\n".join([table(rows), *self.unanswered])


def _row(name: str, node: NodeStatistics) -> tuple[str, ...]:
    times = (node.queued / node.calls, node.running / node.calls, node.p99) if node.calls else (None,) * 3
    return name, str(node.calls), str(node.errors), *["" if time is None else f"{1000 * time:.3f} ms" for time in times]


def sum_tallies(
    plan: Plan,
    tallies: Mapping[str, Iterable[tuple[str, Tally]]],
    ranks: Mapping[str, Sequence[Iterable[tuple[str, Tally]]]],
    pools: Container[str],
    unanswered: tuple[str, ...],
) -> Statistics:
    """`tallies` has those of each actor, by its name, and `ranks` those of each rank of each mesh."""
    by_node: dict[str, dict[tuple[str, int | None], Tally]] = defaultdict(lambda: defaultdict(Tally))
    for actor, own in tallies.items():
        for rank, some in [(None, own), *enumerate(ranks.get(actor, ()))]:
            for name, tally in some:
                by_node[name][actor, rank].add(tally)
    nodes = {}
    for node in plan.nodes:
        site, found = plan.sites[node.site], by_node[node.name]
        actors = dict.fromkeys([actor for actor, _ in found])
        replicas = {actor: _figures(actor, site, found, [actor]) for actor in actors} if node.actor in pools else {}
        nodes[node.name] = dataclasses.replace(_figures(node.actor, site, found, actors), replicas=replicas)
    return Statistics(MappingProxyType(nodes), unanswered)


def _figures(
    name: str,
    site: Site,
    found: Mapping[tuple[str, int | None], Tally],
    actors: Collection[str],
    rank: int | None = None,
) -> NodeStatistics:
    """Add up what some actors have said of one node, or of one of its ranks."""
    tally = functools.reduce(Tally.add, [found[actor, rank] for actor in actors], Tally())
    p50, p90, p99 = (percentile(tally.buckets, share) for share in (0.5, 0.9, 0.99))
    totals = tally.calls, tally.errors, tally.queued, tally.running
    numbers = range(site.ranks if rank is None else 0)
    ranks = tuple([_figures(rank_name(name, number), site, found, actors, number) for number in numbers])
    return NodeStatistics(name, site.group, *totals, p50, p90, p99, {}, ranks)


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
    actor = node.actor if sighting.rank is None else rank_name(node.actor, sighting.rank)
    return PendingNode(node.name, actor, loop_name(plan.sites[node.site]), sighting.state, file, line, function)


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
