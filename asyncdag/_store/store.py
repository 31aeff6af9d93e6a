"""`open_store`, and the `Store` that it gives."""

from __future__ import annotations

import asyncio
import math
import os
import re
import weakref
from collections.abc import Generator
from typing import Any, Self

from .._transport import service
from .committer import Committer
from .database import Database


class Store:
    """A database that holds durable runs and keyed actors, as `open_store` gives it. Pass it to `compile` or `keyed`.

    Any loop or thread may use a store. Another process opens the same path or URL itself.

    Example:
        ```python
        import asyncdag

        store = await asyncdag.open_store("shop.db")
        print(store)
        await store.aclose()
        ```

        ```text
        <Store shop.db>
        ```
    """

    def __init__(self, database: Database, lease: float, create: bool) -> None:
        self._label = database.label
        self._settings = database, lease, create
        self._committer: Committer | None = None

    async def _open(self) -> Self:
        if self._committer is None:
            self._committer = Committer(*self._settings)
            weakref.finalize(self, self._committer.close).atexit = False
        try:
            await service.wait(self._committer.opened)
        except BaseException:
            self._committer.close()
            raise
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._open().__await__()

    async def __aenter__(self) -> Self:
        return await self._open()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Finish the writes that have been asked for, and disconnect. The graphs that use the store stop working.

        If the database is away, this gives up on those writes, none of which has been acknowledged. Cancelling it does
        not stop the store from closing.
        """
        if (committer := self._committer) is not None:
            committer.close()
            await service.wait(committer.finished)
            await asyncio.sleep(0)  # Let the answers to the last writes reach those who wait for them.

    def __repr__(self) -> str:
        return f"<Store {self._label}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A store belongs to its process. Call asyncdag.open_store in the other process.")


def committer_of(store: object) -> Committer:
    """Return the committer of a store that a user has passed in."""
    if not isinstance(store, Store) or store._committer is None:
        given = "one that has not been awaited" if isinstance(store, Store) else f"a {type(store).__name__}"
        raise TypeError(f"store= takes an open store, not {given}. Use `async with asyncdag.open_store(...) as store`.")
    return store._committer


def database_at(location: str | os.PathLike[str], lease: float) -> Database:
    """Return a connection, not yet open, for a path or a URL."""
    location = os.fspath(location)
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from .postgresql import PostgreSQL
        except ImportError as error:
            raise ImportError("A PostgreSQL store needs psycopg 3: pip install 'psycopg[binary]'") from error
        return PostgreSQL(location, lease)
    if location in ("", ":memory:") or re.search(r"://|:[^/]*@|^\W*postgres(ql)?:|\bpassword\s*=", location):
        # The location is not quoted, as it may be a mistyped URL with a password in it.
        raise ValueError("A store is the path of an SQLite file, or a URL that starts with postgresql://.")
    from .sqlite import SQLite

    return SQLite(location)


def open_store(location: str | os.PathLike[str], *, lease: float = 10) -> Store:
    """Open a store for durable runs and keyed actors, making it if it does not exist.

    Await the result, or use it with `async with`, which also closes the store. Nothing is acknowledged before it is on
    disk. While an open store is away, locked or full, work waits and the log says why.

    Values are stored as pickles, so whoever can write to the store can run code in your processes. A new file can be
    read and written only by its owner.

    Args:
        location: The path of an SQLite file, for the processes of one machine. Or a `postgresql://` URL, for several
            machines, which needs the `postgresql` extra.
        lease: For how many seconds this process may be dead or paused before other processes take over its runs.
            The hosts of its keyed actors have leases of the same length.

    Returns:
        The `Store`.

    Raises:
        FileNotFoundError: The file's folder does not exist.
        Error: The file is not a store, the store has a newer format, or the server cannot be reached or refuses the
            password. Nothing has been changed.
        ValueError: `location` is neither a path nor a valid PostgreSQL URL, or `lease` is not a positive number.
        ImportError: The store is on PostgreSQL, and psycopg is not installed.

    Example:
        ```python
        import asyncdag


        async def greet(name):
            return f"Hello, {name}"


        async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
            await (await graph.start("greeting-1", "Ann")).result()

        async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
            print(await graph.run("greeting-1").result())
        ```

        ```text
        Hello, Ann
        ```
    """
    if not isinstance(lease, int | float) or not 0 < lease < math.inf:
        raise ValueError(f"lease must be a number of seconds above 0, not {lease!r}.")
    return Store(database_at(location, lease), float(lease), create=True)
