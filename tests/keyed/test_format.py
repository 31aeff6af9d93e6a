"""A store of each released format must open, with its keyed actors' states and their stored answers."""

import itertools
import shutil

import pytest
from durable.formats import format_1
from stores import sql
from support import collect

import asyncdag
from asyncdag._store import migrations

from .formats import format_2
from .formats.format_2 import KEYS, Cart, make_job

TABLES = [("leases", "runs", "events", "messages", "items"), ("keyed", "hosts", "states", "answers", "lapses")]
"""The tables that each format adds."""


@pytest.fixture
def open_kept(location, tmp_path, monkeypatch):
    async def open_kept(store, format):
        """Return the location of a copy of a kept store. PostgreSQL gets the same rows, in that format's tables."""
        copy = str(shutil.copy(store, tmp_path / "kept.db"))
        if "://" not in location:
            return copy
        with monkeypatch.context() as patch:
            patch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:format])
            await (await asyncdag.open_store(location)).aclose()
        import psycopg

        with psycopg.connect(location) as connection:
            for table in itertools.chain(*TABLES[:format]):
                for row in sql(copy, f"SELECT * FROM asyncdag_{table}"):
                    connection.execute(f"INSERT INTO asyncdag_{table} VALUES ({', '.join(['%s'] * len(row))})", row)
        return location

    return open_kept


async def test_the_keyed_actors_in_a_store_of_format_2_load_and_know_their_answers(open_kept):
    kept = await open_kept(format_2.STORE, 2)
    assert len(sql(kept, "SELECT * FROM asyncdag_hosts")) == 2
    assert sql(kept, "SELECT status FROM asyncdag_runs") == [("running",)]
    async with asyncdag.open_store(kept) as store, asyncdag.keyed(Cart, store=store) as carts:
        assert set(await collect(carts.keys())) == {*KEYS, "bound", "called", "nested"}
        assert [await carts[key].items() for key in KEYS] == [[repr(key)] for key in KEYS]
        async with asyncdag.compile(make_job(carts), store=store) as graph:
            assert await graph.run("cut").result() == [1, 1, 1]
        assert [await carts[key].items() for key in ("bound", "called", "nested")] == [["tea"]] * 3


async def test_a_store_of_format_1_gains_the_tables_of_keyed_actors_and_keeps_its_rows(open_kept):
    def rows():
        runs = [run[:6] + run[7:] for run in sql(kept, "SELECT * FROM asyncdag_runs")]  # Expired leases are cleared.
        others = [sql(kept, f"SELECT * FROM asyncdag_{table}") for table in ("events", "messages", "items")]
        return [sorted(table, key=repr) for table in (runs, *others)]

    kept = await open_kept(format_1.STORE, 1)
    before = rows()
    async with asyncdag.open_store(kept) as store, asyncdag.keyed(Cart, store=store) as carts:
        assert await carts["ann"].add("tea") == 1
    assert rows() == before
    assert sql(kept, "SELECT version FROM asyncdag_format") == [(len(migrations.MIGRATIONS),)]
