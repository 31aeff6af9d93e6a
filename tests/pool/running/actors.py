import asyncio
import os

from support import Boom, Starting, Worker


class Model(Worker):
    def __init__(self, name, starts=True, marker=None):
        if not starts or (marker is not None and os.path.exists(marker)):
            raise Boom(f"{name} cannot start")
        super().__init__(name)
        self.broken, self.seconds = False, 0

    async def configure(self, *, broken=False, seconds=0):
        self.broken, self.seconds = broken, seconds
        return self.name

    async def predict(self, *inputs):
        if self.broken:
            raise Boom(f"{self.name} is broken")
        await asyncio.sleep(self.seconds)
        return self.name

    async def tokens(self, count):
        if self.broken:
            raise Boom(f"{self.name} is broken")
        for _ in range(count):
            await asyncio.sleep(0.002)
            yield self.name


class Gated(Starting, Model):
    pass


async def eventually(condition, seconds=60):
    """Wait for what no event announces."""
    async with asyncio.timeout(seconds):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.02)


async def states(replicas):
    return [row.state for row in await replicas.statistics()]


async def in_lanes(call, count, lanes):
    """Make so many calls, `lanes` at a time, and return what each gave or raised."""
    numbers, outcomes = iter(range(count)), []

    async def lane():
        for _ in numbers:
            outcomes.extend(await asyncio.gather(call(), return_exceptions=True))

    await asyncio.gather(*[lane() for _ in range(lanes)])
    return outcomes
