"""Calls whose results show if they were given another call's value."""

import asyncio
import collections
import itertools
import sys

import numpy as np

import asyncdag

PLACES = 2
"""Each actor's slots, and each graph's `max_in_flight`."""
HANG_SECONDS = 10
LARGE = 70_000


class Mirror(asyncdag.Actor, max_concurrency=PLACES):
    injector = None
    """A test sets it on the class, which the local backend shares."""

    def __init__(self, keeps=False):
        self.barriers = collections.defaultdict(lambda: asyncio.Barrier(PLACES))
        self.kept = [] if keeps else collections.deque(maxlen=0)

    async def echo(self, value, meeting=None):
        """Calls with the same `meeting` wait for each other, so between them they need every place and every slot."""
        self.kept.append(value)
        if meeting is not None:
            await self.barriers[meeting].wait()
        return value

    async def dawdle(self, value):
        """Note the start and the end of a call that takes long enough for another to overtake it."""
        self.kept.append(value)
        await asyncio.sleep(0.001)
        self.kept.append(value)
        return value

    async def received(self):
        return self.kept

    async def stand_by(self, value, meeting):
        return await self.echo(value, meeting)

    async def pair(self, left, right, meeting):
        return await self.echo([left, right], meeting)

    async def twice(self, value, meeting):
        yield await self.echo(value, meeting)
        yield value

    async def inject(self, value):
        """Have the end of this very call fail."""
        sys.setprofile(self.injector)
        return value


class Workload:
    """A graph of one node. With a `size` its values are arrays."""

    def __init__(self, size=0, **options):
        self.mirror = Mirror.remote()
        self.graph = None
        self._size = size
        self._options = options
        self._numbers = itertools.count(1)

    def describe(self, value, meeting):
        return [self.mirror.echo.bind(value, meeting)]

    async def start(self):
        self.graph = await asyncdag.compile(self.describe, max_in_flight=PLACES, **self._options)

    def new_value(self):
        number = next(self._numbers)
        return np.full(self._size // 8, number) if self._size else number

    def check(self, results, values):
        assert len(results) == len(values) and all(map(np.array_equal, results, values)), "a value was crossed"

    async def call(self, meeting=None):
        value = self.new_value()
        self.check(await self.graph.execute(value, meeting), [value])

    def free_places(self):
        return self.graph._executor.admission.free


class Direct(Workload):
    async def call(self, meeting=None):
        value = self.new_value()
        self.check([await self.mirror.echo(value, meeting)], [value])


class Streamed(Workload):
    def describe(self, value, meeting):
        return self.mirror.twice.bind(value, meeting)

    async def call(self, meeting=None):
        value = self.new_value()
        async with self.graph.stream(value, meeting) as items:
            self.check([item async for item in items], [value, value])


class Joined(Workload):
    """A small input and a large one, two actors, a join and several outputs."""

    def describe(self, left, right, meeting):
        self.other = Mirror.remote()
        near, far = self.mirror.echo.bind(left), self.other.echo.bind(right)
        return self.mirror.pair.bind(near, far, meeting), near

    async def call(self, meeting=None):
        left, right = next(self._numbers), self.new_value()
        pair, near = await self.graph.execute(left, right, meeting)
        self.check([*pair, near], [left, right, left])


class Sequential(Workload):
    def __init__(self):
        super().__init__(sequential=True)
        self.mirror = Mirror.remote(keeps=True)

    def describe(self, value, meeting):
        return [self.mirror.dawdle.bind(value)]

    async def check_order(self):
        (await ends(asyncio.create_task(self.call()), "a later call")).result()
        events = await self.mirror.received()
        assert events == sorted(events)


async def ends(task, what):
    await asyncio.wait([task], timeout=HANG_SECONDS)
    assert task.done(), f"{what} hangs"
    return task
