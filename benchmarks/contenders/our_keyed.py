"""asyncdag's keyed actors, on SQLite."""

import asyncio
import contextlib
import itertools
import os
import signal
import time

import psutil

import asyncdag
from benchmarks.contenders.our_runs import opened
from benchmarks.measure import check, repeated, timed
from benchmarks.stores import KEYS, Counts, new_store, time_counts

FILL_CALLERS = 256


class Counter(asyncdag.Actor):
    def __init__(self):
        self.count = 0

    async def add(self):
        self.count += 1
        return self.count

    async def read(self):
        return self.count

    async def process(self):
        return os.getpid()


class Committing(asyncdag.Actor):
    """An ordinary actor that commits each call itself."""

    def __init__(self, path):
        self.counts = Counts(path)

    async def add(self, key):
        return self.counts.add(key)


@contextlib.asynccontextmanager
async def counters(keys):
    """Yield keyed actors, of which the first `keys` have had one call."""

    async def fill(first):
        for key in range(first, keys, FILL_CALLERS):
            await actors[key].add()

    async with opened("sqlite") as store, asyncdag.keyed(Counter, store=store) as actors:
        await asyncio.gather(*map(fill, range(FILL_CALLERS)))
        yield actors


class Keyed:
    """Rows of the asyncdag contender."""

    async def keyed_writes(self, callers, keys=KEYS):
        async with counters(keys) as actors:
            figures = await time_counts(lambda key: actors[key].add(), callers, keys, first=2)
            return figures | {"resident": psutil.Process(await actors[0].process()).memory_info().rss}

    async def committing_actor(self):
        with new_store("sqlite") as path:
            async with Committing.remote(path) as actor:
                return await time_counts(actor.add, 1)

    async def keyed_reads(self):
        async def step(i):
            check(await actors[i % KEYS].read(), 1)

        async with counters(KEYS) as actors:
            return await timed(step, seconds=1)

    async def plain_reads(self):
        async def step(_):
            check(await actor.read(), 0)

        async with Counter.remote() as actor:
            return await timed(step, seconds=1)

    async def keyed_recovery(self):
        """From `kill -9` to the key's first answer, which includes Ray's restart of the host."""
        counts = itertools.count(2)

        async def trial():
            os.kill(await actors[0].process(), signal.SIGKILL)
            began = time.perf_counter()
            check(await actors[0].add(), next(counts))
            return time.perf_counter() - began

        async with counters(1) as actors:
            return await repeated(trial, 3)
