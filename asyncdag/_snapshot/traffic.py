"""`Traffic`, which gives each method's calls between one look at a cluster and the next.

Actors keep counters for `Graph.statistics` anyway, for direct calls too. This module reads those and subtracts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from time import monotonic

from .._interfaces import Cluster
from .._plan.plan import GRAPH_IDS
from .._runtime.histograms import NodeCounters, percentile
from .._worker.actor_process import ActorProcess
from .assembly import assemble
from .outline import troubles
from .report_builder import method_name
from .reports import CounterReading, Unanswered
from .survey import survey


@dataclass(frozen=True)
class MethodTraffic:
    """One method's calls in an interval, added up over all the actors of its class. The times are in seconds."""

    method: str
    calls: int
    """The calls that ended in the interval."""
    rate: float
    errors: int
    in_flight: int
    """The calls in flight at the end of the interval."""
    p50: float | None
    p90: float | None
    p99: float | None


@dataclass(frozen=True)
class Interval:
    """The calls between two looks at a cluster."""

    seconds: float
    methods: tuple[MethodTraffic, ...]
    """The busiest first."""
    unanswered: tuple[str, ...]
    """A sentence for each actor that is left out, saying why."""


def _read(process: ActorProcess) -> CounterReading:
    """In an actor: copy its counters. A mesh call counts once, on rank 0, and the ranks' own plans are left out."""
    reading = CounterReading({}, Counter())
    for loop in list(process.loops.values()):
        for graph, record in loop.records.by_graph.copy().items():
            for node, counters in record.counters_by_node.copy().items() if graph < GRAPH_IDS else ():
                reading.counters[record.token, node] = method_name(process, node), NodeCounters().add(counters)
        for partition in list(loop.partitions.values()):
            for runner in partition.runners.values() if partition.graph < GRAPH_IDS else ():
                if not runner.node.is_internal:
                    reading.in_flight[method_name(process, runner.node.name)] += len(runner.calls)
    return reading


class Traffic:
    """Remembers each actor's latest counters, so that the actors need keep no state for `asyncdag top`."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._cluster = cluster
        self._timeout = timeout
        self._earlier: dict[str, CounterReading | Unanswered] = {}
        self._looked_at = monotonic()

    async def look(self) -> Interval:
        """Return the calls since the previous look. The first look only sets the starting point."""
        now = monotonic()
        listed, answers = await survey(self._cluster, _read, self._timeout)
        ended: dict[str, NodeCounters] = defaultdict(NodeCounters)
        in_flight: Counter[str] = Counter()
        for actor, reading in answers.items():
            earlier = self._earlier.get(actor, CounterReading({}, Counter()))
            # An actor that missed the last look has no starting point for this interval.
            if isinstance(reading, CounterReading) and isinstance(earlier, CounterReading):
                in_flight.update(reading.in_flight)
                for key, (method, counters) in reading.counters.items():
                    ended[method].add(counters)
                    if key in earlier.counters:
                        ended[method].add(earlier.counters[key][1], -1)
        seconds, self._looked_at, self._earlier = now - self._looked_at, now, answers
        methods = [_traffic(method, counters, in_flight[method], seconds) for method, counters in ended.items()]
        methods.sort(key=lambda one: (-one.calls, -one.in_flight, one.method))
        silent = {actor: answer for actor, answer in answers.items() if isinstance(answer, Unanswered)}
        return Interval(seconds, tuple(methods), tuple(troubles(assemble(listed, silent).actors)))


def _traffic(method: str, counters: NodeCounters, in_flight: int, seconds: float) -> MethodTraffic:
    p50, p90, p99 = (percentile(counters.buckets, share) if counters.calls else None for share in (0.5, 0.9, 0.99))
    return MethodTraffic(method, counters.calls, counters.calls / seconds, counters.errors, in_flight, p50, p90, p99)
