"""The actors and the remote object of the asyncdag contender."""

import asyncio
import os
import signal
import time

import asyncdag
from benchmarks import values
from benchmarks.measure import check, drive
from benchmarks.workloads import BATCH_SIZE, BATCH_WAIT, BURN, AsyncNodes, Embedder


class Counter:
    def __init__(self):
        self.calls = 0

    def add(self, x):
        self.calls += 1
        return x + 1

    def total(self):
        return self.calls


class Stage(AsyncNodes, asyncdag.Actor):
    @asyncdag.method(readonly=True)
    async def touch(self, x):
        return values.touch(x)

    async def burn(self, x):
        until = time.thread_time() + BURN  # CPU time, so that two stages on one core cannot seem to overlap.
        while time.thread_time() < until:
            pass
        return x + 1

    async def pid(self):
        return os.getpid()

    async def cpu_time(self):
        return time.process_time()

    async def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    async def count(self, items):
        for item in range(items):
            yield item

    async def endless(self):
        item = 0
        while True:
            yield item, os.urandom(256)
            item += 1

    async def add_in_scope(self, x):
        counter = await asyncdag.current_state().create("counter", Counter)
        return await counter.add(x)

    async def use_object(self, callers, seconds):
        async def step(i):
            check(await counter.add(i), i + 1)

        counter = await asyncdag.current_state().create("counter", Counter)
        figures = await drive(step, callers, seconds)
        check(await counter.total(), figures["count"])
        return figures

    async def index_in_reverse(self, chunks):
        index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex)
        positions = range(chunks)[::-1]
        began = time.perf_counter()
        offsets = await asyncio.gather(*(index.offset(position, 3) for position in positions))
        elapsed = time.perf_counter() - began
        for position, offset in zip(positions, offsets, strict=True):
            check(offset, 3 * position)
        return elapsed


class Model(asyncdag.Actor, concurrency_groups={"compute": 1}):
    def __init__(self):
        self.embedder = Embedder()

    @asyncdag.batch(max_size=BATCH_SIZE, max_wait=BATCH_WAIT)
    async def embed(self, texts):
        return self.embedder(texts)
