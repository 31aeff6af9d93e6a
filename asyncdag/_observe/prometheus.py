"""The collector that exports a `MetricStore` to `prometheus_client`.

A scrape reads only this process's memory. The module is imported by `enable_prometheus`, as the dependency is optional.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import REGISTRY as REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from .._runtime.histograms import BOUNDS
from .meters import EXPORTED_BOUNDS, MetricStore, NodeLabels


class MetricCollector(Collector):
    """Builds the `asyncdag_*` metrics for each scrape. It copies the tables that other threads may be updating."""

    def __init__(
        self, store: MetricStore, waiting: Callable[[], Counter[str]], replicas: Callable[[], Counter[tuple[str, str]]]
    ) -> None:
        """`waiting` counts the executions that await admission, by graph. `replicas` counts by pool and state."""
        self._store = store
        self._waiting = waiting
        self._replicas = replicas

    def describe(self) -> Iterator[Metric]:
        """Tell a registry the metrics' names. Without them, a scrape that filters by name skips this collector."""
        return MetricCollector(MetricStore(), Counter, Counter).collect()

    def collect(self) -> Iterator[Metric]:
        yield from self._graphs()
        yield from self._nodes()
        replicas = GaugeMetricFamily("asyncdag_replicas", "Replicas in pools.", labels=["pool", "state"])
        for labels, count in self._replicas().items():
            replicas.add_metric(labels, count)
        yield replicas

    def _graphs(self) -> Sequence[Metric]:
        by = ["graph"]
        ended = CounterMetricFamily("asyncdag_executions", "Executions and direct calls.", labels=[*by, "outcome"])
        retries = CounterMetricFamily("asyncdag_retries", "Retries.", labels=by)
        in_flight = GaugeMetricFamily("asyncdag_executions_in_flight", "Admitted executions.", labels=by)
        waiting = GaugeMetricFamily("asyncdag_executions_waiting", "Executions awaiting admission.", labels=by)
        seconds = HistogramMetricFamily("asyncdag_execution_seconds", "From the call to its end.", labels=by)
        queues = self._waiting()
        for graph, meter in self._store.graphs.copy().items():
            failures, buckets = meter.failures.copy(), meter.buckets.copy()
            outcomes = {"ok": meter.succeeded, **failures, "refused": meter.refused}
            for outcome, count in outcomes.items():
                ended.add_metric([graph, outcome], count)
            retries.add_metric([graph], meter.retries)
            in_flight.add_metric([graph], max(meter.in_flight - queues[graph], 0))
            waiting.add_metric([graph], queues[graph])
            seconds.add_metric([graph], _cumulative(buckets), meter.seconds)
        return ended, retries, in_flight, waiting, seconds

    def _nodes(self) -> Sequence[Metric]:
        by = NodeLabels._fields
        calls = CounterMetricFamily("asyncdag_node_calls", "Calls that have ended.", labels=by)
        errors = CounterMetricFamily("asyncdag_node_errors", "Calls that raised.", labels=by)
        queued = CounterMetricFamily("asyncdag_node_queued_seconds", "From having inputs to having a slot.", labels=by)
        in_flight = GaugeMetricFamily("asyncdag_node_calls_in_flight", "Calls, running or queued.", labels=by)
        seconds = HistogramMetricFamily("asyncdag_node_seconds", "From a call's start to its end.", labels=by)
        flying = self._store.nodes_in_flight
        for labels, counters in self._store.nodes.copy().items():
            calls.add_metric(labels, counters.calls)
            errors.add_metric(labels, counters.errors)
            queued.add_metric(labels, counters.queued)
            in_flight.add_metric(labels, flying[labels])
            seconds.add_metric(labels, _cumulative(_coarse(counters.buckets.copy())), counters.running)
        return calls, errors, queued, in_flight, seconds


def _cumulative(counts: Sequence[int]) -> list[tuple[str, float]]:
    """Turn the count in each bucket into Prometheus's form: each upper bound, with the count up to that bound."""
    return list(zip([*map(repr, EXPORTED_BOUNDS), "+Inf"], itertools.accumulate(counts), strict=True))


def _coarse(buckets: Mapping[int, int]) -> list[int]:
    """Merge the fine buckets of a `NodeCounters` into the exported ones."""
    counts = [0] * (len(EXPORTED_BOUNDS) + 1)
    for index, count in buckets.items():
        counts[bisect_left(EXPORTED_BOUNDS, BOUNDS[index]) if index < len(BOUNDS) else -1] += count
    return counts
