"""The code under test: two actors, and a graph over them."""

import asyncio

import asyncdag


class OutOfStock(Exception):
    pass


class Stock(asyncdag.Actor):
    def __init__(self, counts: dict[str, int]) -> None:
        self.counts = counts
        self.changed = asyncio.Condition()

    @asyncdag.method
    async def take(self, item: str, count: int) -> int:
        """Take some of an item, waiting for a delivery if there is too little."""
        if item not in self.counts:
            raise OutOfStock(item)
        async with self.changed:
            await self.changed.wait_for(lambda: self.counts[item] >= count)
            self.counts[item] -= count
        return count

    @asyncdag.method
    async def deliver(self, item: str, count: int) -> None:
        async with self.changed:
            self.counts[item] += count
            self.changed.notify_all()


class Till(asyncdag.Actor):
    def __init__(self, prices: dict[str, int]) -> None:
        self.prices = prices

    @asyncdag.method
    async def charge(self, item: str, count: int) -> int:
        return self.prices[item] * count


async def open_checkout(stock: Stock, till: Till) -> asyncdag.Graph[[str, int], int]:
    def checkout(item: str, count: int) -> int:
        return till.charge.bind(item, stock.take.bind(item, count))

    return await asyncdag.compile(checkout)
