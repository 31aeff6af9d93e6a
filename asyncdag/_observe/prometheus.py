"""The figures as a `prometheus_client` collector. It reads only this process's memory."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import REGISTRY as REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from .._actor.histograms import BOUNDS
from .meters import SHOWN, Figures, Place


class FiguresCollector(Collector):
    def __init__(
        self, figures: Figures, waiting: Callable[[], Counter[str]], replicas: Callable[[], Counter[tuple[str, str]]]
    ) -> None:
        """`waiting` counts executions by graph, and `replicas` counts them by pool and state."""
        self._figures = figures
        self._waiting = waiting
        self._replicas = replicas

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
        in_flight = GaugeMetricFamily("asyncdag_executions_in_flight", "Those that have a place.", labels=by)
        waiting = GaugeMetricFamily("asyncdag_executions_waiting", "Those that wait for a place.", labels=by)
        seconds = HistogramMetricFamily("asyncdag_execution_seconds", "From the call to its end.", labels=by)
        queues = self._waiting()
        for graph, meter in self._figures.graphs.copy().items():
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
        by = Place._fields
        calls = CounterMetricFamily("asyncdag_node_calls", "Calls that have ended.", labels=by)
        errors = CounterMetricFamily("asyncdag_node_errors", "Calls that raised.", labels=by)
        queued = CounterMetricFamily("asyncdag_node_queued_seconds", "From having inputs to having a slot.", labels=by)
        in_flight = GaugeMetricFamily("asyncdag_node_calls_in_flight", "Calls, running or queued.", labels=by)
        seconds = HistogramMetricFamily("asyncdag_node_seconds", "From a call's start to its end.", labels=by)
        flying = self._figures.nodes_in_flight
        for place, tally in self._figures.nodes.copy().items():
            calls.add_metric(place, tally.calls)
            errors.add_metric(place, tally.errors)
            queued.add_metric(place, tally.queued)
            in_flight.add_metric(place, flying[place])
            seconds.add_metric(place, _cumulative(_coarse(tally.buckets.copy())), tally.running)
        return calls, errors, queued, in_flight, seconds


def _cumulative(counts: Sequence[int]) -> list[tuple[str, float]]:
    return list(zip([*map(repr, SHOWN), "+Inf"], itertools.accumulate(counts), strict=True))


def _coarse(buckets: Mapping[int, int]) -> list[int]:
    counts = [0] * (len(SHOWN) + 1)
    for index, count in buckets.items():
        counts[bisect_left(SHOWN, BOUNDS[index]) if index < len(BOUNDS) else -1] += count
    return counts
