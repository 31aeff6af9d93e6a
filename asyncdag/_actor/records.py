"""What a loop remembers of each graph: its nodes, and figures about their calls."""

from __future__ import annotations

import secrets
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .._graph.plans import SitePlan

_MAX_UNUSED = 256
MAX_SPANS = 1_000_000

SiteKey: TypeAlias = tuple[int, int]
"""A program, and the place of one of its sites among a deployment's ports."""


@dataclass(slots=True)
class Tally:
    calls: int = 0
    errors: int = 0
    queued: float = 0.0
    running: float = 0.0
    buckets: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """Of the times spent running."""

    def add(self, other: Tally, sign: int = 1) -> Tally:
        """`other` may be changing, on another thread."""
        self.calls += sign * other.calls
        self.errors += sign * other.errors
        self.queued += sign * other.queued
        self.running += sign * other.running
        for index, count in other.buckets.copy().items():
            self.buckets[index] += sign * count
        return self


class Span(NamedTuple):
    """One traced call. Its times are by the wall clock of the actor's machine."""

    execution: int
    attempt: int
    piece: int
    node: int
    queued: float
    started: float
    ended: float
    succeeded: bool


class Record:
    """One graph, however many sites it has on the loop and however many of its caller's loops use it."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(8)
        """It tells these figures from those of an earlier record of the same graph."""
        self.plans: dict[SiteKey, SitePlan] = {}
        self.users: Counter[SiteKey] = Counter()
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        """By the name of the node."""
        self.spans: dict[int, list[Span]] = defaultdict(list)
        """By trace."""

    def add_span(self, trace: int, span: Span) -> None:
        if len(self.spans[trace]) < MAX_SPANS:
            self.spans[trace].append(span)


class Records:
    """A graph's figures outlive the loop that it was last used from, but only the latest few such graphs' do."""

    def __init__(self) -> None:
        self.by_graph: dict[int, Record] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()

    def use(self, graph: int, site: SiteKey) -> Record:
        self._unused.pop(graph, None)
        record = self.by_graph.setdefault(graph, Record())
        record.users[site] += 1
        return record

    def release(self, graph: int, site: SiteKey, closed: bool) -> None:
        record = self.by_graph[graph]
        record.users[site] -= 1
        if not record.users[site]:
            del record.users[site]
            record.plans.pop(site, None)
        if record.users:
            return
        if closed:
            del self.by_graph[graph]
            return
        self._unused[graph] = None
        if len(self._unused) > _MAX_UNUSED:
            del self.by_graph[self._unused.popitem(last=False)[0]]
