"""`outline`, the text in which people read a snapshot: a tree of waits, with similar calls counted together."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from .._observe.diagrams import group_name
from .._observe.probes import HOLDING
from .records import ActorRecord, CallRecord, Frame

DEADLOCK = "DEADLOCK"
_MAX_DEPTH = 20
"""The deepest level that is indented further than the one before it."""
_MAX_NAMED = 3
"""The most actors or callers that are named for one group of calls. If there are more, only their number is shown."""


def beneath(call: CallRecord) -> tuple[str, ...]:
    """Return the ids of the calls that hold a call up."""
    return (*call.waits_for, call.behind) if call.behind else call.waits_for


def troubles(actors: Iterable[ActorRecord]) -> Iterator[str]:
    """Yield a sentence for each actor that is unplaced or not answering."""
    return (f"{actor} is {actor.state}: {actor.reason}." for actor in actors if actor.reason)


def outline(actors: Sequence[ActorRecord], calls: Sequence[CallRecord], *, stacks: bool = False) -> Iterator[str]:
    """Yield the lines of the outline, with users' text not yet escaped."""
    by_id, names = {call.id: call for call in calls}, {actor.id: str(actor) for actor in actors}
    awaited = {id for call in calls for id in call.waits_for}
    shown: set[str] = set()
    # Every call of a cycle may be awaited by another, so go through the awaited calls too, after the others.
    for roots in ([call for call in calls if call.id not in awaited], calls):
        for root in _grouped(roots, stacks):
            pending = [(0, unshown)] if (unshown := [call for call in root if call.id not in shown]) else []
            while pending:  # A chain can be longer than Python's recursion limit.
                depth, similar = pending.pop()
                new = [call for call in similar if call.id not in shown]
                shown.update(call.id for call in new)
                lines = _describe(new, names, stacks) if new else [f"{_title(similar, names)}, shown above"]
                yield from _indented(lines, depth)
                below = [by_id[id] for id in dict.fromkeys(id for call in new for id in beneath(call))]
                pending += [(depth + 1, group) for group in reversed(_grouped(below, stacks))]
            if unshown:
                yield ""
    yield from troubles(actors)
    count = len(calls)
    yield f"{count:,} calls are in flight." if count > 1 else f"{'1' if count else 'No'} call is in flight."
    held_up = {call.actor for call in calls if call.state == HOLDING}
    if unable := {one.id: str(one) for one in actors if one.state != "running" or one.id in held_up}:
        yield f"A script may have made more, which {_some(unable, 'actors')} cannot read at the moment."


def _grouped(calls: Iterable[CallRecord], stacks: bool) -> list[list[CallRecord]]:
    """Group the calls that are in the same state at the same line. The order is that of each group's first call."""
    groups: dict[object, list[CallRecord]] = {}
    for call in calls:
        likeness = call.method, call.group, call.state, call.deadlocked, call.file, call.line, stacks and call.stack
        groups.setdefault(likeness, []).append(call)
    return list(groups.values())


def _indented(lines: Sequence[str], depth: int) -> Iterator[str]:
    margin = "   " * min(depth, _MAX_DEPTH)
    yield f"{margin[3:]}└─ {lines[0]}" if depth else lines[0]
    yield from (f"{margin}  {line}" for line in lines[1:])


def _title(calls: Sequence[CallRecord], names: dict[str, str]) -> str:
    first, actors = calls[0], _some({call.actor: names.get(call.actor, "an actor") for call in calls}, "actors")
    count = f"{len(calls):,} calls of " if len(calls) > 1 else ""
    keys = {call.key: f"key {call.key}" for call in calls if call.key is not None}
    method = f"{first.method} for {_some(keys, 'keys')}" if keys else first.method
    return f"{count}{method} on {actors}" + ("" if first.group is None else f", {group_name(first.group)}")


def _describe(calls: Sequence[CallRecord], names: dict[str, str], stacks: bool) -> list[str]:
    first, title = calls[0], _title(calls, names)
    if ages := [call.age for call in calls if call.age is not None]:
        title += f", {'up to ' if len(calls) > 1 else ''}{_duration(max(ages))} old"
    if callers := {call.caller: call.caller for call in calls if call.caller}:
        title += f", from {_some(callers, 'callers')}"
    lines = [title, f"{DEADLOCK}: {first.state}" if first.deadlocked else first.state]
    own = [Frame(first.file, first.line or 0, first.function or "", first.source or "")] if first.file else []
    for frame in first.stack if stacks else own:
        file = frame.file.removeprefix(os.path.join(os.getcwd(), ""))
        lines.append(f"{file}:{frame.line} in {frame.function}" + (f": {frame.source}" if frame.source else ""))
    return lines


def _some(names: dict[str, str], plural: str) -> str:
    return " and ".join(names.values()) if len(names) <= _MAX_NAMED else f"{len(names):,} {plural}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
