"""The program that made `format_2.db`: run `python -m keyed.formats.format_2` in `tests`."""

import asyncio
import contextlib
import dataclasses
import enum
import os
import pathlib
import sqlite3
import tempfile
import uuid

import asyncdag
from keyed.actors import losing_outcomes

STORE = pathlib.Path(__file__).with_suffix(".db")


class Size(enum.Enum):
    SMALL = 1


KEYS = ["ann", b"ann", 255, 1.5, uuid.UUID(int=7), Size.SMALL, ("ann", (1, None))]


@dataclasses.dataclass
class Line:
    item: str
    cart: object


class Cart(asyncdag.Actor):
    def __init__(self):
        self.lines = []

    async def add(self, item):
        self.lines.append(Line(item, self))
        return len(self.lines)

    async def add_to(self, other, item):
        return await other.add(item)

    async def items(self):
        return [line.item for line in self.lines if line.cart is self]


def make_job(carts):
    async def job():
        nested = carts["outer"].add_to(carts["nested"], "tea")
        return await asyncio.gather(carts["bound"].add.bind("tea"), carts["called"].add("tea"), nested)

    return job


async def make(path):
    async with asyncdag.open_store(path) as store, asyncdag.keyed(Cart, store=store, hosts=2) as carts:
        for key in KEYS:
            await carts[key].add(repr(key))
        # The process dies when the run's calls have taken effect, and their outcomes are not in its history.
        with losing_outcomes():
            graph = await asyncdag.compile(make_job(carts), store=store)
            await graph.start("cut")
            await asyncio.sleep(1)
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("VACUUM INTO ?", [str(STORE)])
        with contextlib.closing(sqlite3.connect(STORE, isolation_level=None)) as connection:
            connection.execute("UPDATE asyncdag_leases SET holder = 'somewhere:1', expires = 0")
            connection.execute("VACUUM")
        os._exit(0)


if __name__ == "__main__":
    from keyed.formats import format_2  # The stored pickles must name this module, and not `__main__`.

    STORE.unlink(missing_ok=True)
    asyncdag.init(local=True)
    asyncio.run(format_2.make(f"{tempfile.mkdtemp()}/store.db"))
