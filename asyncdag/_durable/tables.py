"""The statements that read and write runs, as operations for a store's `Committer`.

Only the holder of a run's lease changes its status and its history. Anyone may add a message, and change or delete a
run that is blocked or has ended, since such a run has no holder.

A live run that has a message has a `wake` of 0, so a poll finds the free runs with work to do in one index.
"""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final, Literal, NamedTuple, TypeAlias

from .._store.database import Database, Row
from .history import START, TICK, Event, Message

Status: TypeAlias = Literal["running", "waiting", "blocked", "succeeded", "failed", "cancelled"]
RUNNING: Final = "running"
WAITING: Final = "waiting"
BLOCKED: Final = "blocked"
SUCCEEDED: Final = "succeeded"
FAILED: Final = "failed"
CANCELLED: Final = "cancelled"
ENDED = SUCCEEDED, FAILED, CANCELLED
STATUSES = RUNNING, WAITING, BLOCKED, *ENDED

PAGE = 256
"""How many runs, items or messages one operation reads."""
_PAGE_BYTES = 16 << 20
_EVENT_BYTES = 400
"""About how much memory an event takes, apart from its value."""
_MAX_TEXT_BYTES = 1000
_IS_LIVE = "status IN ('running', 'waiting')"
_HAS_ENDED = "status IN ('succeeded', 'failed', 'cancelled')"
_IS_NAMED = "(graph, id) IN (SELECT column1, column2 FROM ({rows}) AS named)"
_HAS_MESSAGES = "(SELECT 1 FROM asyncdag_messages WHERE run = key LIMIT 1) = 1"
"""Unlike `EXISTS`, this never lets a planner start at the messages."""
_VALUE_BYTES = "(SELECT coalesce(sum(length(value)), 0) FROM {} WHERE run = key)"
"""Neither database reads a value to give its length."""
_MESSAGE_BYTES = _VALUE_BYTES.format("asyncdag_messages")
_ROW_BYTES = f"(SELECT coalesce(max(number), 0) * {_EVENT_BYTES} FROM asyncdag_events WHERE run = key)"
_CLAIMED_BYTES = f"{_ROW_BYTES} + {_VALUE_BYTES.format('asyncdag_events')} + {_MESSAGE_BYTES}"
_INSERT_EVENTS = "INSERT INTO asyncdag_events {rows}"


def check_text(what: str, text: object) -> str:
    """Return an id or a name, if both databases can store and index it."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}.")
    if _storable(text) != text or len(text.encode()) > _MAX_TEXT_BYTES:
        raise ValueError(f"{what} must be valid Unicode, without NUL, of at most 1,000 bytes, not {text[:50]!r}.")
    return str.__str__(text)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


class Name(NamedTuple):
    """What identifies a run to users. Within the store a run has a *key*, which is never used again."""

    graph: str
    id: str


class RunState(NamedTuple):
    """The columns of a run that its holder writes."""

    status: str
    wake: float | None
    """From when a process should take the run if nobody holds it."""
    release: bool = False
    reason: str | None = None
    outcome: bytes | None = None


class Claimed(NamedTuple):
    """A run that has just come under a lease."""

    key: str
    id: str
    state: RunState
    history: Sequence[Event]
    messages: Sequence[Message]
    size: int = 0
    """About how many bytes were read from the store for the history and the messages."""


# Starting


class StartRun(NamedTuple):
    key: str
    name: Name
    version: str
    digest: str
    arguments: bytes
    keep: float | None
    lease: str | None
    """The lease under which the run begins at once, if its process has a place for it."""
    replaces_failure: bool
    parent: tuple[str, int] | None
    """For a nested run: the key of the run that waits for it, and the number of that run's step."""


def start(database: Database, starts: list[StartRun]) -> list[Claimed | str | None]:
    """Add runs. For each, return the new run, or the digest of the one that has its id, or `None` to try again."""
    _delete(
        database, _IS_NAMED + " AND status IN ('failed', 'cancelled')", [s.name for s in starts if s.replaces_failure]
    )
    now = time.time()
    added = database.execute_rows(
        "INSERT INTO asyncdag_runs (key, graph, id, version, digest, status, lease, wake, keep, started, parent, "
        "parent_step) {rows} ON CONFLICT DO NOTHING RETURNING key",
        [
            (s.key, *s.name, s.version, s.digest, RUNNING, s.lease, 0.0, s.keep, now, *(s.parent or (None, None)))
            for s in starts
        ],
    )
    keys = {key for (key,) in added}
    results: list[Claimed | str | None] = []
    for each in starts:
        if each.key in keys:
            keys.remove(each.key)
            history = [Event(0, START, now, value=each.arguments), *([Event(1, TICK, now)] if each.lease else [])]
            results.append(Claimed(each.key, each.name.id, RunState(RUNNING, 0), history, ()))
        else:
            found = database.execute("SELECT digest FROM asyncdag_runs WHERE graph = ? AND id = ?", *each.name)
            results.append(found[0][0] if found else None)
    new = [run for run in results if isinstance(run, Claimed)]
    database.execute_rows(_INSERT_EVENTS, [(run.key, *event) for run in new for event in run.history])
    return results


# What a holder does


class SaveRun(NamedTuple):
    key: str
    events: Sequence[Event]
    state: RunState | None
    items: Sequence[tuple[int, bytes]] = ()
    received: int | None = None
    """The number of a message that the events have taken over."""


def save(database: Database, saves: list[SaveRun]) -> list[None]:
    database.execute_rows(_INSERT_EVENTS, [(each.key, *event) for each in saves for event in each.events])
    database.execute_rows("INSERT INTO asyncdag_items {rows}", [(s.key, *item) for s in saves for item in s.items])
    database.execute_rows(
        "DELETE FROM asyncdag_messages WHERE (run, number) IN (SELECT column1, column2 FROM ({rows}) AS taken)",
        [(each.key, each.received) for each in saves if each.received],
    )
    if states := {each.key: each.state for each in saves if each.state}:
        _save_states(database, states)
    return [None] * len(saves)


def _save_states(database: Database, states: dict[str, RunState]) -> None:
    now = time.time()
    database.execute_rows(
        "UPDATE asyncdag_runs SET status = new.column2, wake = CAST(new.column3 AS REAL), "
        "lease = CASE WHEN new.column4 = 0 THEN lease END, ended = CAST(new.column5 AS REAL), "
        "expires = CAST(new.column5 AS REAL) + keep, reason = new.column6, outcome = CAST(new.column7 AS BLOB) "
        "FROM ({rows}) AS new WHERE key = new.column1",
        [
            (key, status, wake, int(release), now if status in ENDED else None, reason and _storable(reason), outcome)
            for key, (status, wake, release, reason, outcome) in states.items()
        ],
    )
    # This is a statement of its own, so that it sees the message of a sender for whose lock the update has waited.
    database.execute_rows(
        "UPDATE asyncdag_runs SET wake = 0 WHERE key IN ({rows}) AND " + _HAS_MESSAGES,
        [(key,) for key, state in states.items() if state.status == WAITING],
    )
    ended = [(key,) for key, state in states.items() if state.status in ENDED]
    _delete_histories(database, ended)
    if nested := database.execute_rows("SELECT graph, id FROM asyncdag_runs WHERE parent IN ({rows})", ended):
        forget(database, [Name(*row) for row in nested])


def messages_of(database: Database, key: str) -> list[Message]:
    return _messages(database, [(key,)])[key]


def _messages(database: Database, keys: list[tuple[str]]) -> defaultdict[str, list[Message]]:
    found: defaultdict[str, list[Message]] = defaultdict(list)
    for key, *row in database.execute_rows(
        "SELECT * FROM asyncdag_messages WHERE run IN ({rows}) ORDER BY run, number", keys
    ):
        found[key].append(Message(*row))
    return found


def _histories(database: Database, keys: list[tuple[str]]) -> defaultdict[str, list[Event]]:
    found: defaultdict[str, list[Event]] = defaultdict(list)
    for row in database.execute_rows("SELECT * FROM asyncdag_events WHERE run IN ({rows}) ORDER BY run, number", keys):
        found[row[0]].append(Event(*row[1:]))
    return found


def _first_within(limit: int, keys: Iterable[str], sizes: dict[str, int]) -> dict[str, int]:
    """Return the first of some runs, with their sizes, up to and including the one that takes their total to a
    limit."""
    taken = {}
    for key in keys:
        if limit <= 0:
            break
        if key in sizes:
            taken[key] = sizes[key]
            limit -= sizes[key]
    return taken


def _measure(database: Database, size: str, keys: Iterable[str]) -> dict[str, int]:
    """Return the value of the SQL expression `size` for each of some runs."""
    statement = f"SELECT key, {size} FROM asyncdag_runs WHERE key IN ({{rows}})"
    return dict(database.execute_rows(statement, [(key,) for key in keys]))


# Polling


class Poll(NamedTuple):
    graph: str
    version: str
    lease: str
    room: int
    """How many more runs the process can take."""
    watched: list[str]


class News(NamedTuple):
    due: list[str]
    """The keys of runs that nobody holds, and that have work to do."""
    messages: dict[str, tuple[str, list[Message]]]
    """By id, for the runs under the poller's lease: the run's key, and its messages."""
    progress: dict[str, tuple[str | None, int]]
    """By id, for the watched runs: the status, or `None` if there is no such run, and the number of items."""
    any_expired: bool
    more_messages: bool
    """Whether `messages` may have left some runs out."""


def poll(database: Database, asked: Poll) -> News:
    now = time.time()
    due = database.execute(
        "SELECT key FROM asyncdag_runs WHERE graph = ? AND version = ? AND lease IS NULL AND wake <= ? "
        "ORDER BY wake LIMIT ?",
        asked.graph,
        asked.version,
        now,
        asked.room,
    )
    progress: dict[str, tuple[str | None, int]] = dict.fromkeys(asked.watched, (None, 0))
    for id, status, last in database.execute_rows(
        "SELECT id, status, (SELECT max(number) FROM asyncdag_items WHERE run = key) FROM asyncdag_runs "
        "WHERE graph = ? AND id IN ({rows})",
        [(id,) for id in asked.watched],
        asked.graph,
    ):
        progress[id] = status, 0 if last is None else last + 1
    addressed = [key for (key,) in _held_with_messages(database, asked.lease)]
    held = [(key,) for key in _first_within(_PAGE_BYTES, addressed, _measure(database, _MESSAGE_BYTES, addressed))]
    messages = _messages(database, held)
    ids = database.execute_rows("SELECT id, key FROM asyncdag_runs WHERE key IN ({rows})", held)
    return News(
        [key for (key,) in due],
        {id: (key, messages[key]) for id, key in ids},
        progress,
        bool(database.execute("SELECT 1 FROM asyncdag_runs WHERE expires <= ? LIMIT 1", now)),
        len(held) < len(addressed) or len(held) == PAGE,
    )


def _held_with_messages(database: Database, lease: str) -> list[Row]:
    """Return a page of keys. This looks at a page of messages, and only if there are more, at the lease's own runs."""
    addressed = database.execute("SELECT run FROM asyncdag_messages LIMIT ?", PAGE)
    if len(addressed) == PAGE:
        return database.execute(
            f"SELECT key FROM asyncdag_runs WHERE lease = ? AND {_HAS_MESSAGES} LIMIT ?", lease, PAGE
        )
    holders = database.execute_rows("SELECT key, lease FROM asyncdag_runs WHERE key IN ({rows})", list(set(addressed)))
    return [(key,) for key, holder in holders if holder == lease]


class ClaimRuns(NamedTuple):
    lease: str
    keys: list[str]
    max_bytes: int
    """No further run is taken once this many bytes have been. A history is read whole, so the last may go beyond."""


def claim(database: Database, claims: list[ClaimRuns]) -> list[list[Claimed]]:
    """For each claim, take those of its first runs that are still free."""
    results = []
    for lease, due, max_bytes in claims:
        # The index gives each history's length. That bounds how many rows have to be visited for their values' sizes.
        short = _first_within(max_bytes, due, _measure(database, _ROW_BYTES, due))
        wanted = _first_within(max_bytes, short, _measure(database, _CLAIMED_BYTES, short))
        rows = database.execute_rows(
            "UPDATE asyncdag_runs SET lease = ? WHERE key IN (SELECT key FROM asyncdag_runs WHERE key IN ({rows}) "
            f"AND lease IS NULL AND {_IS_LIVE} {{skip_locked}}) RETURNING key, id, status, wake",
            [(key,) for key in wanted],
            lease,
        )
        keys = [(row[0],) for row in rows]
        histories, messages = _histories(database, keys), _messages(database, keys)
        results.append(
            [
                Claimed(key, id, RunState(*state), histories[key], messages[key], wanted[key])
                for key, id, *state in sorted(rows)
            ]
        )
    return results


def unblock(database: Database, graphs: list[tuple[str, str]]) -> list[None]:
    """Put blocked runs back to be tried. Also wake the runs that have messages, which the format does not promise."""
    for graph in graphs:
        # The subquery keeps each planner from starting at the runs, of which there may be millions.
        database.execute(
            "UPDATE asyncdag_runs SET wake = 0 WHERE key IN (SELECT run FROM asyncdag_messages WHERE "
            "(SELECT coalesce(wake, 1) FROM asyncdag_runs WHERE key = run AND graph = ? AND version = ? "
            f"AND status = 'waiting') <> 0) AND {_IS_LIVE}",
            *graph,
        )
        database.execute(
            "UPDATE asyncdag_runs SET status = 'running', wake = 0, reason = NULL "
            "WHERE graph = ? AND version = ? AND status = 'blocked'",
            *graph,
        )
    return [None] * len(graphs)


def expire(database: Database, requests: list[None]) -> list[None]:
    """Delete some of the runs that have been kept for long enough."""
    expired = database.execute("SELECT key FROM asyncdag_runs WHERE expires <= ? LIMIT ?", time.time(), 4 * PAGE)
    _delete(database, "key IN ({rows})", expired)
    return requests


# What anyone does


class Found(NamedTuple):
    key: str
    status: Status
    reason: str | None
    outcome: bytes | None


def find(database: Database, name: Name) -> Found | None:
    rows = database.execute("SELECT key, status, reason, outcome FROM asyncdag_runs WHERE graph = ? AND id = ?", *name)
    return Found(*rows[0]) if rows else None


def status_of(database: Database, name: Name) -> Status | None:
    rows = database.execute("SELECT status FROM asyncdag_runs WHERE graph = ? AND id = ?", *name)
    return rows[0][0] if rows else None


def items_of(database: Database, asked: tuple[Name, int]) -> tuple[Found | None, list[bytes]]:
    """Return a run, and a page of its items from a given number on. A page of large items has few of them."""
    name, first = asked
    if (found := find(database, name)) is None:
        return None, []
    page = "FROM asyncdag_items WHERE run = ? AND number >= ? ORDER BY number LIMIT ?"
    totals = itertools.accumulate(
        size for (size,) in database.execute(f"SELECT length(value) {page}", found.key, first, PAGE)
    )
    count = sum(total <= _PAGE_BYTES for total in totals) or 1
    return found, [value for (value,) in database.execute(f"SELECT value {page}", found.key, first, count)]


def ids_of(database: Database, asked: tuple[str, str | None, str | None]) -> list[str]:
    """Return a page of a graph's ids, in order: those that have a given status, if any, after a given id, if any."""
    graph, status, after = asked
    statement = (
        f"SELECT id FROM asyncdag_runs WHERE graph = ? AND id {'>=' if after is None else '>'} ? "
        "AND status = coalesce(?, status) ORDER BY id LIMIT ?"
    )
    return [id for (id,) in database.execute(statement, graph, after or "", status, PAGE)]


def send(database: Database, letters: list[tuple[Name, str | None, bytes | None]]) -> list[Status | None]:
    """Add messages and cancellations to the runs that have not ended. Return each run's status as it was."""
    statuses: list[Status | None] = []
    messages: list[Row] = []
    for run, name, value in letters:
        # The update locks the run's row, so the messages of all senders are committed in the order of their numbers.
        rows = database.execute(
            f"UPDATE asyncdag_runs SET sent = sent + 1, wake = CASE WHEN {_IS_LIVE} THEN 0 ELSE wake END "
            "WHERE graph = ? AND id = ? RETURNING key, status, sent",
            *run,
        )
        key, status, number = rows[0] if rows else (None, None, None)
        statuses.append(status)
        if status == BLOCKED and name is None:
            save(database, [SaveRun(str(key), (), RunState(CANCELLED, None, True))])
            messages = [message for message in messages if message[0] != key]
        elif rows and status not in ENDED:
            messages.append((key, number, time.time(), name, value))
    database.execute_rows("INSERT INTO asyncdag_messages {rows}", messages)
    return statuses


def delete(database: Database, names: list[Name]) -> list[Status | None]:
    """Delete those of some runs that have ended. Return each run's status as it was."""
    statuses = [status_of(database, name) for name in names]
    ended = [name for name, status in zip(names, statuses, strict=True) if status in ENDED]
    _delete(database, _IS_NAMED + " AND " + _HAS_ENDED, ended)
    return statuses


def forget(database: Database, names: list[Name]) -> list[None]:
    """Delete runs whose outcomes nobody will ask for. One that has not ended is cancelled, and expires as it ends."""
    deleted = _delete(database, _IS_NAMED + " AND " + _HAS_ENDED, names)
    for name in set(names) - deleted:
        # A run is forgotten only once, as a second cancellation would interrupt its clean-up.
        if database.execute(
            "UPDATE asyncdag_runs SET keep = 0, expires = ended WHERE graph = ? AND id = ? "
            "AND coalesce(keep, 1) <> 0 RETURNING 1",
            *name,
        ):
            send(database, [(name, None, None)])
    return [None] * len(names)


def forget_nested(database: Database, steps: list[tuple[str, int]]) -> list[None]:
    """Forget the runs that some steps have started. Each step is given by its run's key and its number."""
    nested = database.execute_rows(
        "SELECT graph, id FROM asyncdag_runs "
        "WHERE (parent, parent_step) IN (SELECT column1, CAST(column2 AS INTEGER) FROM ({rows}) AS steps)",
        steps,
    )
    forget(database, [Name(*row) for row in nested])
    return [None] * len(steps)


def _delete(database: Database, condition: str, rows: Sequence[tuple[str, ...]]) -> set[Name]:
    deleted = database.execute_rows(f"DELETE FROM asyncdag_runs WHERE {condition} RETURNING key, graph, id", rows)
    database.execute_rows("DELETE FROM asyncdag_items WHERE run IN ({rows})", [row[:1] for row in deleted])
    return {Name(*row[1:]) for row in deleted}


def _delete_histories(database: Database, keys: list[tuple[str]]) -> None:
    database.execute_rows("DELETE FROM asyncdag_events WHERE run IN ({rows})", keys)
    database.execute_rows("DELETE FROM asyncdag_messages WHERE run IN ({rows})", keys)
