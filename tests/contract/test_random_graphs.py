import asyncio
import random

import pytest

import asyncdag

GROUPS = [None, "compute", "pair", "wide"]


def random_function(seed, workers):
    """A function of `(call, x, y)`, where `call(worker, group, function, *args)` binds a node or runs it."""

    def function(call, x, y):
        rng = random.Random(seed)

        def mix(salt, *values):
            total = salt
            for character in repr(values):
                total = (total * 31 + ord(character)) % 1_000_003
            return {"number": total, "pair": (total % 7, [salt])}

        def shape(depth):
            kind = rng.choice(["value", "value", "value", "constant", "list", "tuple", "dict"] if depth else ["value"])
            if kind == "value":
                return rng.choice(values)
            if kind == "constant":
                return rng.choice([None, 0, "text", b"bytes", 1.5])
            parts = [shape(depth - 1) for _ in range(rng.randrange(4))]
            return {"list": parts, "tuple": tuple(parts), "dict": dict(enumerate(parts))}[kind]

        values = [x, y, y["part"]]
        for salt in range(rng.randint(1, 25)):
            args = [shape(2) for _ in range(rng.randrange(4))]
            node = call(rng.choice(workers), rng.choice(GROUPS), mix, salt, *args)
            values += rng.sample([node, node["number"], node["pair"][1]], rng.randint(1, 3))
        return shape(3), values[-1]

    return function


def bind(worker, group, function, *args):
    return (worker.apply.options(concurrency_group=group) if group else worker.apply).bind(function, *args)


def evaluate(worker, group, function, *args):
    return function(*args)


@pytest.mark.parametrize("mode", [{}, {"sequential": True}, {"retries": 2}], ids=["plain", "sequential", "retries"])
@pytest.mark.parametrize("seed", range(12))
async def test_a_random_graph_gives_what_plain_evaluation_gives(a, b, c, seed, mode):
    function = random_function(seed, [a, b, c])
    inputs = [(number, {"part": [number, "y"]}) for number in range(6)]
    async with asyncdag.compile(lambda x, y: function(bind, x, y), **mode) as graph:
        results = await asyncio.gather(*(graph.execute(*args) for args in inputs))
    assert results == [function(evaluate, *args) for args in inputs]
