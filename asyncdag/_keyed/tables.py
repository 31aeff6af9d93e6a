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
LAPSES_SECONDS = 365 * 86400
"""How long the store remembers that an execution's answers have lapsed."""

Retriers: TypeAlias = Sequence[tuple[str, int]]
"""The process and the number of each execution that may repeat a call, outermost first."""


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
    """The outcome of a call."""

    digest: str
    kind: str
    value: bytes
    items: bytes | None = None
    """The items of a stream that has changed nothing."""
    raised_at: int | None = None
    """For a call that has raised: its `Repeat.retry`. A higher retry runs the call again, and replaces this answer."""


class Repeat(NamedTuple):
    """Identifies a call, and what may repeat it."""

    name: str
    call: str
    run: str
    """The key of the durable run that the call is nested in, if there is one."""
    retriers: Retriers
    lease: str = ""
    """The lease under which that run has made the call."""
    retry: int = 0
    place: str = ""
    """These two are from the call's `Terms`."""

    def is_orphan(self, holders: Mapping[str, str | None]) -> bool:
        """Return whether the call's run is no longer held as it was, given the lease of each run that is live."""
        return bool(self.run) and holders.get(self.run) != self.lease


class Change(NamedTuple):
    form: bytes
    old_version: int
    new_version: int
    key: bytes
    """The stored key, which is needed only if `old_version` is 0."""
    state: bytes | None
    """It is `None` to delete the key, whatever its version."""


class Save(NamedTuple):
    repeat: Repeat
    answer: Answer
    host: int
    """The number of the host that is to review the answer."""
    change: Change | None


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
    DIFFERENT = enum.auto()
    """It repeats a call that had other arguments."""


def save(database: Database, saves: list[Save]) -> list[Refusal | None]:
    """Store each answer together with its change, or else neither. All the saves have one name."""
    name, now, repeats = saves[0].repeat.name, time.time(), [each.repeat for each in saves]
    for repeat in repeats:
        if repeat.retry:
            statement = "DELETE FROM asyncdag_answers WHERE name = ? AND call = ? AND raised_at < ?"
            database.execute(statement, name, repeat.call, repeat.retry)
    added = database.execute_rows(
        "INSERT INTO asyncdag_answers {rows} ON CONFLICT DO NOTHING RETURNING call",
        [
            (name, call, place or None, host, run, "" if run else json.dumps(retriers), now, *answer)
            for (_, call, run, retriers, _, _, place), answer, host, _ in saves
        ],
    )
    new = {call for (call,) in added}
    # These are read after the answers are added. So if an answer had been deleted, the reason for that is seen.
    live = _live_runs(database, {repeat.run for repeat in repeats})
    # A call with no retrier but itself cannot be a week late, unless it was sent again and has asked `answer_to`.
    lapsed = _lapsed(database, {repeat.retriers[0] for repeat in repeats if not repeat.run and repeat.retriers[1:]})
    refusals: list[Refusal | None] = []
    for repeat in repeats:
        if repeat.call not in new:
            refusals.append(Refusal.ANSWERED)
        elif repeat.run:
            refusals.append(Refusal.ORPHAN if repeat.is_orphan(live) else None)
        else:
            refusals.append(Refusal.LAPSED if repeat.retriers[0] in lapsed else None)
        new.discard(repeat.call)
    changes = [each.change for each, no in zip(saves, refusals, strict=True) if each.change and no is None]
    written, undone = _write_states(database, name, changes), []
    for index, (repeat, _, _, change) in enumerate(saves):
        if refusals[index] is None and change and change.state is not None and change.new_version not in written:
            refusals[index] = Refusal.OUTDATED
        if refusals[index] not in (None, Refusal.ANSWERED):
            undone.append(repeat.call)
    _delete_answers(database, name, undone)
    return refusals


def _write_states(database: Database, name: str, changes: list[Change]) -> set[int]:
    """Return the new versions of the states that have passed the check of their old versions."""
    stored = [each for each in changes if each.state is not None]
    written = database.execute_rows(
        "INSERT INTO asyncdag_states {rows} ON CONFLICT DO NOTHING RETURNING version",
        [(name, each.form, each.new_version, each.key, each.state) for each in stored if not each.old_version],
    )
    written += database.execute_rows(
        "UPDATE asyncdag_states SET version = new.column4, state = new.column5 FROM ({rows}) AS new "
        "WHERE name = new.column1 AND form = new.column2 AND version = new.column3 RETURNING version",
        [(name, each.form, each.old_version, each.new_version, each.state) for each in stored if each.old_version],
    )
    deleted = [(each.form,) for each in changes if each.state is None]
    database.execute_rows("DELETE FROM asyncdag_states WHERE name = ? AND form IN ({rows})", deleted, name)
    return {version for (version,) in written}


# Answers


def answer_to(database: Database, repeat: Repeat) -> Answer | Refusal | None:
    """Return a call's stored answer. Without one, return `None` if it is certain that the call has not had any."""
    if rows := database.execute(
        "SELECT digest, kind, value, items, raised_at FROM asyncdag_answers "
        "WHERE name = ? AND call = ? AND (raised_at IS NULL OR raised_at >= ?)",
        *(repeat.name, repeat.call, repeat.retry),
    ):
        return Answer(*rows[0])
    if not repeat.run:
        return Refusal.LAPSED if _lapsed(database, {repeat.retriers[0]}) else None
    if repeat.is_orphan(_live_runs(database, {repeat.run})):
        return Refusal.ORPHAN
    # The call itself is left out, as an earlier send may have stored its answer since the statement above.
    statement = "SELECT 1 FROM asyncdag_answers WHERE place = ? AND call <> ?"
    return Refusal.DIFFERENT if repeat.place and database.execute(statement, repeat.place, repeat.call) else None


def answers_after(database: Database, after: tuple[str, str, int, int]) -> list[tuple[Repeat, float]]:
    """Return a page of a name's answers after a given call, each with the time at which it was written.

    Only the answers of the hosts from a lowest to a highest number are read.
    """
    rows = database.execute(
        "SELECT call, run, retriers, written FROM asyncdag_answers "
        "WHERE name = ? AND call > ? AND host BETWEEN ? AND ? ORDER BY call LIMIT ?",
        *after,
        PAGE,
    )
    return [
        (Repeat(after[0], call, run, [*map(tuple, json.loads(retriers or "[]"))]), written)
        for call, run, retriers, written in rows
    ]


def ended_runs(database: Database, runs: set[str]) -> set[str]:
    return runs.difference(_live_runs(database, runs))


def release(database: Database, items: list[tuple[str, list[str], set[tuple[str, int]]]]) -> list[None]:
    """Delete the answers of some calls. Each item also has the outermost retriers of the answers that have lapsed."""
    now = time.time()
    for name, calls, lapses in items:
        _delete_answers(database, name, calls)
        if lapses:
            database.execute("DELETE FROM asyncdag_lapses WHERE noted < ?", now - LAPSES_SECONDS)
            rows = [(*retrier, now) for retrier in sorted(lapses)]
            database.execute_rows("INSERT INTO asyncdag_lapses {rows} ON CONFLICT DO NOTHING", rows)
    return [None] * len(items)


def _lapsed(database: Database, retriers: set[tuple[str, int]]) -> set[tuple[str, int]]:
    """Return those of some outermost retriers that have had an answer lapse."""
    statement = (
        "SELECT process, execution FROM ({rows}) AS asked "
        "JOIN asyncdag_lapses ON process = asked.column1 AND execution = asked.column2"
    )
    return {(process, execution) for process, execution in database.execute_rows(statement, [*retriers])}


def _delete_answers(database: Database, name: str, calls: list[str]) -> None:
    statement = "DELETE FROM asyncdag_answers WHERE name = ? AND call IN ({rows})"
    database.execute_rows(statement, [(call,) for call in calls], name)


def _live_runs(database: Database, runs: set[str]) -> dict[str, str | None]:
    """Return the lease of each of these runs that has not ended."""
    statement = "SELECT key, lease FROM asyncdag_runs WHERE key IN ({rows}) AND ended IS NULL"
    return dict(database.execute_rows(statement, [(run,) for run in runs if run]))
