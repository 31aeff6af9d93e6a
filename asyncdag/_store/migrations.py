"""The store's tables, as one migration for each format.

A released migration is never changed. To change the tables, append another, describe it in
`docs/reference/store-format.md`, and keep a store of the new format in `tests/durable/formats` or
`tests/keyed/formats`.
"""

from __future__ import annotations

from .._errors import Error
from .database import Database

_FORMAT_1 = """
CREATE TABLE asyncdag_format (version INTEGER NOT NULL);
INSERT INTO asyncdag_format VALUES (0);

CREATE TABLE asyncdag_leases (id TEXT PRIMARY KEY, holder TEXT NOT NULL, expires REAL NOT NULL);
CREATE TABLE asyncdag_receipts (connection TEXT PRIMARY KEY, commits INTEGER NOT NULL, written REAL NOT NULL);

CREATE TABLE asyncdag_runs (
    key TEXT PRIMARY KEY,
    graph TEXT NOT NULL,
    id TEXT NOT NULL,
    version TEXT NOT NULL,
    digest TEXT NOT NULL,
    status TEXT NOT NULL,
    lease TEXT REFERENCES asyncdag_leases ON DELETE SET NULL,
    wake REAL,
    sent INTEGER NOT NULL DEFAULT 0,
    parent TEXT,
    parent_step INTEGER,
    keep REAL,
    started REAL NOT NULL,
    ended REAL,
    expires REAL,
    reason TEXT,
    outcome BLOB,
    UNIQUE (graph, id)
);
CREATE INDEX asyncdag_runs_lease ON asyncdag_runs (lease) WHERE lease IS NOT NULL;
CREATE INDEX asyncdag_runs_wake ON asyncdag_runs (graph, version, wake) WHERE lease IS NULL AND wake IS NOT NULL;
CREATE INDEX asyncdag_runs_blocked ON asyncdag_runs (graph, version) WHERE status = 'blocked';
CREATE INDEX asyncdag_runs_parent ON asyncdag_runs (parent, parent_step) WHERE parent IS NOT NULL;
CREATE INDEX asyncdag_runs_expires ON asyncdag_runs (expires) WHERE expires IS NOT NULL;

CREATE TABLE asyncdag_events (
    run TEXT NOT NULL,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    time REAL NOT NULL,
    step INTEGER,
    name TEXT,
    digest TEXT,
    sent REAL,
    value BLOB,
    PRIMARY KEY (run, number)
);
CREATE TABLE asyncdag_messages (
    run TEXT NOT NULL, number INTEGER NOT NULL, sent REAL NOT NULL, name TEXT, value BLOB, PRIMARY KEY (run, number)
);
CREATE TABLE asyncdag_items (run TEXT NOT NULL, number INTEGER NOT NULL, value BLOB NOT NULL, PRIMARY KEY (run, number))
"""

_FORMAT_2 = """
CREATE TABLE asyncdag_keyed (
    name TEXT PRIMARY KEY, id TEXT NOT NULL, generation INTEGER NOT NULL, hosts INTEGER NOT NULL
);
CREATE TABLE asyncdag_hosts (
    name TEXT NOT NULL,
    number INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    actor TEXT NOT NULL,
    restarts INTEGER NOT NULL,
    lease TEXT NOT NULL REFERENCES asyncdag_leases ON DELETE CASCADE,
    cluster TEXT NOT NULL,
    PRIMARY KEY (name, number)
);
CREATE TABLE asyncdag_states (
    name TEXT NOT NULL,
    form BLOB NOT NULL,
    version INTEGER NOT NULL,
    key BLOB NOT NULL,
    state BLOB NOT NULL,
    PRIMARY KEY (name, form)
);
CREATE TABLE asyncdag_answers (
    name TEXT NOT NULL,
    call TEXT NOT NULL,
    place TEXT,
    host INTEGER NOT NULL,
    run TEXT NOT NULL,
    retriers TEXT NOT NULL,
    written REAL NOT NULL,
    digest TEXT NOT NULL,
    kind TEXT NOT NULL,
    value BLOB NOT NULL,
    items BLOB,
    raised_at INTEGER,
    PRIMARY KEY (name, call)
);
CREATE INDEX asyncdag_answers_place ON asyncdag_answers (place) WHERE place IS NOT NULL;
CREATE TABLE asyncdag_lapses (
    process TEXT NOT NULL, execution INTEGER NOT NULL, noted REAL NOT NULL, PRIMARY KEY (process, execution)
);
CREATE INDEX asyncdag_lapses_noted ON asyncdag_lapses (noted)
"""

MIGRATIONS = [_FORMAT_1, _FORMAT_2]
"""Migration number n, counting from 1, takes a store from format n - 1 to format n. Format 0 is an empty database."""


def read_format(database: Database, has_tables: bool, create: bool) -> int:
    """Return the store's format. Raise if it is too new or, without `create`, if there are no tables.

    Without `create` a store is not migrated. That is for reading its runs, whose tables are the same in every format.
    """
    found: int = database.execute("SELECT version FROM asyncdag_format")[0][0] if has_tables else 0
    if found > len(MIGRATIONS):
        raise Error(
            f"The store {database.label} has format {found}, which is newer than the format {len(MIGRATIONS)} that "
            "this release of asyncdag knows. Upgrade asyncdag."
        )
    if not (found or create):
        raise Error(f"{database.label} is not an asyncdag store. Give a store that asyncdag.open_store has opened.")
    return found


def migrate(database: Database, found: int) -> None:
    """Bring the tables from the format `found` to the newest, inside the caller's transaction."""
    for number, migration in enumerate(MIGRATIONS[found:], found + 1):
        for statement in migration.split(";"):
            database.execute(statement)
        database.execute("UPDATE asyncdag_format SET version = ?", number)
