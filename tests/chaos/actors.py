"""The actors and the remote object of a chaos run. Each value carries its execution's token, so a mix-up shows."""

import asyncio
import collections
import os
import uuid

import asyncdag


class Hiccup(Exception):
    """Is raised by a first attempt, after its effect, and retried."""


class Refusal(Exception):
    """Is never retried."""


class Book:
    """Keeps each effect, however often it comes."""

    def __init__(self):
        self.entries = []

    def write(self, token, label):
        self.entries.append((token, label))
        return len(self.entries) - 1

    def read(self):
        return self.entries

    @asyncdag.when(lambda self, count: len(self.entries) >= count)
    def reach(self, count):
        return self.entries


def inflated(token, large):
    return bytearray(token.to_bytes(8) * (20_000 if large else 1))


def deflated(data):
    return int.from_bytes(data[:8]) if data == data[:8] * (len(data) // 8) else "damaged"


async def _book():
    return await asyncdag.current_state().create("book", Book, exist_ok=True)


def _hiccup_if(is_due):
    if is_due and asyncdag.current().attempt == 0:
        raise Hiccup


class Stage(asyncdag.Actor, concurrency_groups={"narrow": 2}, max_restarts=-1):
    def __init__(self, name):
        self.name = name
        self.kept = collections.deque(maxlen=4)

    async def write(self, token, label, *after):
        """Give the token, and the line of the book that this effect is on."""
        line = await (await _book()).write(token, label)
        _hiccup_if(token % 53 == 0 and label == "right")
        return token, line

    async def read(self, count):
        return await (await _book()).reach(count)

    async def delegate(self, other, token):
        return await other.write(token, "nested")

    async def relay_to(self, pool, token):
        return await pool.write(token, "through a copy")

    async def delegate_and_hiccup(self, other, token):
        """Have an effect through a direct call, or now and then through a graph with retries of its own."""
        if token % 16:
            answer = await other.write(token, "nested")
        else:
            async with asyncdag.compile(lambda: other.write.bind(token, "nested"), retries=1) as graph:
                answer = await graph.execute()
        _hiccup_if(token % 3 == 0)
        return answer

    async def write_and_hiccup(self, token, label):
        answer = await self.write(token, label)
        _hiccup_if(token % 3 == 1)
        return answer

    async def draw(self, token):
        """Give another result at each run."""
        return {"token": token, "id": uuid.uuid4().hex}

    async def sign(self, token, *after):
        """Tell which replica this is, and which incarnation of it."""
        _hiccup_if(after and token % 3 == 0)
        return self.name, os.getpid()

    async def drain(self, token, rows):
        total = sum(rows.pop() for _ in range(len(rows)))
        _hiccup_if(token % 3 == 0)
        return total

    async def refuse(self):
        raise Refusal

    async def inflate(self, token, *after):
        return inflated(token, large=token % 16 == 0)

    async def deflate(self, data):
        return deflated(data)

    async def forward(self, data):
        return data

    async def spread(self, token):
        array = asyncdag.empty(10_000, "i8")
        array[:] = token
        return array

    async def bump(self, array):
        """Add one in place. Now and then keep the array, which must then stay as it is."""
        array += 1
        if array[0] % 5 == 0:
            self.kept.append((array[1:], int(array[0])))
        if any((kept != value).any() for kept, value in self.kept):
            array[:] = -1
        return array

    @asyncdag.method(readonly=True)
    async def extremes(self, array):
        return int(array.min()), int(array.max())

    async def locate(self, position, length):
        index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
        return position, await index.offset(position, length)

    async def produce(self, token, count):
        book = await _book()
        for number in range(count):
            yield token, await book.write(token, number)

    async def relay(self, items):
        async for item in items:
            await asyncio.sleep(0)
            yield item

    async def collect(self, items):
        return [item async for item in items]


def fails_alone(token, rank):
    """Tell whether this rank's first attempt raises while the others finish, which rules out a retry."""
    return token % 11 != 0 and token % 23 == rank


class Shard(asyncdag.Actor, max_restarts=-1):
    """A mesh's rank. Each answer has its incarnation and a digest of its calls so far, on which ranks must agree."""

    def __init__(self):
        self.history = 0
        self.finished = collections.deque(maxlen=1024)

    def _take(self, token):
        self.history = hash((self.history, token))
        return os.environ["TORCHELASTIC_RUN_ID"], self.history

    async def count(self, token):
        return self._take(token)

    async def inflate(self, token):
        self._take(token)
        return inflated(token + asyncdag.current_mesh().rank, large=token % 4 == 0)

    async def write(self, token, data):
        agreed, rank = self._take(token), asyncdag.current_mesh().rank
        line = await (await _book()).write(token, rank)
        _hiccup_if(token % 11 == 0 or fails_alone(token, rank))
        self.finished.append(token)
        return agreed, deflated(data), (token, line), self.finished.count(token)
