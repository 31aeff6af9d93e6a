"""The stores of the durable rows, and the run that each contender makes on them."""

import contextlib
import sqlite3
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Iterator

from benchmarks.measure import Figures, check, timed

STEPS = 5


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
        yield path


async def time_runs(run: Callable[[str, int], Awaitable[int]], callers: int) -> Figures:
    """`run` starts a run under an id, and waits for its result."""

    async def step(i: int) -> None:
        check(await run(uuid.uuid4().hex, i), i + STEPS)

    return await timed(step, callers, seconds=2)
