"""Spans as a timeline in the Trace Event format, which Perfetto opens. Times here are in nanoseconds."""

from __future__ import annotations

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, TypeAlias

from .._actor.records import Span
from .._graph.plans import CALLER, Plan
from .diagrams import is_drawn, loop_name

Event: TypeAlias = dict[str, object]

_SHORTEST = 10
"""A slice must have an inside, for arrows to bind to."""


class Piece(NamedTuple):
    """What the spans of one piece refer to. A fixed graph's execution is one piece."""

    plan: Plan
    recalled: Sequence[tuple[int, int]] = ()
    """For each of its recalls: the piece and the node that made the value."""


Pieces: TypeAlias = Callable[[int], Piece]


class _Slice(NamedTuple):
    span: Span
    start: int
    end: int
    track: dict[str, int]


def write(
    file: IO[str], graph: str, pieces: Pieces, owner: str, spans: Mapping[str, Sequence[Span]], notes: Sequence[str]
) -> None:
    """`spans` has those of each actor, by its name."""
    file.write(f'{{"otherData": {json.dumps({"graph": graph, "unanswered": list(notes)})}, "traceEvents": [')
    for index, event in enumerate(_events(pieces, owner, spans)):
        file.write((",\n" if index else "\n") + json.dumps(event))
    file.write("\n]}\n")


def _events(pieces: Pieces, owner: str, spans: Mapping[str, Sequence[Span]]) -> Iterator[Event]:
    origin = min((span.queued for some in spans.values() for span in some), default=0.0)
    threads = itertools.count(len(spans) + 1)  # Perfetto takes a thread with a process's number for its main thread
    slices: list[_Slice] = []
    for pid, (actor, some) in enumerate(spans.items(), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": actor}}
        loops: dict[str, list[Span]] = defaultdict(list)
        for span in some:
            plan = pieces(span.piece).plan
            loops[loop_name(plan.sites[plan.nodes[span.node].site])].append(span)
        for loop, on_loop in loops.items():
            for number, lane in enumerate(_lanes(on_loop, origin), 1):
                track = {"pid": pid, "tid": next(threads)}
                name = loop if number == 1 else f"{loop} ({number})"
                yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
                slices += [_Slice(*timed, track) for timed in lane]
    slices.sort(key=lambda one: one.start)
    for span, start, end, track in slices:
        details = {
            "execution": f"{owner}-{span.execution}",
            "attempt": span.attempt,
            "queued_ms": round(1000 * (span.started - span.queued), 3),
            "returned": span.succeeded,
        }
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        name = pieces(span.piece).plan.nodes[span.node].name
        yield {"ph": "X", "cat": "node", "name": name, **track, **times, "args": details}
    yield from _arrows(pieces, slices)


def _lanes(spans: list[Span], origin: float) -> list[list[tuple[Span, int, int]]]:
    """Share one loop's spans among as few lanes as will do, since the slices of a track may not overlap."""
    lanes: list[list[tuple[Span, int, int]]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for span in sorted(spans, key=lambda span: span.started):
        start = round((span.started - origin) * 1e9)
        end = max(round((span.ended - origin) * 1e9), start + _SHORTEST)
        while busy and busy[0][0] < start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heapq.heappop(free)
        lanes[lane].append((span, start, end))
        heapq.heappush(busy, (end, lane))
    return lanes


def _arrows(pieces: Pieces, slices: list[_Slice]) -> Iterator[Event]:
    tries: dict[tuple[int, int], list[_Slice]] = defaultdict(list)
    for one in slices:
        tries[one.span.piece, one.span.node].append(one)
    numbers = itertools.count(1)
    for target in slices:
        plan, recalled = pieces(target.span.piece)
        for edge in plan.nodes[target.span.node].inlets:
            if edge.source == CALLER or not is_drawn(edge):
                continue
            if edge.source < len(recalled):
                earlier = [s for s in tries[recalled[edge.source]] if s.start <= target.start]
            else:  # a retry reuses the output of a node that finished in an earlier attempt
                earlier = [s for s in tries[target.span.piece, edge.source] if s.span.attempt <= target.span.attempt]
            if not earlier:
                continue
            source = earlier[-1]
            leaves = max(source.start + 2, min(target.start, source.end - 2))
            arrives = max(target.start, leaves) + 2
            if arrives < target.end:  # otherwise two machines' clocks disagree
                flow = {"cat": "edge", "name": edge.carries.name.lower(), "id": next(numbers)}
                yield {"ph": "s", **flow, **source.track, "ts": leaves / 1000}
                yield {"ph": "f", "bp": "e", **flow, **target.track, "ts": arrives / 1000}
