"""Random graphs, the actor that runs their nodes, and what each of them ought to give."""

import asyncio
import collections
import zlib
from typing import NamedTuple

import asyncdag

GROUPS = (None, "side")
BATCH_SIZE = 3
INPUT = -1
RETURNED = "what a node gave to Return"


class Flaky(Exception):
    pass


class Step(NamedTuple):
    """One node."""

    number: int
    method: str
    target: int
    group: str | None
    sources: tuple[int, ...]
    after: tuple[int, ...]
    size: int
    """Of its value, or of each item."""
    length: int
    """How many items it yields, if it reads no stream."""
    takes: int | None
    """How many items it reads from each stream before it leaves. `None` is all."""
    closes: bool
    """Whether it says that it is leaving."""

    def value(self, *inputs):
        return f"{zlib.crc32(repr((self.number, inputs)).encode()):08x}".ljust(self.size, ".")


def random_steps(random, targets, sequential):
    methods = ["combine"] if sequential else ["combine"] * 3 + ["emit"] * 2 + ["gather"]
    steps = []
    for number in range(random.randint(1, 7)):
        method = random.choice(methods)
        sources = random.sample(range(INPUT, number), min(number + 1, random.choice((0, 1, 1, 2, 2, 3))))
        if steps and steps[-1].method == "emit" and number - 1 not in sources and random.random() < 0.7:
            sources.append(number - 1)
        streams = [source for source in sources if source != INPUT and steps[source].method == "emit"]
        unreadable = streams[{"gather": 0, "emit": 1, "combine": len(streams)}[method] :]
        steps.append(
            Step(
                number,
                method,
                target=random.randrange(targets),
                group=random.choice((None, None, *GROUPS)),
                sources=tuple(source for source in sources if source not in unreadable),
                after=(random.randrange(number),) if number and random.random() < 0.15 else (),
                size=random.choice((8, 8, 500, 3000, 10_000)),
                length=random.choice((0, 1, 3, 12, 12)),
                takes=random.choice((None, None, 0, 1, 2)),
                closes=random.random() < 0.5,
            )
        )
    return steps


class RandomGraph:
    def __init__(self, random, targets, sequential):
        self.steps = random_steps(random, len(targets), sequential)
        self.streams = self.steps[-1].method == "emit" and random.random() < 0.7
        values = [step.number for step in self.steps if step.method != "emit"]
        self._outputs = random.sample(values, min(len(values), random.randint(1, 2)))
        self._targets = targets

    def describe(self, value):
        nodes = {INPUT: value}
        for step in self.steps:
            method = getattr(self._targets[step.target], step.method)
            method = method.options(concurrency_group=step.group, after=[nodes[number] for number in step.after])
            args = step, *(nodes[source] for source in step.sources)
            nodes[step.number] = method.bind(list(args)) if step.method == "gather" else method.bind(*args)
        return self._result(nodes)

    def expected(self, value):
        """A stream is a list here."""
        nodes = {INPUT: value}
        for step in self.steps:
            inputs = [nodes[source] for source in step.sources]
            values = [given for given in inputs if not isinstance(given, list)]
            read = [given[: step.takes] for given in inputs if isinstance(given, list)]
            if step.method == "emit":
                nodes[step.number] = [step.value(*values, item) for item in (read[0] if read else range(step.length))]
            else:
                nodes[step.number] = step.value(*values, *read)
        return self._result(nodes)

    def _result(self, nodes):
        return nodes[self.steps[-1].number] if self.streams else [nodes[number] for number in self._outputs]


class Ledger:
    """What the nodes have done, on all actors."""

    def __init__(self, flakiness):
        self.flakiness = flakiness
        self.runs = collections.Counter()
        """By execution, attempt and node."""
        self.order = collections.defaultdict(list)
        """For each actor: the execution and the node of each run."""


class Simulated(asyncdag.Actor):
    def __init__(self, world, ledger):
        self._world = world
        self._ledger = ledger

    def _note(self, step, call):
        execution = int(call.execution.rpartition("-")[2])
        self._ledger.runs[execution, call.attempt, step.number] += 1
        self._ledger.order[self].append((execution, step.number))

    async def _work(self):
        random = self._world.random
        if random.random() < 0.6:  # a call that never awaits takes other paths
            try:
                await asyncio.sleep(random.choice((0, 0.001, 0.01, 0.01, 0.1, 3)))
            except asyncio.CancelledError:
                await asyncio.sleep(random.choice((0, 0, 0.01, 3)))  # its clean-up
                raise
        if random.random() < self._ledger.flakiness:
            raise Flaky if random.random() < 0.7 else asyncdag.Return(RETURNED)

    async def combine(self, step, *inputs):
        self._note(step, asyncdag.current())
        values, streams = split(inputs)
        # Together, since reading one after the other could deadlock with any bound on a stream.
        read = await asyncio.gather(*[collect(some_of(stream, step)) for stream in streams])
        await self._work()
        return step.value(*values, *read)

    async def emit(self, step, *inputs):
        self._note(step, asyncdag.current())
        values, streams = split(inputs)
        async for item in some_of(streams[0], step) if streams else numbers(step.length):
            if self._world.random.random() < 0.3:
                await self._work()
            yield step.value(*values, item)

    @asyncdag.batch(max_size=BATCH_SIZE, max_wait=0.005)
    async def gather(self, items):
        for (step, *_), context in zip(items, asyncdag.current().batch, strict=True):
            self._note(step, context.run(asyncdag.current))
        await self._work()
        return [step.value(*values) for step, *values in items]


def split(inputs):
    return [given for given in inputs if type(given) is str], [given for given in inputs if type(given) is not str]


async def some_of(stream, step):
    taken = 0
    while taken != step.takes and (item := await anext(stream, None)) is not None:
        taken += 1
        yield item
    if step.closes:
        await stream.aclose()


async def numbers(count):
    for number in range(count):
        yield number


async def collect(items):
    return [item async for item in items]
