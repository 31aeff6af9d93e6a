"""`SQLite`, the connection to a store in a file."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import sqlite3

from .._errors import Error
from . import migrations
from .database import Database, Row

_NOW = "((julianday('now') - 2440587.5) * 86400)"
_LOCKED = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}
_AWAY = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOMEM}
_BUSY_SECONDS = 1.0
"""How long SQLite itself waits for a lock, before the committer logs the wait and tries again."""


@functools.lru_cache(1024)
def _translate(statement: str) -> str:
    return statement.replace("{now}", _NOW).replace("{skip_locked}", "").replace("{keep_locked}", "")


class SQLite(Database):
    """A file in WAL mode, which the processes of one machine can share."""

    _connection: sqlite3.Connection
    _syncs = True
    """Whether the connection is set to wait for the disk at each commit."""

    def __init__(self, path: str) -> None:
        self.label = path
        self._path = pathlib.Path(path).absolute()
        self.location = str(self._path.resolve())

    def open(self, create: bool) -> None:
        self.close()
        if not self._path.parent.is_dir():
            raise FileNotFoundError(f"The store {self.label} is in a folder that does not exist. Make that folder.")
        if create:
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        elif not self._path.exists():
            raise FileNotFoundError(f"There is no store at {self.label}. Check the path.")
        self._connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)
        self.begin(write=False)
        found = self._format(create)  # Nothing is written to a file until it is known to be a store, or empty.
        self.execute("COMMIT")
        if create:
            self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA foreign_keys = ON")
        if create and found < len(migrations.MIGRATIONS):
            self.begin(write=True)
            migrations.migrate(self, self._format(create))  # Another process may have been quicker.
            self.execute("COMMIT")

    def _format(self, create: bool) -> int:
        foreign = Error(f"{self.label} is not an asyncdag store, and has been left as it was. Give another path.")
        try:
            tables = {name for (name,) in self.execute("SELECT name FROM sqlite_master")}
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise foreign from None
            raise
        # SQLite takes a file of one byte for an empty database.
        if (tables or self._path.stat().st_size == 1) and "asyncdag_format" not in tables:
            raise foreign
        return migrations.read_format(self, bool(tables), create)

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        return self._connection.execute(_translate(statement), parameters).fetchall()

    def begin(self, write: bool, sync: bool = True) -> None:
        if write and sync != self._syncs:
            self._connection.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
            self._syncs = sync
        self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def reset(self) -> None:
        with contextlib.suppress(AttributeError, sqlite3.Error):
            self._connection.rollback()

    def has_committed(self) -> bool:
        return False

    def is_temporary(self, error: Exception, opening: bool) -> bool:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary result code.
        return code in _LOCKED or (code in _AWAY and not opening)

    def close(self) -> None:
        with contextlib.suppress(AttributeError, sqlite3.Error):
            self._connection.close()
