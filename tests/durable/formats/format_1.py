"""The program whose runs are in `format_1.db`. `python -m durable.formats.format_1`, in `tests/`, made that store."""

import asyncio
import contextlib
import dataclasses
import datetime
import decimal
import enum
import os
import pathlib
import sqlite3
import traceback

import numpy

import asyncdag

STORE = pathlib.Path(__file__).with_suffix(".db")


class Size(enum.Enum):
    SMALL = 1


@dataclasses.dataclass
class Order:
    items: set
    size: Size
    price: decimal.Decimal


class Refused(Exception):
    def __init__(self, who, *, code):
        super().__init__(f"{who} refused")
        self.code = code


class Shop(asyncdag.Actor):
    """Only the shop that makes the store can do the steps that are stored, and only the other can finish `slow`."""

    def __init__(self, is_maker):
        self.is_maker = is_maker
        self.slow_step = asyncio.Queue()

    async def echo(self, value, *ignored):
        assert self.is_maker
        return value

    async def refuse(self):
        assert self.is_maker
        raise Refused("the bank", code=7)

    async def count(self):
        assert self.is_maker
        yield 1
        yield 2

    async def slow(self):
        if self.is_maker:
            self.slow_step.put_nowait(asyncdag.current().step)
            await asyncio.Event().wait()
        return asyncdag.current().step

    async def step_of_slow(self):
        return await self.slow_step.get()

    async def finish(self):
        raise asyncdag.Return("returned")


def make_order():
    return Order({"tea", "jam", "rye"}, Size.SMALL, decimal.Decimal("1.50"))


def make_job(shop, broken=False):
    shops = asyncdag.pool([shop])

    async def job(kind, order):
        odd = [None, True, -7, 2**70, 0.1, "é\ud800", b"\0", {"b": 1, "a": (2,)}, datetime.date(2027, 1, 1)]
        first = shop.echo.bind(order, odd, numpy.arange(6, dtype="int32").reshape(2, 3).T, shop, broken)
        yield await shops.echo.bind(first.price)
        try:
            await shop.refuse()
        except Refused as error:
            yield error.code
        yield [item async for item in shop.count.bind()], await asyncdag.record(len, order.items)
        await asyncio.sleep(0.001)
        if kind == "failed":
            raise asyncdag.OverloadedError("busy")
        if kind == "running":
            yield await shop.slow.bind()
        elif kind == "returning":
            try:
                await shop.finish.bind()
            finally:
                await asyncdag.receive("go")
        elif kind == "cancelling":
            try:
                await asyncdag.receive("never")
            finally:
                yield await asyncdag.receive("go")
        elif kind != "succeeded":
            yield await asyncdag.receive("early"), await asyncdag.receive("go")

    return job


async def total(order):
    return order.price * len(order.items)


async def make():
    from stores import sql, until, until_status

    format_exception, root = traceback.format_exception, str(STORE.parents[3])
    traceback.format_exception = lambda error: [line.replace(root, ".") for line in format_exception(error)]

    shop = Shop.remote(True)
    async with asyncdag.open_store(STORE) as store:
        async with asyncdag.compile(total, store=store) as graph:
            await (await graph.start("total", make_order())).result()
        async with asyncdag.compile(make_job(shop), store=store, version=1) as graph:
            for kind in ("succeeded", "failed", "cancelled", "waiting", "blocked", "returning", "cancelling"):
                run = await graph.start(kind, kind, make_order())
                if kind not in ("succeeded", "failed"):
                    await run.send("early", Size.SMALL)
                await until_status(run, kind if kind in ("succeeded", "failed") else "waiting")
                if kind.startswith("cancel"):
                    await run.cancel()
            await until(lambda: not sql(str(STORE), "SELECT * FROM asyncdag_messages"))
            await until(lambda: not sql(str(STORE), "SELECT * FROM asyncdag_runs WHERE status = 'running'"))
        async with asyncdag.compile(make_job(shop, broken=True), store=store, version=1) as graph:
            await graph.run("blocked").send("go", "sent")
            await until_status(graph.run("blocked"), "blocked")
        # The last process dies, with a step in flight and its lease in the store.
        graph = await asyncdag.compile(make_job(shop), store=store, version=2)
        await graph.start("running", "running", make_order())
        print(await shop.step_of_slow(), flush=True)
        await graph.run("waiting").send("go", "sent")
        await asyncio.sleep(0.5)
        with contextlib.closing(sqlite3.connect(STORE, isolation_level=None)) as connection:
            connection.execute("UPDATE asyncdag_leases SET holder = 'somewhere:1', expires = 0")
            connection.execute("VACUUM INTO ?", [f"{STORE}.new"])
        for suffix in ("", "-wal", "-shm"):
            os.remove(f"{STORE}{suffix}")
        os.rename(f"{STORE}.new", STORE)
        os._exit(0)


if __name__ == "__main__":
    from durable.formats import format_1  # The stored pickles must name this module, and not `__main__`.

    asyncdag.init(local=True)
    asyncio.run(format_1.make())
