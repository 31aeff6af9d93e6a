"""What a poll finds, and what it costs."""

import asyncio

import pytest
from stores import sql, until_status

import asyncdag
from asyncdag._durable import scheduler, tables
from asyncdag._durable.tables import PAGE, WAITING, Name, Poll, RunState, SaveRun, StartRun
from asyncdag._store.leases import Lease


async def wait_for_note():
    return await asyncdag.receive("note")


def add_messages_to_another_graph(location, count):
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    sql(location, f"INSERT INTO asyncdag_messages {numbers} SELECT '0-{count}-' || i, 1, 0, 'note', NULL FROM n")


async def test_a_message_wakes_a_run_that_was_released_before_its_holder_saw_the_message(store):
    committer, lease, name = store._committer, Lease(), Name("graph", "id")
    await committer.write(tables.start, StartRun("key", name, "", "", b"", None, lease.id, False, None), lease)
    await committer.write(tables.send, (name, "note", b""))
    await committer.write(tables.save, SaveRun("key", (), RunState(WAITING, None, release=True)), lease)
    assert (await committer.read(tables.poll, Poll("graph", "", lease.id, 1, []))).due == ["key"]


async def test_a_held_run_gets_its_message_from_behind_many_others(location, store):
    add_messages_to_another_graph(location, 2 * PAGE)
    async with asyncdag.compile(wait_for_note, store=store) as graph:
        await until_status(run := await graph.start("one"), "waiting")
        await run.send("note", 7)
        assert await asyncio.wait_for(run.result(), 25) == 7  # After 30 s it would leave memory, and be claimed.


async def test_the_work_of_a_poll_does_not_grow_with_the_messages_of_other_graphs(tmp_path):
    def count_instructions(database, asked):
        counted = []
        database._connection.set_progress_handler(lambda: counted.append(1), 1)
        tables.poll(database, asked)
        database._connection.set_progress_handler(None, 1)
        return len(counted)

    location, counts = str(tmp_path / "store.db"), []
    async with asyncdag.open_store(location) as store:
        for count in (PAGE, 20 * PAGE):
            add_messages_to_another_graph(location, count)
            counts.append(await store._committer.read(count_instructions, Poll("graph", "", "lease", PAGE, [])))
    assert 0 < counts[1] < 2 * counts[0]


@pytest.mark.parametrize("large", ["history", "messages"])
async def test_large_runs_are_read_a_few_at_a_time(store, large, monkeypatch):
    size, unreplayed, peaks, claim = 100_000, set(), [], tables.claim

    def spy(database, claims):
        results = claim(database, claims)
        unreplayed.update(run.id for claimed in results for run in claimed)
        peaks.append(len(unreplayed))
        return results

    async def job(id, padding):
        await asyncdag.receive("note")
        unreplayed.discard(id)

    async with asyncdag.compile(job, store=store) as graph:
        runs = [await graph.start(id, id, bytes(size * (large == "history"))) for id in "abcdefgh"]
    for run in runs:
        await run.send("note", bytes(size * (large == "messages")))
    monkeypatch.setattr(scheduler, "_MAX_UNREPLAYED_BYTES", 2 * size)
    monkeypatch.setattr(tables, "claim", spy)
    async with asyncdag.compile(job, store=store) as graph:
        await asyncio.gather(*[graph.run(run.id).result() for run in runs])
    assert max(peaks) == 2


async def test_a_poll_reads_the_large_messages_of_a_few_runs(store, monkeypatch):
    committer, lease = store._committer, Lease()
    for id in "abc":
        name = Name("graph", id)
        await committer.write(tables.start, StartRun(id, name, "", "", b"", None, lease.id, False, None), lease)
        await committer.write(tables.send, (name, "note", bytes(1000)))
    monkeypatch.setattr(tables, "_PAGE_BYTES", 1500)
    news = await committer.read(tables.poll, Poll("graph", "", lease.id, 0, []))
    assert (len(news.messages), news.more_messages) == (2, True)
