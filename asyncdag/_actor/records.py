"""What a loop remembers of each graph: its nodes, and figures about their calls."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from .._graph.plans import SitePlan

_MAX_UNUSED = 256
MAX_SPANS = 1_000_000


@dataclass(slots=True)
class Tally:
    calls: int = 0
    errors: int = 0
    queued: float = 0.0
    running: float = 0.0


class Span(NamedTuple):
    """One traced call. Its times are by the wall clock of the actor's machine."""

    execution: int
    attempt: int
    node: int
    queued: float
    started: float
    ended: float
    succeeded: bool


class Record:
    """One site of one graph, however many of its caller's loops use it."""

    def __init__(self) -> None:
        self.plan: SitePlan | None = None
        self.users = 0
        self.tallies: dict[int, Tally] = defaultdict(Tally)
        self.spans: dict[int, list[Span]] = defaultdict(list)
        """By trace."""

    def add_span(self, trace: int, span: Span) -> None:
        if len(self.spans[trace]) < MAX_SPANS:
            self.spans[trace].append(span)


class Records:
    """A graph's figures outlive the loop that it was last used from, but only the latest few such graphs' do."""

    def __init__(self) -> None:
        self.by_site: dict[tuple[int, int], Record] = {}
        """By graph and site."""
        self._unused: OrderedDict[tuple[int, int], None] = OrderedDict()

    def use(self, key: tuple[int, int]) -> Record:
        self._unused.pop(key, None)
        record = self.by_site.setdefault(key, Record())
        record.users += 1
        return record

    def release(self, key: tuple[int, int], closed: bool) -> None:
        record = self.by_site[key]
        record.users -= 1
        if record.users:
            return
        record.plan = None
        if closed:
            del self.by_site[key]
            return
        self._unused[key] = None
        if len(self._unused) > _MAX_UNUSED:
            del self.by_site[self._unused.popitem(last=False)[0]]
