"""How statements reach PostgreSQL."""

import asyncio
import threading

import pytest
from stores import sql, until

import asyncdag
from asyncdag._store import round_trips
from asyncdag._store.leases import Lease, LeaseLost


def insert(database, items):
    database.execute_rows("INSERT INTO asyncdag_items {rows}", items)
    return items


@pytest.fixture
def location(postgresql):
    return postgresql.new_store()


@pytest.mark.parametrize("lease", [Lease(), None], ids=["lease", "no lease"])
async def test_a_small_write_takes_two_round_trips_and_locks_its_receipt_in_the_first(location, lease, monkeypatch):
    trips, queue, exchange = [[]], round_trips.Connection.queue, round_trips.Connection.exchange
    async with asyncdag.open_store(location, lease=3600) as store:
        await store._committer.write(insert, ("run", 0, b""), lease)
        with monkeypatch.context() as patch:
            patch.setattr(round_trips.Connection, "queue", lambda *args: trips[-1].append(args[1]) or queue(*args))
            patch.setattr(round_trips.Connection, "exchange", lambda self: trips.append([]) or exchange(self))
            await store._committer.write(insert, ("run", 1, b""), lease)
    first, second = trips[:-1]
    assert (first[0], b"asyncdag_receipts" in first[1], second[-1]) == (b"BEGIN", True, b"COMMIT")
    assert sql(location, "SELECT count(*) FROM asyncdag_items") == [(2,)]


async def test_the_error_of_a_statement_that_is_sent_with_the_commit_fails_the_whole_write(location):
    def insert_twice(database, items):
        return insert(database, items) and insert(database, items)

    async with asyncdag.open_store(location) as store:
        await store._committer.confirm(Lease())
        with pytest.raises(asyncdag.Error, match="duplicate key"):
            await store._committer.write(insert_twice, ("run", 0, b""))
        await store._committer.write(insert, ("run", 1, b""))
    assert sql(location, "SELECT number FROM asyncdag_items") == [(1,)]


async def test_prepared_statements_are_bounded(location, monkeypatch):
    def read(database, _):
        numbers = [database.execute(f"SELECT {number % 12} + ?", 0)[0][0] for number in range(24)]
        return numbers, database.execute("SELECT count(*) FROM pg_prepared_statements")[0][0]

    monkeypatch.setattr(round_trips, "_MAX_PREPARED", 5)
    async with asyncdag.open_store(location) as store:
        numbers, prepared = await store._committer.read(read, None)
    assert numbers == [*range(12)] * 2
    assert prepared <= 5 + 1  # The statement that counts is one too.


async def test_a_process_that_is_paused_between_two_round_trips_loses_its_locks_and_writes_nothing(location):
    lease, paused, gate = Lease(), threading.Event(), threading.Event()

    def pause(database, items):
        insert(database, items)
        paused.set()
        gate.wait()
        return items

    async with asyncdag.open_store(location, lease=1) as store:
        await store._committer.confirm(lease)
        write = store._committer.write(pause, ("run", 0, b""), lease)
        try:
            await until(paused.is_set)
            await asyncio.to_thread(sql, location, "DELETE FROM asyncdag_leases")  # This waits for the lock.
        finally:
            gate.set()
        with pytest.raises(LeaseLost):
            await write
    assert sql(location, "SELECT * FROM asyncdag_items") == []
