"""Durable runs, shared by three processes that are killed and paused, on a store that is restarted or locked."""

import asyncio
import collections
import contextlib
import itertools
import pathlib
import random
import signal
import sqlite3
import sys
import tempfile

import asyncdag

from .caller import LEASE_SECONDS, STEPS, expected

ROOT = pathlib.Path(__file__).parents[2]
CALLERS = 3
CLIENTS = 12
HANG_SECONDS = 120


class DurableChaos:
    """This process only starts each run, sends it its message, and reads its stream. The callers do the work."""

    def __init__(self, seed, runs, faults, location, log, server=None):
        self.faults = collections.Counter()
        self.violations = []
        self._random = random.Random(seed)
        self._runs, self._location, self._log, self._server = runs, location, log, server
        kinds = itertools.cycle([self._kill, self._pause, self._kill, self._restart if server else self._lock])
        self._schedule = list(itertools.islice(kinds, faults))
        self._callers = []
        self._tickets = asyncio.Queue()
        """The runs that may be finished. Each fault lets a share through, so that every fault strikes under load."""

    async def run(self):
        async def job(run):
            yield

        try:
            for _ in range(CALLERS):
                self._callers.append(await self._start_caller())
            async with (
                asyncdag.open_store(self._location) as store,
                asyncdag.compile(job, store=store) as graph,
                asyncio.TaskGroup() as tasks,
            ):
                graph._scheduler.admission.free = 0  # With no places, this process takes no run itself.
                clients = [tasks.create_task(self._client(graph)) for _ in range(CLIENTS)]
                for share, fault in enumerate(self._schedule):
                    for run in range(share, self._runs, len(self._schedule)):
                        self._tickets.put_nowait(run)
                    await asyncio.sleep(self._random.random() * 0.2)
                    await fault(self._random.randrange(CALLERS))
                    await self._tickets.join()
                for client in clients:
                    client.cancel()
        finally:
            for caller in self._callers:
                await _end(caller)
        self.violations += audit(self._log, range(self._runs))

    async def _start_caller(self):
        arguments = "-m", "tests.chaos.caller", self._location, self._log
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        caller = await asyncio.create_subprocess_exec(sys.executable, *arguments, cwd=ROOT, **pipes)
        if await caller.stdout.readline() != b"ready\n":
            raise RuntimeError("A caller could not start.")
        return caller

    async def _client(self, graph):
        while True:
            number = await self._tickets.get()
            async with asyncio.timeout(HANG_SECONDS):
                run = await graph.start(str(number), number)
                await run.send("number", 7 * number)
                items = [item async for item in run.stream()]
            if items != [0, 1, expected(number, 7 * number)]:
                self.violations.append(f"run {number} yielded {items}")
            self._tickets.task_done()

    async def _kill(self, victim):
        await _end(self._callers[victim])
        self._callers[victim] = await self._start_caller()
        self.faults["kills of a caller"] += 1

    async def _pause(self, victim):
        with open(self._log, "a") as log:  # It may be killed before it has noticed, and said so itself.
            log.write(f"{self._callers[victim].pid} late paused\n")
        self._callers[victim].send_signal(signal.SIGSTOP)
        await asyncio.sleep(2 * LEASE_SECONDS)
        self._callers[victim].send_signal(signal.SIGCONT)
        self.faults["pauses past a lease"] += 1

    async def _restart(self, _):
        await asyncio.to_thread(self._server.stop)
        await asyncio.to_thread(self._server.start)
        self.faults["restarts of PostgreSQL"] += 1

    async def _lock(self, _):
        with contextlib.closing(
            sqlite3.connect(self._location, timeout=HANG_SECONDS, check_same_thread=False)
        ) as connection:
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
            await asyncio.sleep(3 * LEASE_SECONDS)
        self.faults["locks of SQLite"] += 1


async def _end(caller):
    with contextlib.suppress(ProcessLookupError):
        caller.kill()
    await caller.communicate()


def audit(log, runs):
    """Return what the callers' log shows to have gone wrong with some runs."""
    lines = [line.split(" ", 2) for line in pathlib.Path(log).read_text().splitlines()]
    late = {pid for pid, kind, _ in lines if kind == "late"}
    violations = [rest for _, kind, rest in lines if kind == "error"]
    found = collections.defaultdict(set)
    for pid, kind, rest in lines:
        if kind in ("ran", "saw"):
            run, step, token = rest.split()
            # A process that wakes from a pause may go on with the step that it had in flight.
            if kind == "ran" and found["saw", run, step] and pid not in late:
                violations.append(f"step {step} of run {run} ran again after its result had been seen")
            found[kind, run, step].add(token)
    for run, step, (kind, what) in itertools.product(runs, range(STEPS), [("ran", "step ids"), ("saw", "results")]):
        if len(tokens := found[kind, str(run), str(step)]) != 1:
            violations.append(f"step {step} of run {run} had {len(tokens)} {what}")
    return violations


def on_both_stores(seed, runs, faults):
    """Return the figures and the violations."""
    from tests import postgres

    figures, violations = collections.Counter(), []
    asyncdag.init(local=True)
    try:
        with tempfile.TemporaryDirectory() as folder, postgres.running() as server:
            for name, location, owner in [("sqlite", f"{folder}/store.db", None), ("postgresql", server.url(), server)]:
                chaos = DurableChaos(seed, runs, max(faults, 1), location, f"{folder}/{name}.log", owner)
                asyncio.run(chaos.run())
                figures.update({"durable runs": runs, **chaos.faults})
                violations += chaos.violations
    finally:
        asyncdag.shutdown()
    return figures, violations
