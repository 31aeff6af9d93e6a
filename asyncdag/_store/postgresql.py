"""`PostgreSQL`, the connection to a store on a server. Importing this module needs psycopg."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import secrets
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from .database import Database, Row
from .migrations import migrate, read_format
from .round_trips import Connection

_SPELLINGS = {
    "BLOB": "BYTEA",
    "REAL": "DOUBLE PRECISION",
    "INTEGER": "BIGINT",
    "{now}": "CAST(extract(epoch FROM clock_timestamp()) AS DOUBLE PRECISION)",
    "{skip_locked}": "FOR UPDATE SKIP LOCKED",
    "{keep_locked}": "FOR KEY SHARE",
}
_TEMPORARY = psycopg.OperationalError, errors.IdleInTransactionSessionTimeout, errors.ReadOnlySqlTransaction
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
"""Options that the URL may override. Without them, a server that has gone silent would be noticed after hours."""
_MIGRATION_LOCK = int.from_bytes(b"asyncdag")
_WRITE_RECEIPT = (
    "INSERT INTO asyncdag_receipts AS old VALUES (?, ?, {now}) ON CONFLICT (connection) DO UPDATE "
    "SET commits = greatest(old.commits, excluded.commits), written = excluded.written"
)
"""Raises a receipt's number. It waits for any transaction that has the row."""
_RECEIPT_SECONDS = 30 * 86400
"""The age at which the receipt of a process that crashed is deleted."""
_TRIP_BYTES = 6000
"""About how many bytes of statements may share a round trip. libpq sends up to 8 KiB with one system call, so a process
cannot be paused between two of them, where the server's timeout for idle transactions would not be running."""


@functools.lru_cache(1024)
def _translate(statement: str) -> tuple[bytes, bool]:
    """Return a statement in PostgreSQL's dialect, and whether it is one whose answer nobody needs."""
    can_wait = statement.startswith(("BEGIN", "SET", "INSERT", "UPDATE", "DELETE")) and "RETURNING" not in statement
    for ours, theirs in _SPELLINGS.items():
        statement = statement.replace(ours, theirs)
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode(), can_wait


def _size(statement: bytes, parameters: tuple[object, ...]) -> int:
    """Return an upper bound on the bytes that a statement takes to send, or any size that is beyond a trip's."""
    size = 100 + len(statement) + 32 * len(parameters)
    if size < _TRIP_BYTES:
        for value in parameters:
            if isinstance(value, bytes | str):
                size += len(value) * (4 if isinstance(value, str) else 1)
    return size


class PostgreSQL(Database):
    """A connection that is made again whenever it is lost.

    If it is lost during a commit, the transaction may or may not have been committed. So each transaction writes its
    number to this object's *receipt*, a row that `has_committed` reads afterwards.

    Within a transaction, a small statement that gives no rows is sent with the next one that does, or with `COMMIT`,
    which raises any error of its. So a step's commit takes two round trips: one begins and checks the leases, and the
    other writes and commits.
    """

    def __init__(self, url: str, lease: float) -> None:
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, ValueError):  # The error quotes the URL, so it must not become the next one's context.
            self._options = {}
        host, port, name = (str(self._options.get(part, "")) for part in ("host", "port", "dbname"))
        if not self._options or "@" in host[1:] + port + name:  # A part of the password has been taken for one of them.
            raise ValueError(
                "The store's URL is not valid. Write it as postgresql://user:password@host:port/database, and "
                "percent-encode any @, /, % or space in the password."
            )
        self.label = f"postgresql://{host}{port and ':'}{port}/{name}"
        self.location = url
        self._lease = lease
        self._connection: Connection | None = None
        self._queued = 0
        """The size of the statements that wait for the next round trip."""
        self._in_transaction = False
        self._is_receipt_queued = False
        self._receipt = secrets.token_hex(16)
        self._commits = 0

    def _connect(self) -> Connection:
        connection = psycopg.connect(autocommit=True, **self._options)
        # The timeout frees the locks of a process that is paused inside a transaction. Every statement here has an
        # index, but a plan that was prepared while a table was small would go on scanning it.
        try:
            connection.execute(
                f"SET idle_in_transaction_session_timeout = {min(math.ceil(self._lease) * 1000, 2**31 - 1)};"
                "SET synchronous_commit = on; SET default_transaction_isolation = 'read committed';"
                "SET enable_seqscan = off; SET jit = off".encode()
            )
            self._connection = Connection(connection)
        except BaseException:
            connection.close()
            raise
        return self._connection

    def open(self, create: bool) -> None:
        self.execute("BEGIN")
        self.execute("SET LOCAL idle_in_transaction_session_timeout = '1min'")
        self.execute("SELECT pg_advisory_xact_lock(?)", _MIGRATION_LOCK)
        listed = self.execute(
            "SELECT 1 FROM pg_tables WHERE tablename = 'asyncdag_format' AND schemaname = ANY(current_schemas(false))"
        )
        found = read_format(self, bool(listed), create)
        if create:
            migrate(self, found)
            self.execute("DELETE FROM asyncdag_receipts WHERE written < {now} - ?", _RECEIPT_SECONDS)
        self.execute("COMMIT")

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        connection = self._connection or self._connect()
        text, can_wait = _translate(statement)
        size = _size(text, parameters)
        # `has_committed` can wait for a transaction only if that has locked the receipt before `COMMIT` is sent.
        if self._queued and (self._queued + size > _TRIP_BYTES or (statement == "COMMIT" and self._is_receipt_queued)):
            self._exchange(connection)
        connection.queue(text, parameters)
        self._queued += size
        if statement.startswith(("BEGIN", "COMMIT")):
            self._in_transaction = statement != "COMMIT"
        return [] if can_wait and self._in_transaction and size <= _TRIP_BYTES else self._exchange(connection)

    def _exchange(self, connection: Connection) -> list[Row]:
        self._queued, self._is_receipt_queued = 0, False
        return connection.exchange()

    def begin(self, write: bool, sync: bool = True) -> None:
        if not write:
            self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            return
        self.execute("BEGIN")
        if not sync:
            self.execute("SET LOCAL synchronous_commit = off")
        self._commits += 1
        self.execute(_WRITE_RECEIPT, self._receipt, self._commits)
        self._is_receipt_queued = True

    def has_committed(self) -> bool:
        return self.execute(_WRITE_RECEIPT + " RETURNING commits", self._receipt, 0) == [(self._commits,)]

    def reset(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection, self._queued = None, 0
        self._in_transaction = self._is_receipt_queued = False

    def is_temporary(self, error: Exception, opening: bool) -> bool:
        return isinstance(error, _TEMPORARY) and not opening

    def describe(self, error: Exception) -> str:
        text = " ".join(str(error).split())
        return text.replace(password, "***") if (password := self._options.get("password")) else text

    def close(self) -> None:
        if self._connection is not None and self._commits:
            with contextlib.suppress(psycopg.Error):
                self.execute("DELETE FROM asyncdag_receipts WHERE connection = ?", self._receipt)
        self.reset()
