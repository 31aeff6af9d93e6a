"""Processes to which the tests in `test_faults.py` do harm: `python -m durable.victims FUNCTION ARGUMENT...`."""

import asyncio
import itertools
import logging
import os
import signal
import sys
import threading

from chaos.caller import make_job, note

import asyncdag
from asyncdag._store.store import database_at


def die_at_every_point(location, log):
    """For n = 0, 1, ...: fork a process that starts run n, and is killed at its point number n. Print the last n.

    A point is either side of a commit that writes a run, or just after the function has seen a result.
    """
    kind = type(database_at(location, 1))
    for number in itertools.count():
        if not (pid := os.fork()):
            asyncdag.init(local=True)
            asyncio.run(_run_until_point(location, log, number, kind))
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            print(number)
            sys.exit(status)


async def _run_until_point(location, log, number, kind):
    points, execute, written = itertools.count(), kind.execute, []

    def point():
        if next(points) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def execute_between_points(database, statement, *parameters):
        if statement.startswith(("INSERT", "UPDATE")) and not ("_leases" in statement or "_receipts" in statement):
            written.append(statement)
        if statement != "COMMIT" or not written:
            return execute(database, statement, *parameters)
        written.clear()
        point()
        execute(database, statement)
        point()

    async with (
        asyncdag.open_store(location, lease=0.2) as store,
        asyncdag.compile(make_job(log, point), store=store, name=f"job {number}") as graph,
    ):
        kind.execute = execute_between_points
        run = await graph.start("one", number)
        note(log, "acknowledged", number, "start")
        await run.send("number", 100)
        note(log, "acknowledged", number, "message")
        await run.result()


async def who(step):
    return step, os.getpid()


def pause_in_a_step(location):
    """Stop this process while a step is in flight. Once woken, finish the step, and live until stdin closes."""
    woken = threading.Event()

    def stop(database, _):
        # This is the store's thread, outside a write. A process that is stopped inside one keeps SQLite locked.
        if not woken.is_set():
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
            woken.set()

    async def main():
        async def who(step):
            print("ran", step, flush=True)
            await store._committer.read(stop, None)
            return step, os.getpid()

        store = await asyncdag.open_store(location, lease=0.2)
        async with store, asyncdag.compile(two_steps(who), store=store) as graph:
            await graph.start("one")
            await asyncio.to_thread(sys.stdin.read)

    _run(main())


def two_steps(who):
    async def job():
        return await asyncdag.record(who, 1), await asyncdag.record(who, 2), await asyncdag.receive("go")

    return job


def write_on_request(location):
    """Start a run for each line of stdin, and print its result."""

    async def job(size):
        return len(await asyncdag.record(bytes, size))

    async def main():
        async with asyncdag.open_store(location) as store, asyncdag.compile(job, store=store) as graph:
            print("ready", flush=True)
            while line := await asyncio.to_thread(sys.stdin.readline):
                print("result", await graph.execute(int(line)), flush=True)

    _run(main())


def _run(main):
    logging.basicConfig(stream=sys.stdout)
    asyncdag.init(local=True)
    asyncio.run(main)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
