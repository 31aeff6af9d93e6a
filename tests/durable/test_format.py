"""A store of each released format must open, and its runs must finish."""

import decimal
import shutil

import pytest
from stores import sql
from support import collect

import asyncdag
from asyncdag._store import migrations

from .formats import format_1
from .formats.format_1 import Shop, Size, make_job, make_order, total

STEP_ID = "77bbec8af0a0fe80582f90825109c7c7-run.0"
FIRST_ITEMS = [decimal.Decimal("1.50"), 7, ([1, 2], 3)]


@pytest.fixture
async def kept(location, tmp_path, monkeypatch):
    """The kept store. PostgreSQL gets the same rows, in the tables of format 1."""
    copy = str(shutil.copy(format_1.STORE, tmp_path / "kept.db"))
    if "://" not in location:
        return copy
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:1])
        await (await asyncdag.open_store(location)).aclose()
    import psycopg

    with psycopg.connect(location) as connection:
        for table in ("leases", "runs", "events", "messages", "items"):
            for row in sql(copy, f"SELECT * FROM asyncdag_{table}"):
                connection.execute(f"INSERT INTO asyncdag_{table} VALUES ({', '.join(['%s'] * len(row))})", row)
    return location


async def test_the_runs_in_a_store_of_format_1_finish(kept):
    statuses = {status for (status,) in sql(kept, "SELECT status FROM asyncdag_runs")}
    assert statuses == {"running", "waiting", "blocked", "succeeded", "failed", "cancelled"}
    kinds = {kind for (kind,) in sql(kept, "SELECT kind FROM asyncdag_events")}
    assert len(kinds) == 12
    job = make_job(Shop.remote(False))
    async with (
        asyncdag.open_store(kept) as store,
        asyncdag.compile(job, store=store, version=1) as graph,
        asyncdag.compile(job, store=store, version=2),
        asyncdag.compile(total, store=store) as totals,
    ):
        assert await (await totals.start("total", make_order())).result() == decimal.Decimal("4.50")
        assert await collect((await graph.start("succeeded", "succeeded", make_order())).stream()) == FIRST_ITEMS
        assert await collect(graph.run("running").stream()) == [*FIRST_ITEMS, STEP_ID]
        for id in ("waiting", "blocked"):
            assert await collect(graph.run(id).stream()) == [*FIRST_ITEMS, (Size.SMALL, "sent")]
        with pytest.raises(asyncdag.OverloadedError, match="busy"):
            await graph.run("failed").result()
        await graph.run("returning").send("go")
        assert await collect(graph.run("returning").stream(3)) == ["returned"]
        await graph.run("cancelling").send("go", "cleaned up")
        assert await anext(graph.run("cancelling").stream(3)) == "cleaned up"
        for id in ("cancelled", "cancelling"):
            with pytest.raises(asyncdag.Error, match="was cancelled"):
                await graph.run(id).result()


async def test_a_later_migration_is_applied_once_and_keeps_the_runs(kept, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, "CREATE TABLE asyncdag_more (x INTEGER)"])
    for _ in range(2):
        async with asyncdag.open_store(kept) as store, asyncdag.compile(total, store=store) as graph:
            assert await graph.run("total").status() == "succeeded"
    assert sql(kept, "SELECT version FROM asyncdag_format") == [(len(migrations.MIGRATIONS),)]
    assert sql(kept, "SELECT * FROM asyncdag_more") == []
