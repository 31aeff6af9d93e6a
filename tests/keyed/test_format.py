"""A store of each released format must open, with its keyed actors' states and their stored answers."""

import shutil

import pytest
from durable.formats import format_1
from stores import sql
from support import collect

import asyncdag
from asyncdag._store import migrations

from .formats import format_2
from .formats.format_2 import KEYS, Cart, make_job


@pytest.fixture
async def kept(location, tmp_path, monkeypatch):
    """The kept store. PostgreSQL gets the same rows, in the tables of format 2."""
    copy = str(shutil.copy(format_2.STORE, tmp_path / "kept.db"))
    if "://" not in location:
        return copy
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:2])
        await (await asyncdag.open_store(location)).aclose()
    import psycopg

    with psycopg.connect(location) as connection:
        for table in ("leases", "runs", "events", "keyed", "hosts", "states", "answers"):
            for row in sql(copy, f"SELECT * FROM asyncdag_{table}"):
                connection.execute(f"INSERT INTO asyncdag_{table} VALUES ({', '.join(['%s'] * len(row))})", row)
    return location


async def test_the_keyed_actors_in_a_store_of_format_2_load_and_know_their_answers(kept):
    assert len(sql(kept, "SELECT * FROM asyncdag_hosts")) == 2
    assert sql(kept, "SELECT status FROM asyncdag_runs") == [("running",)]
    async with asyncdag.open_store(kept) as store, asyncdag.keyed(Cart, store=store) as carts:
        assert set(await collect(carts.keys())) == {*KEYS, "bound", "called", "nested"}
        assert [await carts[key].items() for key in KEYS] == [[repr(key)] for key in KEYS]
        async with asyncdag.compile(make_job(carts), store=store) as graph:
            assert await graph.run("cut").result() == [1, 1, 1]
        assert [await carts[key].items() for key in ("bound", "called", "nested")] == [["tea"]] * 3


async def test_a_store_of_format_1_gains_the_tables_of_keyed_actors(tmp_path):
    copy = str(shutil.copy(format_1.STORE, tmp_path / "kept.db"))
    runs = sql(copy, "SELECT key, status FROM asyncdag_runs")
    async with asyncdag.open_store(copy) as store, asyncdag.keyed(Cart, store=store) as carts:
        assert await carts["ann"].add("tea") == 1
    assert sql(copy, "SELECT key, status FROM asyncdag_runs") == runs
