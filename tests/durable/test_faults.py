"""Nothing that was acknowledged is lost, no stored step runs again, and every run ends with the right value."""

import asyncio
import contextlib
import os
import pathlib
import resource
import signal
import sqlite3
import sys
import time

import psutil
import pytest
from chaos.caller import expected, make_job
from chaos.durable import DurableChaos, audit
from stores import sql, until, until_status
from support import collect, start

import asyncdag

from . import victims

TESTS = pathlib.Path(__file__).parents[1]


@contextlib.asynccontextmanager
async def victim(*arguments):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "durable.victims", *arguments, cwd=TESTS, **pipes
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def read_until(process, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append((await process.stdout.readline()).decode())
        assert lines[-1], lines
    return lines


async def test_kill_9_at_every_point_of_a_run(location, tmp_path):
    log = tmp_path / "log"
    async with victim("die_at_every_point", location, log) as process:
        last = int(await process.stdout.read())
        assert await process.wait() == 0
    assert last >= 20
    acknowledged, job = log.read_text(), make_job(str(log))

    async def finish(number):
        async with asyncdag.compile(job, store=store, name=f"job {number}") as graph:
            run = graph.run("one")
            if f"acknowledged {number} start" not in acknowledged:
                await graph.start("one", number)
            if f"acknowledged {number} message" not in acknowledged:
                with contextlib.suppress(asyncdag.Error):  # It may have been stored, and the run may have ended.
                    await run.send("number", 100)
            assert await collect(run.stream()) == [0, 1, expected(number, 100)]

    async with asyncdag.open_store(location, lease=2) as store:
        await asyncio.gather(*map(finish, range(last + 1)))
    assert audit(log, range(last + 1)) == []


async def test_three_processes_under_load_survive_kills_pauses_and_outages(location, tmp_path, request):
    server = request.getfixturevalue("postgresql") if "://" in location else None
    chaos = DurableChaos(1, 120, 4, location, str(tmp_path / "log"), server)
    await chaos.run()
    assert chaos.violations == []
    assert chaos.faults.total() == 4


async def test_a_process_that_is_paused_past_its_lease_stores_nothing(location):
    async with victim("pause_in_a_step", location) as process:
        await read_until(process, "ran 1")
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        await until(lambda: sql(location, f"SELECT 1 FROM asyncdag_leases WHERE expires < {time.time() - 0.01}"))
        async with (
            asyncdag.open_store(location, lease=60) as store,
            asyncdag.compile(victims.two_steps(victims.who), store=store) as graph,
        ):
            await until_status(run := graph.run("one"), "waiting")
            history = sql(location, "SELECT * FROM asyncdag_events ORDER BY number")
            process.send_signal(signal.SIGCONT)
            lines = await read_until(process, "held up for longer than its lease")
            process.stdin.close()
            lines.append((await process.stdout.read()).decode())
            assert "ran 2" not in "".join(lines)
            assert sql(location, "SELECT * FROM asyncdag_events ORDER BY number") == history
            await run.send("go")
            assert await run.result() == ((1, os.getpid()), (2, os.getpid()), None)


async def survives(location, outage, reason, a, key, caplog):
    """Check that a run's outcome, a message and a new run all wait through an outage, and then go on."""

    async def job(name):
        return await a.hold.bind(key, name), await asyncdag.receive("note")

    async with asyncdag.open_store(location, lease=60) as store, asyncdag.compile(job, store=store) as graph:
        first = await graph.start("first", 1)
        await a.until(key, "start")
        with outage:
            writes = [start(first.send("note", "kept")), start(graph.start("second", 2))]
            await a.open(key)
            await until(lambda: "Work waits" in caplog.text)
            assert not any(write.done() for write in writes)
        _, second = await asyncio.gather(*writes)
        await second.send("note", "later")
        assert (await first.result(), await second.result()) == ((1, "kept"), (2, "later"))
    assert reason in caplog.text
    assert "hunter2" not in caplog.text
    assert await a.log(key) == ["start", "end"] * 2


async def test_work_waits_for_a_locked_sqlite_file(tmp_path, a, key, caplog):
    @contextlib.contextmanager
    def locked():
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db", timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    await survives(tmp_path / "store.db", locked(), "database is locked", a, key, caplog)


async def test_work_waits_for_a_restart_of_postgresql(postgresql, a, key, caplog):
    @contextlib.contextmanager
    def stopped():
        postgresql.stop()
        try:
            yield
        finally:
            postgresql.start()

    await survives(postgresql.new_store(), stopped(), "connection", a, key, caplog)


async def test_work_waits_while_postgresql_reports_a_full_disk(postgresql, a, key, caplog):
    location = postgresql.new_store()

    @contextlib.contextmanager
    def full():
        sql(
            location,
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;"
            "CREATE TRIGGER refuse BEFORE INSERT ON asyncdag_receipts EXECUTE FUNCTION refuse()",
        )
        yield
        sql(location, "DROP TRIGGER refuse ON asyncdag_receipts")

    await survives(location, full(), "No space left", a, key, caplog)


async def test_work_waits_while_an_sqlite_file_cannot_grow(tmp_path):
    async with victim("write_on_request", tmp_path / "store.db") as process:
        await read_until(process, "ready")
        unlimited = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1 << 20, unlimited[1]))
        process.stdin.write(b"4000000\n")
        assert "result" not in "".join(await read_until(process, "Work waits"))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert (await read_until(process, "result"))[-1] == "result 4000000\n"


@pytest.mark.parametrize("committed", [True, False])
async def test_a_commit_whose_answer_is_lost_takes_effect_once(postgresql, committed, monkeypatch):
    import psycopg

    from asyncdag._store.postgresql import PostgreSQL

    execute, failed = PostgreSQL.execute, set()

    def lose_every_other_commit(database, statement, *parameters):
        if statement == "COMMIT" and not {database._commits, database._commits - (not committed)} & failed:
            failed.add(database._commits)
            execute(database, "COMMIT" if committed else "ROLLBACK")
            raise psycopg.OperationalError("the connection is lost")
        return execute(database, statement, *parameters)

    async def job():
        while note := await asyncdag.receive("note"):
            yield note

    async with asyncdag.open_store(postgresql.new_store()) as store, asyncdag.compile(job, store=store) as graph:
        with monkeypatch.context() as patch:
            patch.setattr(PostgreSQL, "execute", lose_every_other_commit)
            run = await graph.start("one")
            for note in ("a", "b", None):
                await run.send("note", note)
            assert await collect(run.stream()) == ["a", "b"]
    assert len(failed) >= 5
