"""The stores of the durable and keyed rows, and the work that each contender does on them."""

import contextlib
import itertools
import os
import sqlite3
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Iterator

from benchmarks.measure import Figures, check, timed

STEPS = 5
KEYS = 10_000


@contextlib.contextmanager
def new_store(kind: str) -> Iterator[str]:
    """Yields the path of an empty SQLite file in WAL mode, or the URL of a new PostgreSQL server. Both use fsync."""
    if kind == "postgresql":
        from tests import postgres

        with postgres.running(fsync=True) as server:
            yield server.url()
        return
    # The system's temporary folder may be in memory, where fsync costs nothing.
    with tempfile.TemporaryDirectory(dir="build") as folder:
        with contextlib.closing(sqlite3.connect(path := f"{folder}/store.db")) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
        yield os.path.abspath(path)


async def time_runs(run: Callable[[str, int], Awaitable[int]], callers: int) -> Figures:
    """`run` starts a run under an id, and waits for its result."""

    async def step(i: int) -> None:
        check(await run(uuid.uuid4().hex, i), i + STEPS)

    return await timed(step, callers, seconds=2)


class Counts:
    """A count for each key, in SQLite. Each change is committed as durably as a store's."""

    def __init__(self, path: str) -> None:
        self.connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self.connection.execute("PRAGMA synchronous = FULL")
        self.connection.execute("CREATE TABLE counts (key INTEGER PRIMARY KEY, count INTEGER)")

    def add(self, key: int) -> int:
        statement = "INSERT INTO counts VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        return self.connection.execute(statement, (key,)).fetchall()[0][0]


async def time_counts(add: Callable[[int], Awaitable[int]], callers: int, keys: int = KEYS, first: int = 1) -> Figures:
    """Visits the keys in turn. `add` adds one to a key's count, which it takes to `first` at the first visit."""
    visits = itertools.count()

    async def step(_: int) -> None:
        earlier, key = divmod(next(visits), keys)
        check(await add(key), first + earlier)

    return await timed(step, callers, seconds=2)
