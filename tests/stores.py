"""Looking into a store from outside, and waiting for what only polling can show."""

import asyncio
import contextlib
import inspect
import sqlite3


def sql(location, statement):
    """Run a statement on a connection of its own, and return its rows."""
    if not location.startswith("postgresql://"):
        with contextlib.closing(sqlite3.connect(location, timeout=60, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()
    import psycopg

    with psycopg.connect(location, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


async def until(condition):
    while not (await found if inspect.isawaitable(found := condition()) else found):
        await asyncio.sleep(0.01)


async def until_status(run, status):
    async def has_it():
        found = await run.status()
        assert found in (status, "running", "waiting"), await asyncio.gather(run.result(), return_exceptions=True)
        return found == status

    await until(has_it)
