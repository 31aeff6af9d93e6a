"""The replicas and the callers of the pool's chaos run, and the ledger in which they record what happens."""

import asyncio
import collections
import contextlib
import contextvars
import itertools
import os
import pathlib
import random
import time

import psutil

import asyncdag

from .probes import has_ended

LANES = 6
"""How many calls each calling process keeps in flight. Together they are more than the replicas can run at once."""
STICKY_METHODS = ("load", "configure")


class Ledger:
    """A file to which every process appends, so that a record outlives the process that made it."""

    def __init__(self, folder):
        self._path, self._offset = pathlib.Path(folder, "ledger"), 0
        self._entries = collections.defaultdict(list)

    def write(self, kind, *words):
        with self._path.open("a") as file:
            file.write(" ".join(map(str, (kind, *words))) + "\n")

    def read(self, kind):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._offset += len(line)
                first, *words = line.decode().split()
                self._entries[first].append(tuple(int(word) if word.isdigit() else word for word in words))
        return self._entries[kind]

    def living(self):
        """Return the pids of the replicas that have started, and have neither stopped nor died."""
        pids = {pid for (pid,) in self.read("started")} - {pid for (pid,) in self.read("stopped")}
        return sorted(filter(is_alive, pids))


def is_alive(pid):
    try:
        return not has_ended(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


class Sickness(Exception):
    pass


class Replica(asyncdag.Actor, max_concurrency=1, concurrency_groups={"health": 1}, max_restarts=-1):
    def __init__(self, folder):
        self.ledger = Ledger(folder)
        self.versions, self.latest = dict.fromkeys(STICKY_METHODS, 0), 0
        self.born = time.monotonic()
        self.ledger.write("started", os.getpid())
        self.ledger.write("actors", len(self.ledger.living()))

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        self.ledger.write("stopped", os.getpid())

    async def load(self, version):
        await asyncio.sleep(0.02)  # A call that did not wait for the repeat would have time to get in.
        self.versions["load"] = self.latest = version

    async def configure(self, version):
        self.versions["configure"] = self.latest = version

    @asyncdag.method(concurrency_group="health")
    async def health(self):
        if (os.getpid(),) in self.ledger.read("sick"):
            raise Sickness

    async def work(self, token, seconds, blocks):
        self.ledger.write("ran", token, "replica", os.getpid())
        if blocks:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)
        return token, dict(self.versions), self.latest, self.born


class Caller:
    """One process's calls to the pool. It checks each answer against the broadcasts that had returned beforehand."""

    def __init__(self, name, folder, pool):
        self.name, self.ledger, self.pool = name, Ledger(folder), pool
        self.numbers = itertools.count()

    async def stamp(self, token):
        """Be the node before the pool's, which must not run again when the pool's node moves."""
        self.ledger.write("ran", token, "front", os.getpid())
        return token

    async def begin(self, episode, seed, front):
        """Start calling in a task, which a cut link to this process does not end."""
        self.calling = asyncio.create_task(self._call_until_ended(episode, seed, front), context=contextvars.Context())

    async def report(self):
        """Return the counts, failures and violations, once the ledger says that the episode has ended."""
        await self.calling
        return self.counts, self.failures, self.violations

    async def _call_until_ended(self, episode, seed, front):
        self.counts, self.failures, self.violations = collections.Counter(), [], []
        work = self.pool.work

        def chain(token, seconds, blocks):
            return work.bind(front.stamp.bind(token), seconds, blocks)

        async def awaiting(token, seconds, blocks):
            return await work.bind(await front.stamp.bind(token), seconds, blocks)

        async def keyed(token, seconds, blocks):
            return await work.options(key=token)(token, seconds, blocks)

        async def lane(random):
            while (episode,) not in self.ledger.read("ended"):
                kind = random.choice([*ways])
                await self._call(ways[kind], kind, f"{episode}/{kind}/{self.name}/{next(self.numbers)}", random)

        async with (
            asyncdag.compile(chain) as fixed,
            asyncdag.compile(awaiting) as dynamic,
            asyncdag.compile(chain, retries=5) as retried,
        ):
            ways = {"direct": work, "keyed": keyed, "fixed": fixed.execute}
            ways |= {"awaiting": dynamic.execute, "retried": retried.execute}
            await asyncio.gather(*[lane(random.Random(f"{seed}/{episode}/{self.name}/{n}")) for n in range(LANES)])

    async def _call(self, way, kind, token, random):
        least, began = dict(self.ledger.read("broadcast")), time.monotonic()
        try:
            echo, versions, latest, born = await way(token, random.choice([0.002] * 7 + [0.1]), random.random() < 0.3)
        except (asyncdag.ActorDiedError, asyncdag.LinkLostError) as error:
            (self.violations if kind == "retried" else self.failures).append(f"{token} failed: {error!r}")
            return
        self.counts["pool calls answered"] += 1
        self.counts["pool calls older than their replica"] += began < born
        if echo != token:
            self.violations.append(f"{token} got the answer of {echo}")
        if any(versions[method] < version for method, version in least.items()):
            self.violations.append(f"{token} ran on a stale replica, which had {versions} after {least}")
        if latest != max(versions.values()):
            self.violations.append(f"{token} ran on a replica that had {versions}, and {latest} last")


class RemoteCaller(Caller, asyncdag.Actor):
    pass
