"""Everything here is defined in `__main__`, which no worker can import. It joins `RAY_ADDRESS`."""

import asyncio
import contextvars
import dataclasses
import enum
import logging
import sys

import asyncdag

SEED = contextvars.ContextVar("seed")
USER = contextvars.ContextVar("user", default="nobody")
asyncdag.propagate(USER)


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int
    colour: Colour = Colour.RED


class Refused(Exception):
    def __init__(self, code, *, point):
        super().__init__(f"refused with {code}")
        self.code, self.point = code, point


class Mover(asyncdag.Actor, concurrency_groups={"compute": 1}):
    def __init__(self, seed):
        SEED.set(seed)

    async def move(self, point):
        assert isinstance(point, Point)
        return Point(point.x + SEED.get())

    @asyncdag.method(concurrency_group="compute")
    async def who(self):
        return USER.get(), SEED.get()

    async def refuse(self, point):
        raise Refused(403, point=point)

    async def speak(self):
        print("printed in a node")
        logging.getLogger("app").warning("logged in a node")


async def main():
    first, second = Mover.remote(42), Mover.remote(100)
    async with asyncdag.compile(lambda point: second.move.bind(first.move.bind(point))) as graph:
        moved = await graph.execute(Point(10))
    assert moved == Point(152) and moved.colour is Colour.RED
    assert await first.move.remote(Point(0)) == Point(42)

    assert await first.who() == ("nobody", 42)
    USER.set("ada")
    assert await second.who() == ("ada", 100)

    try:
        await first.refuse(moved)
    except Refused as error:
        assert (error.code, error.point) == (403, moved)
    else:
        raise AssertionError("nothing was raised")
    print("checked")

    async with asyncdag.compile(lambda: first.speak.bind()) as graph:
        await graph.execute()
    await asyncio.to_thread(sys.stdin.read)


asyncdag.run(main())
