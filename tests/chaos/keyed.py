"""Check keyed actors under kills and pauses of hosts, resizes, outages of the store, and kills of the whole cluster.

Several processes call registers, and their history must be linearizable. Durable runs move money between accounts, and
each transfer must happen exactly once. A cluster lives in a child process, which this one kills with all its children.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import os
import pathlib
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time

import psutil

import asyncdag
from tests import postgres

from .histories import History, Register, violations_in

ROOT = pathlib.Path(__file__).parents[2]
LEASE_SECONDS = 1
HANG_SECONDS = 120
KEYS, ACCOUNTS, OPENING_BALANCE = 12, 5, 100
FAULTS = ["kills of a host", "resizes", "pauses of a host past its lease", "outages of the store"]


class Account(asyncdag.Actor):
    def __init__(self):
        self.balance = OPENING_BALANCE
        self.entries = []

    async def post(self, transfer, amount):
        if self.balance + amount < 0:
            return False
        self.balance += amount
        self.entries.append((transfer, amount))
        return True

    def read(self):
        return self.balance, self.entries


class Caller(asyncdag.Actor):
    async def call_for_ever(self, registers, path, seed):
        await call_for_ever(registers, History(path), seed)


async def call_for_ever(registers, history, seed):
    async def one(chance):
        while True:
            await history.call_at_random(registers, chance, KEYS)
            await asyncio.sleep(chance.random() * 0.01)

    await asyncio.gather(*(one(random.Random(f"{seed} {number}")) for number in range(4)))


def say(*words):
    print("chaos:", *words, flush=True)


class Life:
    """One cluster, from its start until it is killed. The last one has no faults, and checks the outcome."""

    def __init__(self, location, folder, seed):
        self._location, self._seed = location, seed
        self._history = History(f"{folder}/history")
        self._random = random.Random(seed)
        self._transfers = 0

    async def run(self, faults):
        async def transfer(name, source, target, amount):
            if done := await accounts[source].post.bind(name, -amount):
                await accounts[target].post(name, amount)
            return done

        async with (
            asyncdag.open_store(self._location, lease=LEASE_SECONDS) as store,
            asyncdag.keyed(Register, store=store, hosts=2) as registers,
            asyncdag.keyed(Account, store=store) as accounts,
            asyncdag.compile(transfer, store=store, retries=5, retry_on=asyncdag.ActorDiedError) as graph,
            asyncio.TaskGroup() as tasks,
        ):
            if not faults:
                return await self._audit(registers, accounts, graph)
            tasks.create_task(call_for_ever(registers, self._history, self._seed))
            tasks.create_task(Caller.remote().call_for_ever(registers, self._history.path, f"{self._seed} actor"))
            for number in range(4):
                tasks.create_task(self._transfer_for_ever(graph, number))
            for fault in itertools.islice(itertools.cycle(FAULTS), faults):
                await self._wait_for_progress()
                async with asyncio.timeout(HANG_SECONDS):
                    await self._strike(fault, registers, accounts)
                say("count", fault)
            await self._wait_for_progress()
            say("kill me")

    async def _transfer_for_ever(self, graph, number):
        for count in itertools.count():
            name, ends = f"{self._seed}.{number}.{count}", self._random.sample(range(ACCOUNTS), 2)
            await (await graph.start(name, name, *ends, self._random.randint(1, 60))).result()
            self._transfers += 1
            await asyncio.sleep(0.02)

    async def _wait_for_progress(self):
        calls, transfers = self._history.answered + 50, self._transfers + 8
        async with asyncio.timeout(HANG_SECONDS):
            while self._history.answered < calls or self._transfers < transfers:
                await asyncio.sleep(0.01)

    async def _strike(self, fault, registers, accounts):
        hosts = [actor for actor in (await asyncdag.snapshot()).actors if actor.name]
        if fault == "kills of a host":
            for kind in ("Register", "Account"):
                send(self._random.choice([host for host in hosts if host.class_name == kind]).pid, signal.SIGKILL)
        elif fault == "resizes":
            await asyncio.gather(
                registers.resize(self._random.choice([2, 3])), accounts.resize(self._random.choice([1, 2]))
            )
        elif fault == "pauses of a host past its lease":
            (victim,) = [host.pid for host in hosts if host.name.startswith("Register host 1 ")] or [None]
            send(victim, signal.SIGSTOP)
            resizing = asyncio.create_task(registers.resize(1))
            # A host that is stopped inside a write keeps SQLite locked, and then nothing moves until it wakes.
            await asyncio.wait([resizing], timeout=5 * LEASE_SECONDS)
            await asyncio.sleep(0.2)
            send(victim, signal.SIGCONT)
            await resizing
            await registers.resize(2)
        else:
            say("outage")
            await asyncio.to_thread(sys.stdin.readline)

    async def _audit(self, registers, accounts, graph):
        async with asyncio.timeout(HANG_SECONDS):
            for key in range(KEYS):
                await self._history.call(registers, "get", key)
            done = {run.id for run in [run async for run in graph.runs()] if await run.result()}
            books = [await accounts[key].read() for key in range(ACCOUNTS)]
        entries = collections.defaultdict(list)
        for name, amount in itertools.chain.from_iterable(posted for _, posted in books):
            entries[name].append(amount)
        for name in done | entries.keys():
            if name not in done or len(entries[name]) != 2 or sum(entries[name]):
                say("violation", f"transfer {name} has the entries {entries[name]}, and returned {name in done}")
        if (total := sum(balance for balance, _ in books)) != ACCOUNTS * OPENING_BALANCE:
            say("violation", f"the accounts hold {total}")
        say("transfers", len(done))


def send(pid, number):
    """Signal a process of this cluster, which may have just ended."""
    if pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def live(location, folder, seed, faults):
    asyncdag.init(num_cpus=4, _temp_dir=folder)
    try:
        asyncdag.run(Life(location, folder, seed).run(int(faults)))
    finally:
        asyncdag.shutdown()


def supervise(location, folder, seed, faults, outage):
    """Run one life in a child process. Return its figures and its violations."""
    figures, violations = collections.Counter(), []
    command = [sys.executable, "-m", "tests.chaos.keyed", "--live", location, folder, seed, str(faults)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            verb, _, rest = line.removeprefix("chaos: ").strip().partition(" ")
            if verb == "count":
                figures[rest] += 1
            elif verb == "transfers":
                figures["transfers checked"] += int(rest)
            elif verb == "violation":
                violations.append(rest)
            elif verb == "outage":
                outage()
                print(file=child.stdin, flush=True)
            elif verb == "kill":
                for process in [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]:
                    send(process.pid, signal.SIGKILL)
                figures["kills of the whole cluster"] += 1
                break
    if child.returncode != (-signal.SIGKILL if faults else 0):
        violations.append(f"a cluster's script ended with status {child.returncode}")
    return figures, violations


@contextlib.contextmanager
def store_of(kind, folder):
    """Give a store's location, and a function that makes the store unusable for a while."""

    def lock():
        with contextlib.closing(sqlite3.connect(f"{folder}/store.db", timeout=HANG_SECONDS)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(2 * LEASE_SECONDS)

    if kind == "sqlite":
        yield f"{folder}/store.db", lock
    else:
        with postgres.running() as server:
            yield server.url(), lambda: (server.stop(), server.start())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.keyed", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lives", type=int, default=3, help="how often to kill the whole cluster, for each store")
    parser.add_argument("--faults", type=int, default=12, help="how many other faults strike each cluster")
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "postgresql"], default=["sqlite", "postgresql"])
    parser.add_argument("--live", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.live:
        return live(*options.live)
    figures, violations, began = collections.Counter(), [], time.monotonic()
    for kind in options.stores:
        with tempfile.TemporaryDirectory() as folder, store_of(kind, folder) as (location, outage):
            for life, faults in enumerate([options.faults] * options.lives + [0]):
                counted, found = supervise(location, folder, f"{options.seed}.{life}", faults, outage)
                figures.update(counted)
                violations += found
            violations += violations_in(history := pathlib.Path(folder, "history"))
            figures["calls checked"] += len({line.split()[0] for line in history.read_text().splitlines()})
    figures.update({"seconds": round(time.monotonic() - began), "violations": len(violations)})
    for name, figure in {"seed": options.seed, **figures}.items():
        print(f"{name}: {figure}")
    for violation in violations[:20]:
        print(f"  {violation}")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
