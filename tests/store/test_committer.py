"""Group commit, and leases."""

import asyncio
import threading

import pytest
from stores import sql, until

import asyncdag
from asyncdag._store.leases import Lease, LeaseLost


async def test_the_writes_that_wait_share_one_transaction_off_the_loop(location):
    entered, gate, calls = threading.Event(), threading.Event(), []

    def write(database, items):
        calls.append((threading.current_thread(), items))
        entered.set()
        gate.wait()
        return [2 * item for item in items]

    async with asyncdag.open_store(location) as store:
        first = store._committer.write(write, 0)
        await asyncio.to_thread(entered.wait)
        rest = [store._committer.write(write, number) for number in range(1, 100)]
        gate.set()
        assert await asyncio.gather(first, *rest) == list(range(0, 200, 2))
    assert [items for _, items in calls] == [[0], list(range(1, 100))]
    assert calls[0][0] is not threading.current_thread()
    with pytest.raises(asyncdag.Error, match="has been closed"):
        await store._committer.write(write, 0)


async def test_a_commit_waits_for_the_disk_unless_no_write_needs_that(location, monkeypatch):
    entered, gate, lease, synced = threading.Event(), threading.Event(), Lease(), []

    def note(database, items):
        [(setting,)] = database.execute("SHOW synchronous_commit" if "://" in location else "PRAGMA synchronous")
        synced.append(setting in ("on", 2))
        return items

    def block(database, _):
        entered.set()
        gate.wait()

    def write(sync):
        store._committer.write_then(note, None, lease, asyncio.get_running_loop(), (done := asyncio.Event()).set, sync)
        return done.wait()

    async with asyncdag.open_store(location, lease=1000) as store:
        with monkeypatch.context() as patch:
            patch.setattr("asyncdag._store.committer._UNSYNCED_SECONDS", 1000)
            for sync in (False, False, True, False):
                await write(sync)
            store._committer.read(block, None)
            await asyncio.to_thread(entered.wait)
            together = write(False), write(True)
            gate.set()
            await asyncio.gather(*together)
        assert synced == [True, False, True, False, True]  # The first also stores the lease.
        renewed = lease.certain_until
        await write(False)
        await until(lambda: lease.certain_until > renewed)  # A renewal soon follows, and waits for the disk.


async def test_a_callback_that_raises_loses_no_other_answer(tmp_path):
    loop, errors, lease = asyncio.get_running_loop(), [], Lease()
    loop.set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
    gate = threading.Event()
    try:
        async with asyncdag.open_store(tmp_path / "store.db") as store:
            store._committer.write(lambda _, items: [gate.wait()], None)
            store._committer.write_then(lambda _, items: items, None, lease, loop, lambda: 1 / 0)
            following = store._committer.confirm(lease)
            gate.set()
            await following
    finally:
        loop.set_exception_handler(None)
    assert errors == [ZeroDivisionError]


async def test_only_the_writes_of_a_lease_that_has_ended_are_refused(location):
    lost, kept, written = Lease(), Lease(), []

    def write(database, items):
        written.extend(items)
        return items

    async with asyncdag.open_store(location) as store:
        committer = store._committer
        await asyncio.gather(committer.confirm(lost), committer.confirm(kept))
        sql(location, f"DELETE FROM asyncdag_leases WHERE id = '{lost.id}'")
        for _ in range(2):
            writes = committer.write(write, "lost", lost), committer.write(write, "kept", kept)
            refused, _ = await asyncio.gather(*writes, return_exceptions=True)
            assert type(refused) is LeaseLost
        assert (written, lost.is_over, kept.is_over) == (["kept"] * 2, True, False)
    assert sql(location, "SELECT * FROM asyncdag_leases") == sql(location, "SELECT * FROM asyncdag_receipts") == []


async def test_a_lease_is_not_lost_because_another_transaction_refers_to_it(postgresql):
    """PostgreSQL locks a lease's row for a transaction that sends two messages to one of the lease's runs."""
    import psycopg

    location, lease = postgresql.new_store(), Lease()
    async with asyncdag.open_store(location) as store:
        await store._committer.confirm(lease)
        with psycopg.connect(location) as other:
            other.execute("SELECT * FROM asyncdag_leases FOR KEY SHARE")
            await store._committer.confirm(lease)
        assert not lease.is_over
