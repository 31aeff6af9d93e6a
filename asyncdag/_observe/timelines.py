"""Spans as a timeline in the Trace Event format, which Perfetto opens. Times here are in nanoseconds."""

from __future__ import annotations

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple, TypeAlias

from .._actor.records import Span
from .._graph.plans import CALLER, Plan
from .diagrams import is_drawn, loop_name

Event: TypeAlias = dict[str, object]

_SHORTEST = 10
"""A slice must have an inside, for arrows to bind to."""


class _Slice(NamedTuple):
    span: Span
    start: int
    end: int
    track: dict[str, int]


def write(file: IO[str], plan: Plan, owner: str, spans: Mapping[str, Sequence[Span]], notes: Sequence[str]) -> None:
    """`spans` has those of each actor, by its name."""
    file.write(f'{{"otherData": {json.dumps({"graph": plan.name, "unanswered": list(notes)})}, "traceEvents": [')
    for index, event in enumerate(_events(plan, owner, spans)):
        file.write((",\n" if index else "\n") + json.dumps(event))
    file.write("\n]}\n")


def _events(plan: Plan, owner: str, spans: Mapping[str, Sequence[Span]]) -> Iterator[Event]:
    origin = min((span.queued for some in spans.values() for span in some), default=0.0)
    threads = itertools.count(len(spans) + 1)  # Perfetto takes a thread with a process's number for its main thread
    slices: list[_Slice] = []
    for pid, (actor, some) in enumerate(spans.items(), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": actor}}
        loops: dict[str, list[Span]] = defaultdict(list)
        for span in some:
            loops[loop_name(plan.sites[plan.nodes[span.node].site])].append(span)
        for loop, on_loop in loops.items():
            for number, lane in enumerate(_lanes(on_loop, origin), 1):
                track = {"pid": pid, "tid": next(threads)}
                name = loop if number == 1 else f"{loop} ({number})"
                yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
                slices += [_Slice(*timed, track) for timed in lane]
    slices.sort(key=lambda piece: piece.start)
    for span, start, end, track in slices:
        details = {
            "execution": f"{owner}-{span.execution}",
            "attempt": span.attempt,
            "queued_ms": round(1000 * (span.started - span.queued), 3),
            "returned": span.succeeded,
        }
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        yield {"ph": "X", "cat": "node", "name": plan.nodes[span.node].name, **track, **times, "args": details}
    yield from _arrows(plan, slices)


def _lanes(spans: list[Span], origin: float) -> list[list[tuple[Span, int, int]]]:
    """SiteRunner one loop's spans among as few lanes as will do, since the slices of a track may not overlap."""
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


def _arrows(plan: Plan, slices: list[_Slice]) -> Iterator[Event]:
    tries: dict[tuple[int, int], list[_Slice]] = defaultdict(list)
    for piece in slices:
        tries[piece.span.execution, piece.span.node].append(piece)
    numbers = itertools.count(1)
    for target in slices:
        for edge in plan.nodes[target.span.node].inlets:
            if edge.source == CALLER or not is_drawn(edge):
                continue
            # A retry reuses the output of a node that finished in an earlier attempt.
            earlier = [s for s in tries[target.span.execution, edge.source] if s.span.attempt <= target.span.attempt]
            if not earlier:
                continue
            source = earlier[-1]
            leaves = max(source.start + 2, min(target.start, source.end - 2))
            arrives = max(target.start, leaves) + 2
            if arrives < target.end:  # otherwise two machines' clocks disagree
                flow = {"cat": "edge", "name": edge.carries.name.lower(), "id": next(numbers)}
                yield {"ph": "s", **flow, **source.track, "ts": leaves / 1000}
                yield {"ph": "f", "bp": "e", **flow, **target.track, "ts": arrives / 1000}
