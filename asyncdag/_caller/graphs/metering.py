"""`enable_prometheus`. Executions count themselves, and the nodes' figures are fetched in the background."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import anyio

from ..._actor.records import Tally
from ..._interfaces import Gone
from ..._observe.meters import MAX_GRAPHS, OTHER, Figures, GraphMeter, Place
from ..._observe.observers import Observers
from ..._observe.probes import Reading, read_graphs
from ..._parts import ProcessPart, parts
from ..._transport import service
from ..deployments.endpoints import Callee, Endpoint, Targets
from ..executions.executors import Executor
from ..pools.pools import Pools

_FETCH_SECONDS = 1.0
_ANSWER_SECONDS = 2.0


@dataclass
class _Watched:
    label: str
    targets: list[weakref.ref[Callee]]
    started: int = -1
    """How many had started at the last fetch, or -1 if there has been work since."""
    seen: MutableMapping[Endpoint, dict[tuple[str, str], Tally]] = field(default_factory=weakref.WeakKeyDictionary)
    """What each actor last said, by record and node."""


class Metering(ProcessPart):
    def __init__(self) -> None:
        self.figures = Figures()
        self.registries: weakref.WeakSet[Any] = weakref.WeakSet()
        self._watched: weakref.WeakKeyDictionary[Executor, _Watched] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._fetching: concurrent.futures.Future[None] | None = None
        self._fetched_at = 0.0

    def meter_for(self, executor: Executor, targets: Targets) -> GraphMeter:
        with self._lock:
            label = self.figures.graph_label(executor.plan.name)
            self._watched.setdefault(executor, _Watched(label, [weakref.ref(target) for target in targets]))
            meter = executor.meter = self.figures.graphs[label]
        service.tickers().add(self._tick)
        return meter

    def _open(self) -> list[tuple[Executor, _Watched]]:
        with self._lock:
            return [(executor, watched) for executor, watched in self._watched.items() if not executor.closed]

    def count_waiting(self) -> Counter[str]:
        waiting: Counter[str] = Counter()
        for executor, watched in self._open():
            waiting[watched.label] += executor.waiting
        return waiting

    def _tick(self) -> None:
        if time.monotonic() - self._fetched_at >= _FETCH_SECONDS and (self._fetching is None or self._fetching.done()):
            self._fetched_at, self._fetching = time.monotonic(), service.start(self._fetch())

    async def _fetch(self) -> None:
        asked: dict[Endpoint, dict[int, tuple[_Watched, int | None]]] = defaultdict(dict)
        for executor, watched in self._open():
            meter, targets = self.figures.graphs[watched.label], [target() for target in watched.targets]
            if watched.started == meter.started or None in targets:
                continue
            watched.started = -1 if meter.in_flight else meter.started
            replicas = [replica for _, target in executor.named(targets) for replica in target.numbered()]  # type: ignore[arg-type]
            for number, endpoint in replicas:
                asked[endpoint].setdefault(executor.program.id, (watched, number))
        in_flight: Counter[Place] = Counter()
        async with anyio.create_task_group() as tasks:
            for endpoint, graphs in asked.items():
                if endpoint.address is not None:
                    tasks.start_soon(self._ask, endpoint, graphs, in_flight)
        self.figures.nodes_in_flight = in_flight

    async def _ask(
        self, endpoint: Endpoint, graphs: dict[int, tuple[_Watched, int | None]], in_flight: Counter[Place]
    ) -> None:
        readings: list[Reading] | None = None
        with anyio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(Gone):
            readings = await endpoint.ref.ask(read_graphs, set(graphs))
        if readings is None:
            for watched, _ in graphs.values():
                watched.started = -1
            return
        seen: dict[int, dict[tuple[str, str], Tally]] = defaultdict(dict)
        for graph, node, record, tally, flying in readings:
            watched, number = graphs[graph]
            place = self.figures.place(watched.label, node, number)
            self.figures.nodes[place].add(
                Tally().add(tally).add(watched.seen.get(endpoint, {}).get((record, node), Tally()), -1)
            )
            seen[graph][record, node] = tally
            in_flight[place] += flying
            if flying:  # a call can outlast its execution
                watched.started = -1
        for graph, (watched, _) in graphs.items():
            watched.seen[endpoint] = seen[graph]


def _count_replicas() -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for pool in pools.snapshot() if (pools := parts.get(Pools)) else ():
        name = pool.spec.name if len(counts) < MAX_GRAPHS else OTHER
        counts.update((name, member.state) for member in pool.members)
    return counts


def enable_prometheus(registry: Any = None) -> None:
    """From now on, count this process's executions and direct calls, and their nodes, for `prometheus_client`.

    The registry is the global one by default. A scrape waits for no actor.
    """
    try:
        from ..._observe import prometheus
    except ImportError as error:
        error.add_note("enable_prometheus needs prometheus_client: pip install 'asyncdag[prometheus]'.")
        raise
    registry, metering = prometheus.REGISTRY if registry is None else registry, parts[Metering]
    if not callable(getattr(registry, "register", None)):
        raise TypeError(f"registry must be a prometheus_client.CollectorRegistry, not {type(registry).__name__}.")
    if registry not in metering.registries:
        registry.register(prometheus.FiguresCollector(metering.figures, metering.count_waiting, _count_replicas))
        metering.registries.add(registry)
    parts[Observers].meter_for = metering.meter_for
