"""Writes the spans that `Graph.trace` collected as a timeline in the Trace Event format, which Perfetto opens.

Each actor is shown as a process, each loop as one or more *tracks* (the format's threads), each call as a *slice* on a
track, and each edge as an arrow between two slices. Slices are computed in nanoseconds, and written in microseconds.
"""

from __future__ import annotations

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, TypeAlias

from .._plan.plan import CALLER, Plan
from .._runtime.records import Span
from .diagrams import is_drawn, loop_name

Event: TypeAlias = dict[str, object]

_SHORTEST = 10
"""The least duration of a slice, in nanoseconds. An arrow can attach only to a time inside a slice."""


class Subgraph(NamedTuple):
    """The plan in which a span's node id is looked up. An execution of a fixed graph counts as one subgraph."""

    plan: Plan
    recalled: Sequence[tuple[int, int]] = ()
    """For each recall node of the plan, the number of the subgraph and the id of the node that produced its value."""


Subgraphs: TypeAlias = Callable[[int], Subgraph]
"""Returns the subgraph with the number in `Span.subgraph`."""


class _Slice(NamedTuple):
    """One call on the timeline. `track` has the `pid` and the `tid` of its events."""

    span: Span
    start: int
    end: int
    track: dict[str, int]


def write(
    file: IO[str],
    graph: str,
    subgraphs: Subgraphs,
    owner: str,
    spans: Mapping[str, Sequence[Span]],
    notes: Sequence[str],
) -> None:
    """Write a timeline as JSON.

    `spans` has each actor's spans, by the actor's name. `owner` identifies the caller's process, and begins each
    execution's id. `notes` says which actors are left out, and why.
    """
    file.write(f'{{"otherData": {json.dumps({"graph": graph, "unanswered": list(notes)})}, "traceEvents": [')
    for index, event in enumerate(_events(subgraphs, owner, spans)):
        file.write((",\n" if index else "\n") + json.dumps(event))
    file.write("\n]}\n")


def _events(subgraphs: Subgraphs, owner: str, spans: Mapping[str, Sequence[Span]]) -> Iterator[Event]:
    origin = min((span.queued for some in spans.values() for span in some), default=0.0)
    # Thread ids start above the process ids, as Perfetto treats a thread with its process's id as the main thread.
    threads = itertools.count(len(spans) + 1)
    slices: list[_Slice] = []
    for pid, (actor, some) in enumerate(spans.items(), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": actor}}
        loops: dict[str, list[Span]] = defaultdict(list)
        for span in some:
            plan = subgraphs(span.subgraph).plan
            loops[loop_name(plan.partitions[plan.nodes[span.node].partition])].append(span)
        for loop, on_loop in loops.items():
            for number, on_track in enumerate(_tracks(on_loop, origin), 1):
                track = {"pid": pid, "tid": next(threads)}
                name = loop if number == 1 else f"{loop} ({number})"
                yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
                slices += [_Slice(*timed, track) for timed in on_track]
    slices.sort(key=lambda one: one.start)
    for span, start, end, track in slices:
        details = {
            "execution": f"{owner}-{span.execution}",
            "attempt": span.attempt,
            "queued_ms": round(1000 * (span.started - span.queued), 3),
            "returned": span.succeeded,
        }
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        name = subgraphs(span.subgraph).plan.nodes[span.node].name
        yield {"ph": "X", "cat": "node", "name": name, **track, **times, "args": details}
    yield from _arrows(subgraphs, slices)


def _tracks(spans: list[Span], origin: float) -> list[list[tuple[Span, int, int]]]:
    """Distribute one loop's spans over as few tracks as possible, since the slices of a track must not overlap."""
    tracks: list[list[tuple[Span, int, int]]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for span in sorted(spans, key=lambda span: span.started):
        start = round((span.started - origin) * 1e9)
        end = max(round((span.ended - origin) * 1e9), start + _SHORTEST)
        while busy and busy[0][0] < start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        track = heapq.heappop(free)
        tracks[track].append((span, start, end))
        heapq.heappush(busy, (end, track))
    return tracks


def _arrows(subgraphs: Subgraphs, slices: list[_Slice]) -> Iterator[Event]:
    """Yield a pair of flow events for each drawn edge, from the latest call that could have produced its value."""
    by_node: dict[tuple[int, int], list[_Slice]] = defaultdict(list)
    for one in slices:
        by_node[one.span.subgraph, one.span.node].append(one)
    numbers = itertools.count(1)
    for target in slices:
        plan, recalled = subgraphs(target.span.subgraph)
        for edge in plan.nodes[target.span.node].inlets:
            if edge.source == CALLER or not is_drawn(edge):
                continue
            if edge.source < len(recalled):
                earlier = [s for s in by_node[recalled[edge.source]] if s.start <= target.start]
            else:  # A retry reuses the output of a node that finished in an earlier attempt.
                earlier = [
                    s for s in by_node[target.span.subgraph, edge.source] if s.span.attempt <= target.span.attempt
                ]
            if not earlier:
                continue
            source = earlier[-1]
            leaves = max(source.start + 2, min(target.start, source.end - 2))
            arrives = max(target.start, leaves) + 2
            if arrives < target.end:  # Otherwise the clocks of two machines disagree, and the arrow is left out.
                flow = {"cat": "edge", "name": edge.carries.name.lower(), "id": next(numbers)}
                yield {"ph": "s", **flow, **source.track, "ts": leaves / 1000}
                yield {"ph": "f", "bp": "e", **flow, **target.track, "ts": arrives / 1000}
