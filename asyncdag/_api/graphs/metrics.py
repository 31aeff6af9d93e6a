"""`enable_prometheus`, and the background polling that gathers the nodes' figures from the actors.

Executions count themselves in this process, through a `GraphMeter`. Nodes are counted inside their actors, so
`Metering` fetches those counters once a second, and a scrape never waits for an actor.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any, get_args

import anyio

from ..._engine.deployments.endpoint import Callee, Endpoint, Targets
from ..._engine.executor import Executor
from ..._interfaces import Gone
from ..._observe.meters import GraphMeter, MetricStore, NodeLabels
from ..._observe.observers import Observers
from ..._observe.probes import NodeSample, read_graphs
from ..._parts import ProcessPart, parts
from ..._pool.member import State
from ..._pool.registry import Pools
from ..._runtime.histograms import NodeCounters
from ..._transport import service

_FETCH_SECONDS = 1.0
_ANSWER_SECONDS = 2.0


@dataclass
class _MeteredGraph:
    """The polling state of one graph, or of the direct calls of one method. It keeps no actor alive."""

    label: str
    targets: list[weakref.ref[Callee]]
    started: int = -1
    """How many executions had started at the last fetch, or -1 if the graph must be polled again regardless."""
    seen: MutableMapping[Endpoint, dict[tuple[str, str], NodeCounters]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """The totals that each actor last reported, by record token and node name. A fetch adds only the increase."""


class Metering(ProcessPart):
    """This process's metrics. It gives each graph its meter, and polls the actors on the service loop."""

    def __init__(self) -> None:
        self.figures = MetricStore()
        self.registries: weakref.WeakSet[Any] = weakref.WeakSet()
        self._metered: weakref.WeakKeyDictionary[Executor, _MeteredGraph] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._fetching: concurrent.futures.Future[None] | None = None
        self._fetched_at = 0.0

    def meter_for(self, executor: Executor, targets: Targets) -> GraphMeter:
        """Begin to meter an executor, and return the meter in which its executions count themselves."""
        with self._lock:
            label = self.figures.graph_label(executor.plan.name)
            self._metered.setdefault(executor, _MeteredGraph(label, [weakref.ref(target) for target in targets]))
            meter = executor.meter = self.figures.graphs[label]
        service.tickers().add(self._tick)
        return meter

    def _open_graphs(self) -> list[tuple[Executor, _MeteredGraph]]:
        with self._lock:
            return [(executor, metered) for executor, metered in self._metered.items() if not executor.closed]

    def count_waiting(self) -> Counter[str]:
        """Count the executions that wait for admission, by graph label."""
        waiting: Counter[str] = Counter()
        for executor, metered in self._open_graphs():
            waiting[metered.label] += executor.admission.waiting
        return waiting

    def count_replicas(self) -> Counter[tuple[str, str]]:
        """Count the replicas by pool label and state.

        Every state of every pool that a scrape has seen is included, even at 0, because an alert on a count of 0 needs
        the series to exist.
        """
        with self._lock:
            counts: Counter[tuple[str, str]] = Counter()
            for pool in pools.snapshot() if (pools := parts.get(Pools)) else ():
                label = self.figures.pool_label(pool.spec.name)
                counts.update((label, member.state) for member in pool.members)
            return Counter({key: counts[key] for key in itertools.product(self.figures.pools, get_args(State))})

    def _tick(self) -> None:
        if time.monotonic() - self._fetched_at >= _FETCH_SECONDS and (self._fetching is None or self._fetching.done()):
            self._fetched_at, self._fetching = time.monotonic(), service.start(self._fetch())

    async def _fetch(self) -> None:
        """Poll the actors of each graph that has had work since the last fetch, with one control call per actor."""
        asked: dict[Endpoint, dict[int, tuple[_MeteredGraph, int | None]]] = defaultdict(dict)
        for executor, metered in self._open_graphs():
            meter, targets = self.figures.graphs[metered.label], [target() for target in metered.targets]
            if metered.started == meter.started or None in targets:
                continue
            metered.started = -1 if meter.in_flight else meter.started
            replicas = [replica for _, target in executor.named(targets) for replica in target.numbered()]  # type: ignore[arg-type]
            for number, endpoint in replicas:
                asked[endpoint].setdefault(executor.program.id, (metered, number))
        in_flight: Counter[NodeLabels] = Counter()
        async with anyio.create_task_group() as tasks:
            for endpoint, graphs in asked.items():
                if endpoint.address is not None:
                    tasks.start_soon(self._ask, endpoint, graphs, in_flight)
        self.figures.nodes_in_flight = in_flight

    async def _ask(
        self, endpoint: Endpoint, graphs: dict[int, tuple[_MeteredGraph, int | None]], in_flight: Counter[NodeLabels]
    ) -> None:
        """Fetch one actor's counters, and add what is new to the figures.

        `graphs` gives, by graph id, each graph's polling state and the actor's replica number in that graph.
        """
        readings: list[NodeSample] | None = None
        with anyio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(Gone):
            readings = await endpoint.ref.ask(read_graphs, set(graphs))
        if readings is None:
            for metered, _ in graphs.values():
                metered.started = -1
            return
        seen: dict[int, dict[tuple[str, str], NodeCounters]] = defaultdict(dict)
        for graph, node, record, counters, running in readings:
            metered, number = graphs[graph]
            node_labels = self.figures.node_labels(metered.label, node, number)
            self.figures.nodes[node_labels].add(
                NodeCounters().add(counters).add(metered.seen.get(endpoint, {}).get((record, node), NodeCounters()), -1)
            )
            seen[graph][record, node] = counters
            in_flight[node_labels] += running
            if running:  # A call can outlast its execution, so poll again even if no execution is in flight.
                metered.started = -1
        for graph, (metered, _) in graphs.items():
            metered.seen[endpoint] = seen[graph]


def enable_prometheus(registry: Any = None) -> None:
    """Export Prometheus metrics for this process's executions and direct calls, and for their nodes, from here on.

    This needs the `prometheus-client` package. It registers a collector, which you can serve in any way that package
    offers. Each metric's name begins with `asyncdag_`:

    - By `graph`, which is the function's name or a direct call's `Model.method`: `executions_total` (also by
      `outcome`), `retries_total`, `executions_in_flight`, `executions_waiting` and `execution_seconds`.
    - By `graph`, `node` and `replica`: `node_calls_total`, `node_errors_total`, `node_queued_seconds_total`,
      `node_calls_in_flight` and `node_seconds`.
    - By `pool` and `state`: `replicas`.

    A scrape waits for no actor. The nodes' figures are fetched once a second, so they lag by that much.

    Args:
        registry: The `prometheus_client.CollectorRegistry` to use. The default is the global one. Giving the same
            registry again does nothing.

    Raises:
        ImportError: `prometheus-client` is not installed.
        TypeError: `registry` is not a registry.

    Example:
        ```python
        import prometheus_client

        import asyncdag


        class Model(asyncdag.Actor):
            async def predict(self, number):
                return 2 * number


        asyncdag.enable_prometheus()
        await Model.remote().predict(21)
        print(prometheus_client.generate_latest().decode())  # A service would call start_http_server(9100).
        ```

        ```text
        ...asyncdag_executions_total{graph="Model.predict",outcome="ok"} 1.0...
        ```
    """
    try:
        from ..._observe import prometheus
    except ImportError as error:
        error.add_note("enable_prometheus needs prometheus_client: pip install prometheus-client.")
        raise
    registry, metering = prometheus.REGISTRY if registry is None else registry, parts[Metering]
    if not callable(getattr(registry, "register", None)):
        raise TypeError(f"registry must be a prometheus_client.CollectorRegistry, not {type(registry).__name__}.")
    if registry not in metering.registries:
        collector = prometheus.MetricCollector(metering.figures, metering.count_waiting, metering.count_replicas)
        registry.register(collector)
        metering.registries.add(registry)
    parts[Observers].meter_for = metering.meter_for
