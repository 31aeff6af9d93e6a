"""What `asyncdag runs` shows. Nothing here writes to the store, or loads a stored value."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import NamedTuple

from .._store.database import Database
from .history import ERROR, REPLICA, RESULT, RETURN, WAIT, YIELD
from .tables import RUNNING, STATUSES, WAITING


class Selection(NamedTuple):
    """Which runs to show. `None` stands for any."""

    graph: str | None
    status: str | None
    id: str | None
    limit: int
    """How many runs of each status."""


@dataclass(frozen=True)
class Count:
    graph: str
    version: str
    status: str
    runs: int


@dataclass(frozen=True)
class RunRecord:
    """Times are in seconds since 1970."""

    graph: str
    id: str
    version: str
    status: str
    started: float
    ended: float | None
    holder: str | None
    """The host and pid of the process that has the run in memory."""
    reason: str | None
    """Why the run has failed, or is blocked."""
    items: int
    steps: list[str]
    """The steps that have begun and have no stored outcome."""
    messages: list[str]
    """The names of the messages that a waiting run waits for."""
    until: float | None
    """When a waiting run's next timer is due."""


@dataclass(frozen=True)
class EventRecord:
    number: int
    kind: str
    time: float
    step: int | None
    name: str | None
    size: int | None
    """The size of the event's value, in bytes."""


_SELECTED = "graph = coalesce(?, graph) AND runs.id = coalesce(?, runs.id) AND status = coalesce(?, status)"


def counts(database: Database, selection: Selection) -> list[Count]:
    rows = database.execute(
        f"SELECT graph, version, status, count(*) FROM asyncdag_runs AS runs WHERE {_SELECTED} GROUP BY 1, 2, 3",
        *(selection.graph, selection.id, selection.status),
    )
    return [Count(*row) for row in sorted(rows, key=lambda row: (*row[:2], STATUSES.index(row[2])))]


def runs(database: Database, selection: Selection) -> list[tuple[RunRecord, list[EventRecord]]]:
    """Return the latest runs of each status, with their histories."""
    found = []
    for status in [selection.status] if selection.status else STATUSES:
        for key, wake, *columns, last_item in database.execute(
            "SELECT key, wake, graph, runs.id, version, status, started, ended, "
            "(SELECT holder FROM asyncdag_leases AS leases WHERE leases.id = lease AND leases.expires > {now}), "
            "reason, (SELECT max(number) FROM asyncdag_items WHERE run = key) "
            f"FROM asyncdag_runs AS runs WHERE {_SELECTED} ORDER BY started DESC LIMIT ?",
            *(selection.graph, selection.id, status, selection.limit),
        ):
            statement = "SELECT number, kind, time, step, name, length(value) FROM asyncdag_events WHERE run = ?"
            history = [EventRecord(*row) for row in sorted(database.execute(statement, key))]
            steps = _open_steps(history) if status == RUNNING else []
            waits = [json.loads(event.name or "") for event in history if event.kind == WAIT]
            messages, until = (waits[-1], wake or None) if status == WAITING else ([], None)
            items = 0 if last_item is None else last_item + 1
            columns += [items, steps, messages, until]
            found.append((RunRecord(*columns), history))
    return found


def _open_steps(history: list[EventRecord]) -> list[str]:
    names: dict[int | None, str] = {}
    for event in history:
        if event.kind == WAIT:  # Any step that was open has been cancelled.
            names.clear()
        elif event.kind in (RESULT, ERROR, RETURN, YIELD):
            names.pop(event.step, None)
        elif event.step is not None and event.kind != REPLICA:
            names[event.step] = event.name or ""
    return list(names.values())
