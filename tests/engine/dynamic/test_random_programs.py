"""Random programs must do on actors what they do on plain objects."""

import asyncio
import collections
import copy
import itertools
import random

import pytest
from support import Boom, Flaky

import asyncdag

PROGRAMS = 120
AT_ONCE = 12


# What the nodes do. A value is {"number": n, "parts": [n + 1, n + 2]}.


def total(value):
    if isinstance(value, dict):
        return total(list(value.values()))
    return sum(map(total, value)) if isinstance(value, list) else value


async def work(name, how, *values):
    if how == "hang":
        await asyncio.Event().wait()
    elif how == "slow":
        await asyncio.sleep(0.002)
    elif how == "fail":
        raise Boom(name)
    number = (31 * total(list(values)) + name) % 1009
    for value in values:
        if isinstance(value, dict | list):
            value.clear()  # its own copy, so nobody else may notice
    return {"number": number, "parts": [number + 1, number + 2]}


async def on_actor(self, run, name, how, *values):
    self.board.note(run, name)
    if how == "flaky" and asyncdag.current().attempt == 0:
        raise Flaky
    return await work(name, how, *values)


async def numbers(self, first, count):
    for number in range(count):
        yield total(first) + number


# The two worlds


class Actors:
    def __init__(self, workers, run, retries):
        pool = asyncdag.pool(workers[1:])
        self.methods = [*[worker.run for worker in workers], pool.run, pool.run.options(spread=True)]
        self.methods.append(workers[0].run.options(concurrency_group="wide"))
        self.workers, self.run, self.retries = workers, run, retries
        self.resolve = asyncdag.resolve

    def bind(self, place, name, how, values, after):
        how = "plain" if how == "flaky" and not self.retries else how
        method = self.methods[place % len(self.methods)].options(after=after)
        return method.bind(on_actor, self.run, name, how, *values)

    def stream(self, place, first, count):
        return self.workers[place % 3].generate.bind(numbers, first, count)

    def collect(self, place, stream):
        return self.workers[place % 3].collect.bind(stream)


class Plain:
    """A node of the model. It knows which failing nodes it depends on."""

    def __init__(self, world, compute, inputs, fails=False):
        self.world, self.compute = world, compute
        self.origins = {origin for node in inputs for origin in node.origins}
        if fails and not self.origins:
            self.origins = {self}
            world.unshown.add(self)
        if len(self.origins) > 1:  # the first to fail may have the others cancelled
            world.racing |= self.origins

    def __getitem__(self, key):
        async def select():
            return (await self.compute())[key]

        return Plain(self.world, select, [self])

    async def value(self):
        if self.origins:
            self.world.unshown -= self.origins
            raise Boom
        return await self.compute()

    def __await__(self):
        return self.value().__await__()

    async def __aiter__(self):
        for item in await self:
            yield item


def nodes_in(value):
    if isinstance(value, dict | list):
        return [node for item in (value.values() if isinstance(value, dict) else value) for node in nodes_in(item)]
    return [value] if isinstance(value, Plain) else []


async def filled(value):
    if isinstance(value, dict):
        return {key: await filled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [await filled(item) for item in value]
    return copy.deepcopy(await value.compute()) if isinstance(value, Plain) else value


class Objects:
    def __init__(self):
        self.unshown, self.racing = set(), set()

    def bind(self, place, name, how, values, after):
        results = []

        async def compute():
            if not results:
                results.append(await work(name, "hang" if how == "hang" else "plain", *await filled(values)))
            return results[0]

        return Plain(self, compute, nodes_in([values, after]), how == "fail")

    def stream(self, place, first, count):
        async def compute():
            return [item async for item in numbers(None, await filled(first), count)]

        return Plain(self, compute, nodes_in(first))

    def collect(self, place, stream):
        return stream

    async def resolve(self, value):
        return await Plain(self, lambda: filled(value), nodes_in(value))


# The programs


class Program:
    """What it does next depends on its seed, and on the values that it has seen."""

    def __init__(self, world, seed):
        self.world, self.random, self.names = world, random.Random(seed), itertools.count()
        self.failures = self.random.choice([0, 0, 0.05, 0.15])
        self.nodes, self.log = [], []

    def argument(self):
        if not self.nodes or self.random.random() < 0.15:
            return self.random.randrange(100)
        at = self.random.randrange(len(self.nodes))
        node = self.nodes.pop(at) if self.random.random() < 0.5 else self.nodes[at]
        forms = [
            lambda: node,
            lambda: node,
            lambda: node["number"],
            lambda: node["parts"][1:],
            lambda: {"in": [node, 1]},
        ]
        return self.random.choice(forms)()

    def bind(self, values=None, how=None):
        rolled = (
            "fail" if self.random.random() < self.failures else self.random.choice(["plain"] * 4 + ["slow", "flaky"])
        )
        values = [self.argument() for _ in range(self.random.randrange(4))] if values is None else values
        after = self.random.sample(self.nodes, 1) if self.nodes and self.random.random() < 0.1 else []
        return self.world.bind(self.random.randrange(6), next(self.names), how or rolled, values, after)

    async def see(self, awaitable):
        try:
            self.log.append(total(await awaitable))
        except Boom:
            self.log.append(-1)
        return self.log[-1]

    async def one(self):
        self.nodes.append(self.bind())

    async def unused(self):
        self.bind()

    async def look(self):
        await self.see(self.random.choice(self.nodes) if self.nodes else self.bind())

    async def look_at_several(self):
        await self.see(self.world.resolve([self.argument(), self.bind(), self.argument()]))

    async def gather(self):
        waits = [self.bind(), *self.random.sample(self.nodes, min(2, len(self.nodes)))]
        results = await asyncio.gather(*waits, return_exceptions=True)
        self.log += [-1 if isinstance(result, Boom) else total(result) for result in results]

    async def branch(self):
        self.nodes.append(node := self.bind())
        await (self.one() if await self.see(node["number"]) % 2 else self.fan_out())

    async def loop(self):
        node = self.bind()
        while await self.see(node) % 3 == 1 or self.log[-1] % 2 == 0:
            node = self.bind([node])
        self.nodes.append(node)

    async def fan_out(self):
        shared = self.argument()
        parts = [self.bind([shared]) for _ in range(await self.see(self.bind()) % 6)]
        self.nodes += [self.bind([parts]), *parts[:1]]

    async def give_up(self):
        """Cancel a wait for a node that can never finish."""
        node = self.bind([self.bind(how="hang"), self.argument()])
        for error in (
            (Boom, TimeoutError),
            (Boom, asyncdag.Error) if type(node) is not Plain else (Boom, TimeoutError),
        ):
            with pytest.raises(error):
                async with asyncio.timeout(self.random.choice([0, 0.001, 0.004])):
                    await node

    async def stream(self):
        stream = self.world.stream(self.random.randrange(3), self.argument(), self.random.randrange(5))
        if self.random.random() < 0.6:
            self.nodes.append(self.bind([self.world.collect(self.random.randrange(3), stream)]))
            if self.random.random() < 0.5:
                return

        async def read(most):
            items = []
            async for item in stream:
                items.append(item)
                if len(items) == most:
                    break
            return items

        await self.see(read(self.random.randrange(1, 6)))

    async def pause(self):
        await asyncio.sleep(self.random.choice([0, 0.001]))

    async def run(self):
        steps = [self.one] * 6 + [self.look] * 2 + [self.unused, self.look_at_several, self.gather, self.branch]
        steps += [self.loop, self.fan_out, self.give_up, self.stream, self.pause]
        for _ in range(self.random.randrange(1, 20)):
            await self.random.choice(steps)()
        result = [self.argument(), self.argument()]
        if self.random.random() < 0.5:
            self.nodes.clear()
        return result


async def on_objects(seed):
    """Return the program's log, and its possible outcomes."""
    program = Program(world := Objects(), seed)
    try:
        result = await world.resolve(await program.run())
    except Boom:
        return program.log, ["Boom"]
    return program.log, ["Boom"] if world.unshown - world.racing else [result, "Boom"] if world.unshown else [result]


async def check_programs(workers, key, retries, count):
    """Return how many failed, as they should."""

    async def check(seed):
        program = Program(Actors(workers, (key, seed), retries), seed)
        try:
            outcome = await graph.execute(program)
        except Boom:
            outcome = "Boom"
        log, outcomes = await on_objects(seed)
        assert program.log == log, f"seed {seed}"
        assert outcome in outcomes, f"seed {seed}"
        if not retries:
            runs = collections.Counter([name for worker in workers for name in await worker.log((key, seed))])
            assert set(runs.values()) <= {1}, f"seed {seed}"
        return outcome == "Boom"

    async with asyncdag.compile(Program.run, retries=retries, retry_on=Flaky) as graph:
        failed = 0
        for first in range(0, count, AT_ONCE):
            failed += sum(await asyncio.gather(*map(check, range(first, first + AT_ONCE))))
    return failed


@pytest.mark.parametrize("retries", [0, 10_000])
async def test_random_programs_do_what_they_do_on_plain_objects(a, b, c, key, retries):
    assert PROGRAMS / 20 < await check_programs([a, b, c], key, retries, PROGRAMS) < PROGRAMS / 2
