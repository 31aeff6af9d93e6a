"""Random graphs of streams, batches and pools give what plain evaluation gives, whatever fails beside them."""

import asyncio
import random
from typing import NamedTuple

import pytest
from support import Boom

import asyncdag
from asyncdag._parts import parts
from asyncdag._transport.hub import Hubs
from asyncdag._wire.addresses import LOOP_PORT

RETURNED = "returned"
LIMITS = {None: 1000, "one": 1}


def trip(node, trouble):
    kind, where = trouble
    if where == node and (kind != "once" or not asyncdag.current().attempt):
        raise asyncdag.Return(RETURNED) if kind == "return" else Boom()


class Stage(asyncdag.Actor, concurrency_groups={"one": 1}):
    async def value(self, node, trouble, size, values):
        await asyncio.sleep(0)
        trip(node, trouble)
        return size + sum(values)

    async def source(self, node, trouble, size, values):
        for number in range(size):
            if number == size // 2:
                trip(node, trouble)
            yield number

    async def pipe(self, node, trouble, size, values, items):
        async for item in items:
            yield item + 1
        trip(node, trouble)

    async def reduce(self, node, trouble, size, values, items):
        """Add up at most `size` items, so that some readers leave early."""
        taken = []
        async for item in items:
            taken.append(item)
            if len(taken) == size:
                break
        trip(node, trouble)
        return sum(taken)

    @asyncdag.batch(max_size=3, max_wait=0)
    async def batched(self, lists):
        return [sum(values) for values in lists]


class Step(NamedTuple):
    method: str
    actor: int
    group: str | None
    copy: bool
    size: int
    values: list[int]
    stream: list[int]
    after: list[int]


def random_steps(rng):
    steps, values, streams = [], [], []
    for node in range(rng.randint(2, 8)):
        method = rng.choice(["value", "source", "batched", *(["pipe", "reduce", "reduce"] if streams else [])])
        place = rng.randrange(3), rng.choice(list(LIMITS)), rng.random() < 0.8
        taken = rng.sample(values, min(len(values), rng.randint(0, 2)))
        read = [rng.choice(streams)] if method in ("pipe", "reduce") else []
        after = rng.sample(range(node), min(node, rng.random() < 0.2))
        steps.append(Step(method, *place, rng.choice([1, 10, 1500]), taken, read, after))
        (streams if method in ("source", "pipe") else values).append(node)
    return steps, values


def evaluate(steps):
    results = []
    for step in steps:
        total, items = sum(results[i] for i in step.values), results[step.stream[0]] if step.stream else []
        outcomes = {
            "value": step.size + total,
            "source": range(step.size),
            "pipe": [item + 1 for item in items],
            "reduce": sum(items[: step.size]),
            "batched": total,
        }
        results.append(outcomes[step.method])
    return results


def bind(steps, actors, trouble):
    nodes = []
    for node, step in enumerate(steps):
        method = getattr(actors[step.actor], step.method)
        method = method.options(concurrency_group=step.group, copy=step.copy, after=[nodes[i] for i in step.after])
        values, stream = [nodes[i] for i in step.values], [nodes[i] for i in step.stream]
        nodes.append(
            method.bind(values) if step.method == "batched" else method.bind(node, trouble, step.size, values, *stream)
        )
    return nodes


def is_idle(loop):
    runners = [runner for partition in list(loop.partitions.values()) for runner in list(partition.runners.values())]
    busy = loop.resources.active or any(runner.joins or runner.calls for runner in runners)
    return not busy and loop.resources.limiter.free == LIMITS[loop.resources.group]


@pytest.fixture(scope="module")
def actors():
    asyncdag.init(local=True)
    first = Stage.remote()
    yield [first, Stage.remote(), asyncdag.pool([first, Stage.remote()])]
    asyncdag.shutdown()


@pytest.mark.parametrize("seed", range(40))
async def test_a_random_service_gives_the_plain_result_and_leaves_nothing_running(actors, seed):
    rng = random.Random(seed)
    steps, outputs = random_steps(rng)
    results, retries = evaluate(steps), rng.choice([0, 1])
    expected = [results[node] for node in outputs]

    def service(trouble):
        nodes = bind(steps, actors, trouble)
        return [nodes[node] for node in outputs]

    troubles = [(kind, rng.randrange(len(steps))) for kind in ("always", "once", "return")]
    async with asyncio.timeout(30), asyncdag.compile(service, retries=retries, retry_on=Boom) as graph:
        cancelled, healthy, *troubled = [asyncio.create_task(graph.execute(t)) for t in [(None, None)] * 2 + troubles]
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled, healthy, *troubled])
        outcomes = [Boom if isinstance(task.exception(), Boom) else task.result() for task in troubled]

        assert healthy.result() == expected
        for (kind, node), outcome in zip(troubles, outcomes, strict=True):
            method = steps[node].method
            if method == "batched" or (kind == "once" and retries):
                assert outcome == expected
            else:
                tripped = RETURNED if kind == "return" else Boom
                # A stream's readers may all leave before its trouble.
                assert outcome in ([tripped] if method in ("value", "reduce") else [tripped, expected])

        loops = [hub.ports[LOOP_PORT] for hub in parts[Hubs].all() if LOOP_PORT in hub.ports]
        assert loops
        while not all(map(is_idle, loops)):
            await actors[0].batched([])
