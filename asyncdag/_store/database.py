"""`Database`, the base class of the connections to SQLite and PostgreSQL."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Row: TypeAlias = tuple[Any, ...]

_MAX_ROWS = 256
_MAX_BYTES = 64 << 20
"""A statement takes no further row once it has this many rows, or this many bytes of values."""


class Database(abc.ABC):
    """One connection, for one thread.

    Statements are written in the SQL that both databases understand, with SQLite's names for types and `?` for each
    parameter. `{now}` stands for the database's clock, in seconds since 1970. `{skip_locked}` ends a `SELECT` that is
    to lock its rows, and pass over those that another transaction has locked. `{keep_locked}` ends one whose rows
    must not be deleted before the transaction ends.
    """

    label: str
    """Names the store in messages. It contains no password."""
    location: str
    """The absolute path or the URL by which another process opens the same database."""

    @abc.abstractmethod
    def open(self, create: bool) -> None:
        """Connect for the first time, and check the format. With `create`, also make or migrate the tables."""

    @abc.abstractmethod
    def execute(self, statement: str, *parameters: object) -> list[Row]:
        """Run a statement, and return its rows. If it gives none, its error may come later in the transaction."""

    @abc.abstractmethod
    def begin(self, write: bool, sync: bool = True) -> None:
        """Begin a transaction, connecting again if need be. A transaction that only reads sees one snapshot.

        Without `sync`, the commit does not wait for the disk. The next commit that does also makes this one durable.
        """

    @abc.abstractmethod
    def reset(self) -> None:
        """After an error: give up the open transaction, if there is one. This never raises."""

    @abc.abstractmethod
    def has_committed(self) -> bool:
        """After `COMMIT` has raised: return whether the transaction was committed all the same."""

    @abc.abstractmethod
    def is_temporary(self, error: Exception, opening: bool) -> bool:
        """Return whether to wait and try again after an error. While `opening`, only a lock is worth waiting for."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close the connection. This never raises."""

    def describe(self, error: Exception) -> str:
        """Return an error's text for a message."""
        return str(error)

    def execute_rows(self, statement: str, rows: Sequence[Row], *parameters: object) -> list[Row]:
        """Run a statement whose `{rows}` stands for a `VALUES` list, in parts if the list is long.

        `parameters` are for the part of the statement before `{rows}`. With no rows, nothing is run.
        """
        if len(rows) <= 1:
            return self.execute(_with_rows(statement, 1, len(rows[0])), *parameters, *rows[0]) if rows else []
        results: list[Row] = []
        for count, values in _parts(rows):
            results += self.execute(_with_rows(statement, count, len(rows[0])), *parameters, *values)
        return results


@functools.lru_cache(1024)
def _with_rows(statement: str, count: int, columns: int) -> str:
    return statement.replace("{rows}", "VALUES " + ",".join([f"({','.join('?' * columns)})"] * count))


def _parts(rows: Sequence[Row]) -> Iterator[tuple[int, list[object]]]:
    """Yield the number of rows, and their values in one list, for each statement."""
    values: list[object] = []
    count = size = 0
    for row in rows:
        values += row
        count += 1
        if type(row[-1]) is bytes:  # A stored value is always the last column.
            size += len(row[-1])
        if count == _MAX_ROWS or size >= _MAX_BYTES:
            yield count, values
            values, count, size = [], 0, 0
    if count:
        yield count, values
