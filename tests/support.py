"""Actors and helpers that tests share.

A `Worker` keeps a log and a gate for each key, so that a test can wait for what a call has done, and hold it there.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import inspect
import itertools
import threading

import pytest

import asyncdag

SEED = contextvars.ContextVar("SEED")
LAYER = contextvars.ContextVar("LAYER")
REQUEST = contextvars.ContextVar("REQUEST", default=None)
SCRATCH = contextvars.ContextVar("SCRATCH", default=None)
PERSISTED = contextvars.ContextVar("PERSISTED", default=None)


class Boom(Exception):
    pass


class Flaky(Exception):
    pass


class Board:
    """Logs and gates that every loop of an actor can use."""

    def __init__(self):
        self.lock = threading.RLock()
        self.logs = collections.defaultdict(list)
        self.counts = collections.Counter()
        self.signals = {}

    def signal(self, key, event, count=1):
        with self.lock:
            if (key, event, count) not in self.signals:
                future = self.signals[key, event, count] = concurrent.futures.Future()
                # A running future cannot be cancelled, so one waiter that leaves does not take the others with it.
                future.set_running_or_notify_cancel()
            return self.signals[key, event, count]

    def note(self, key, event):
        with self.lock:
            self.logs[key].append(event)
            self.counts[key, event] += 1
            self.signal(key, event, self.counts[key, event]).set_result(None)

    def gate(self, key):
        return self.signal(("gate", key), "open")


class Worker(asyncdag.Actor, concurrency_groups={"compute": 1, "pair": 2, "wide": 100}):
    def __init__(self, name="worker", seed=42):
        self.name = name
        self.board = Board()
        self.kept = {}
        self.init_thread = threading.get_ident()
        self.local = threading.local()
        self.local.seed = seed
        SEED.set(seed)
        LAYER.set("actor")

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        if group == "pair":
            LAYER.set("loop")
        yield

    async def open(self, key):
        self.board.note(("gate", key), "open")

    async def until(self, key, event, count=1):
        await asyncio.wrap_future(self.board.signal(key, event, count))

    async def log(self, key):
        return list(self.board.logs[key])

    async def record(self, key, value, *after):
        self.board.note(key, value)
        return value

    async def hold(self, key, value=None):
        """Return `value` once the gate is open, logging "start" and then "end" or "cancelled"."""
        self.board.note(key, "start")
        try:
            await asyncio.wrap_future(self.board.gate(key))
        except asyncio.CancelledError:
            self.board.note(key, "cancelled")
            raise
        self.board.note(key, "end")
        return value

    def block(self, key):
        """Block the loop until the gate is open."""
        self.board.note(key, "start")
        self.board.gate(key).result(timeout=60)
        return "unblocked"

    async def echo(self, value=None):
        return value

    async def add(self, left, right=1):
        return left + right

    async def fail(self, message="boom", *after):
        raise Boom(message)

    async def throw(self, error, *after):
        raise error

    async def whoami(self, *after):
        return self.name

    async def where(self, *after):
        return asyncdag.current().group, threading.get_ident(), id(asyncio.get_running_loop())

    @asyncdag.method(concurrency_group="pair")
    async def group_of_paired(self):
        return asyncdag.current().group

    async def apply(self, function, *args):
        result = function(*args)
        return await result if inspect.iscoroutine(result) else result

    async def run(self, function, *args):
        """Run `function` as if it were a method."""
        return await self.apply(function, self, *args)

    async def count(self, key, stop=None, error=None):
        """Yield 0, 1, ... up to `stop`, then raise `error` if there is one."""
        self.board.note(key, "start")
        try:
            for number in itertools.count() if stop is None else range(stop):
                self.kept[key] = number + 1
                yield number
            if error is not None:
                raise error
        finally:
            self.board.note(key, "closed")

    async def produced(self, key):
        return self.kept.get(key, 0)

    async def generate(self, function, *args):
        """Run the async generator `function` as if it were a method."""
        async with contextlib.aclosing(function(self, *args)) as items:
            async for item in items:
                yield item

    async def doubled(self, items):
        async for item in items:
            yield 2 * item

    async def collect(self, items):
        return [item async for item in items]


class Starting(Worker):
    """Does not finish starting until the witness opens its gate."""

    def __init__(self, name, witness, key):
        super().__init__(name)
        self.gate = witness, key

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        if group is None:
            await self.gate[0].hold(self.gate[1])
        yield


class Counter:
    """A remote object."""

    def __init__(self, value=0):
        self.value = value

    def add(self, amount=1):
        self.value += amount
        return self.value

    def read(self):
        return self.value

    def fail(self):
        raise Boom("in a remote object")

    @asyncdag.when(lambda self, least: self.value >= least)
    def reach(self, least):
        return self.value

    @asyncdag.when(lambda self, least: self.value >= least, barrier=True)
    def meet(self, least):
        return self.value

    @asyncdag.when(lambda self, amount: self.value >= amount)
    def take(self, amount):
        self.value -= amount
        return self.value

    @asyncdag.when(lambda self, divisor: self.value / divisor >= 0)
    def divide(self, divisor):
        return self.value / divisor


def start(awaitable):
    return asyncio.ensure_future(awaitable)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def collect(items):
    return [item async for item in items]


async def settle(*workers):
    """Give what must not happen its chance to: some round trips to each worker."""
    for _ in range(10):
        for worker in workers:
            await worker.echo()


async def crash(worker, *, restart):
    """Kill a worker, and return once this loop has seen it die."""
    call = start(worker.hold("crash"))
    await worker.until("crash", "start")
    asyncdag.kill(worker, restart=restart)
    with pytest.raises(asyncdag.ActorDiedError):
        await call


def describe(error):
    """An error's message and notes."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def causes(error):
    while (error := error.__cause__) is not None:
        yield error
