"""The statements that read and write keyed actors, as operations for a store's `Committer`.

Each function for `Committer.write` takes all of a transaction's items. A host has a committer of its own, and holds a
key until its write has been asked for, so one transaction never has two writes to a key that could both succeed.
"""

from __future__ import annotations

import enum
import json
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._store.database import Database
from .protocol import Layout

PAGE = 1000
"""How many keys or answers one operation reads."""

Retriers: TypeAlias = Sequence[tuple[str, int]]
"""The process and the number of each execution that may repeat a call."""


# Layouts and hosts


def enrol(database: Database, wanted: list[tuple[str, int]]) -> list[tuple[str, Layout]]:
    """For each name and number of hosts, add a row unless the name has one. Return the row's id and its layout."""
    results = []
    for name, hosts in wanted:
        ((id, *layout),) = database.execute(
            "INSERT INTO asyncdag_keyed VALUES (?, ?, 1, ?) ON CONFLICT (name) DO UPDATE SET name = excluded.name "
            "RETURNING id, generation, hosts",
            name,
            secrets.token_hex(8),
            hosts,
        )
        results.append((id, Layout(*layout)))
    return results


def resize(database: Database, wanted: list[tuple[str, int, str]]) -> list[Layout | None]:
    """Set each name's number of hosts for a cluster. Return the layout, or `None` if another cluster has the name."""
    statement = (
        "UPDATE asyncdag_keyed SET generation = generation + CASE WHEN hosts = ? THEN 0 ELSE 1 END, hosts = ? "
        "WHERE name = ? RETURNING generation, hosts"
    )
    results: list[Layout | None] = []
    for name, hosts, cluster in wanted:
        _lock(database, name)
        is_taken = database.execute(
            "SELECT 1 FROM asyncdag_hosts JOIN asyncdag_leases ON lease = id "
            "WHERE name = ? AND cluster <> ? AND expires >= {now}",
            *(name, cluster),
        )
        results.append(None if is_taken else Layout(*database.execute(statement, hosts, hosts, name)[0]))
    return results


def _lock(database: Database, name: str) -> None:
    """Make the changes to a name's layout and seats take turns, so that of any two, the later one sees the other."""
    database.execute("UPDATE asyncdag_keyed SET hosts = hosts WHERE name = ?", name)


def standing(database: Database, name: str) -> tuple[Layout, list[int]]:
    """Return the layout, and the generation that each host with a lease has adopted."""
    (layout,) = database.execute("SELECT generation, hosts FROM asyncdag_keyed WHERE name = ?", name)
    adopted = database.execute("SELECT generation FROM asyncdag_hosts WHERE name = ?", name)
    return Layout(*layout), [generation for (generation,) in adopted]


class Seat(NamedTuple):
    """A host's row, which says that the host has adopted a generation."""

    name: str
    number: int
    generation: int
    actor: str
    restarts: int
    lease: str
    cluster: str


def take_seat(database: Database, wanted: list[tuple[Seat, str]]) -> list[bool]:
    """Write each host's row, unless another host holds it or another cluster has a row. Return whether it was.

    The lease of an earlier incarnation is ended, and so is that of the actor, known to be dead, that follows the seat.
    """
    results = []
    for seat, dead in wanted:
        _lock(database, seat.name)
        if database.execute("SELECT 1 FROM asyncdag_hosts WHERE name = ? AND cluster <> ?", seat.name, seat.cluster):
            results.append(False)
            continue
        database.execute(
            "DELETE FROM asyncdag_leases WHERE id <> ? AND id IN (SELECT lease FROM asyncdag_hosts "
            "WHERE name = ? AND number = ? AND (actor = ? OR (actor = ? AND restarts <= ?)))",
            *(seat.lease, seat.name, seat.number, dead, seat.actor, seat.restarts),
        )
        written = database.execute(
            "INSERT INTO asyncdag_hosts AS old VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (name, number) "
            "DO UPDATE SET generation = excluded.generation WHERE old.lease = excluded.lease RETURNING 1",
            *seat,
        )
        results.append(bool(written))
    return results


# States


def state_of(database: Database, key: tuple[str, bytes]) -> tuple[int, bytes | None]:
    """Return the version and the state of a name and a form. A key that is not stored has version 0."""
    rows = database.execute("SELECT version, state FROM asyncdag_states WHERE name = ? AND form = ?", *key)
    return rows[0] if rows else (0, None)


def keys_after(database: Database, key: tuple[str, bytes]) -> list[tuple[bytes, bytes]]:
    """Return the form and the stored key of a page of a name's states, after a given form."""
    return database.execute(
        "SELECT form, key FROM asyncdag_states WHERE name = ? AND form > ? ORDER BY form LIMIT ?", *key, PAGE
    )


class Answer(NamedTuple):
    """The outcome of a call that has changed its key's state."""

    digest: str
    kind: str
    value: bytes


class Repeat(NamedTuple):
    """Identifies a call, and what may repeat it."""

    name: str
    call: str
    run: str
    """The key of the durable run that the call is nested in, if there is one."""
    retriers: Retriers
    lease: str = ""
    """The lease under which that run has made the call."""

    def is_orphan(self, holders: Mapping[str, str | None]) -> bool:
        """Return whether the call's run is no longer held as it was, given the lease of each run that is live."""
        return bool(self.run) and holders.get(self.run) != self.lease


class Save(NamedTuple):
    repeat: Repeat
    answer: Answer
    form: bytes
    old_version: int
    new_version: int
    key: bytes
    """The stored key, which is needed only if `old_version` is 0."""
    state: bytes | None
    """It is `None` to delete the key, whatever its version."""


class Refusal(enum.Enum):
    """Why a call must not take effect."""

    ANSWERED = enum.auto()
    """Its id has an answer already."""
    OUTDATED = enum.auto()
    """The stored state is not the one that the call started from."""
    ORPHAN = enum.auto()
    """Its durable run has ended, has left the process that made the call, or is not in this store."""
    LAPSED = enum.auto()
    """An earlier answer may have been deleted because of its age."""


def save(database: Database, saves: list[Save]) -> list[Refusal | None]:
    """Store each state together with its answer, or else neither. All the saves have one name."""
    name, now = saves[0].repeat.name, time.time()
    added = database.execute_rows(
        "INSERT INTO asyncdag_answers {rows} ON CONFLICT DO NOTHING RETURNING call",
        [
            (name, call, digest, run, "" if run else json.dumps(retriers), now, kind, value)
            for (_, call, run, retriers, _), (digest, kind, value), *_ in saves
        ],
    )
    new = {call for (call,) in added}
    # The runs are read after the answers are added. So if an answer had been deleted, its run is seen to have ended.
    live = _live_runs(database, {each.repeat.run for each in saves})
    refusals: list[Refusal | None] = []
    for each in saves:
        is_new = each.repeat.call in new
        refusals.append(Refusal.ANSWERED if not is_new else Refusal.ORPHAN if each.repeat.is_orphan(live) else None)
        new.discard(each.repeat.call)
    written = _write_states(database, name, [each for each, no in zip(saves, refusals, strict=True) if no is None])
    undone = []
    for index, each in enumerate(saves):
        if refusals[index] is None and each.state is not None and each.new_version not in written:
            refusals[index] = Refusal.OUTDATED
        if refusals[index] in (Refusal.OUTDATED, Refusal.ORPHAN):
            undone.append(each.repeat.call)
    _delete_answers(database, name, undone)
    return refusals


def _write_states(database: Database, name: str, saves: list[Save]) -> set[int]:
    """Return the new versions of the states that have passed the check of their old versions."""
    stored = [each for each in saves if each.state is not None]
    written = database.execute_rows(
        "INSERT INTO asyncdag_states {rows} ON CONFLICT DO NOTHING RETURNING version",
        [(name, each.form, each.new_version, each.key, each.state) for each in stored if not each.old_version],
    )
    written += database.execute_rows(
        "UPDATE asyncdag_states SET version = new.column4, state = new.column5 FROM ({rows}) AS new "
        "WHERE name = new.column1 AND form = new.column2 AND version = new.column3 RETURNING version",
        [(name, each.form, each.old_version, each.new_version, each.state) for each in stored if each.old_version],
    )
    deleted = [(each.form,) for each in saves if each.state is None]
    database.execute_rows("DELETE FROM asyncdag_states WHERE name = ? AND form IN ({rows})", deleted, name)
    return {version for (version,) in written}


# Answers


def answer_to(database: Database, repeat: Repeat) -> Answer | Refusal | None:
    """Return a call's stored answer. Without one, return `None` if it is certain that the call has not had any."""
    statement = "SELECT digest, kind, value FROM asyncdag_answers WHERE name = ? AND call = ?"
    if rows := database.execute(statement, repeat.name, repeat.call):
        return Answer(*rows[0])
    if repeat.run:
        return Refusal.ORPHAN if repeat.is_orphan(_live_runs(database, {repeat.run})) else None
    for retrier in repeat.retriers:
        if database.execute("SELECT 1 FROM asyncdag_lapses WHERE process = ? AND execution >= ?", *retrier):
            return Refusal.LAPSED
    return None


def answers_after(database: Database, after: tuple[str, str]) -> list[tuple[Repeat, float]]:
    """Return a page of a name's answers after a given call, each with the time at which it was written."""
    rows = database.execute(
        "SELECT call, run, retriers, written FROM asyncdag_answers WHERE name = ? AND call > ? ORDER BY call LIMIT ?",
        *after,
        PAGE,
    )
    return [
        (Repeat(after[0], call, run, [*map(tuple, json.loads(retriers or "[]"))]), written)
        for call, run, retriers, written in rows
    ]


def ended_runs(database: Database, runs: set[str]) -> set[str]:
    return runs.difference(_live_runs(database, runs))


def release(database: Database, items: list[tuple[str, list[str], dict[str, int]]]) -> list[None]:
    """Delete the answers of some calls. Each item also has the highest execution of each process that has lapsed."""
    for name, calls, lapses in items:
        _delete_answers(database, name, calls)
        database.execute_rows(
            "INSERT INTO asyncdag_lapses AS old {rows} ON CONFLICT (process) "
            "DO UPDATE SET execution = excluded.execution WHERE old.execution < excluded.execution",
            sorted(lapses.items()),
        )
    return [None] * len(items)


def _delete_answers(database: Database, name: str, calls: list[str]) -> None:
    statement = "DELETE FROM asyncdag_answers WHERE name = ? AND call IN ({rows})"
    database.execute_rows(statement, [(call,) for call in calls], name)


def _live_runs(database: Database, runs: set[str]) -> dict[str, str | None]:
    """Return the lease of each of these runs that has not ended."""
    statement = "SELECT key, lease FROM asyncdag_runs WHERE key IN ({rows}) AND ended IS NULL"
    return dict(database.execute_rows(statement, [(run,) for run in runs if run]))
