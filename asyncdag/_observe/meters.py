"""The figures that a scrape reads. Their labels are bounded, and each count only grows."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

from .._actor.records import Tally
from .._errors import Error

SHOWN = [float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5)]
"""The bounds of a histogram's buckets, in seconds. Each is a bound of the nodes' finer buckets too."""
MAX_GRAPHS, MAX_NODES = 256, 2048
OTHER = "other"
"""The label of all that comes after those."""


class GraphMeter:
    """The executions of the graphs of one name, or the direct calls of one method."""

    __slots__ = ("buckets", "failures", "refused", "retries", "seconds", "started", "succeeded")

    def __init__(self) -> None:
        self.started = self.succeeded = self.retries = self.refused = 0
        self.seconds = 0.0
        self.buckets = [0] * (len(SHOWN) + 1)
        self.failures = {"error": 0, "cancelled": 0}

    def end(self, seconds: float, error: BaseException | None, admitted: bool) -> None:
        if error is None:
            self.succeeded += 1
        elif not admitted and isinstance(error, Error):
            self.refused += 1
            return
        else:
            self.failures["error" if isinstance(error, Exception) else "cancelled"] += 1
        self.buckets[bisect_left(SHOWN, seconds)] += 1
        self.seconds += seconds

    @property
    def in_flight(self) -> int:
        ended = self.succeeded + self.refused + sum(self.failures.values())
        return self.started - ended


class Place(NamedTuple):
    graph: str
    node: str
    replica: str


class Figures:
    def __init__(self) -> None:
        self.graphs: dict[str, GraphMeter] = {}
        self.nodes: dict[Place, Tally] = defaultdict(Tally)
        self.nodes_in_flight: Counter[Place] = Counter()

    def graph_label(self, name: str) -> str:
        label = name if name in self.graphs or len(self.graphs) < MAX_GRAPHS else OTHER
        self.graphs.setdefault(label, GraphMeter())
        return label

    def place(self, graph: str, node: str, replica: int | None) -> Place:
        place = Place(graph, node, "" if replica is None else str(replica))
        return place if place in self.nodes or len(self.nodes) < MAX_NODES else Place(OTHER, OTHER, "")
