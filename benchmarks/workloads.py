"""What every contender has to do, and how its answers are checked."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.measure import WINDOW, Figures, Step, check, drive, repeated, timed
from benchmarks.values import PAGE, Record, add_in_place, make_record, make_state_dict, next_record, touch

Call = Callable[[Any], Awaitable[Any]]

MIB = 1 << 20
NAP = 0.01
BURN = 0.005
WIDTH = 16  # Of the fan-out that follows a branch.
REPLICAS = 2
RANKS = 4
UNEVEN = {"replicas": 4, "processes": 4, "callers": 2, "seconds": 0.005, "window": 4.0}
"""Callers in each of several processes, on replicas that take one call at a time. One takes ten times as long."""
PRIMERS = 4  # Executions before any timing, so that each contender has touched all of its buffers.

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
BATCH_WAIT = 0.01
CLIENTS = 64
MODEL_THREADS = max(1, os.cpu_count() // 2)  # The other cores are for the clients.
SERVING_WINDOW = 2.0
SUBJECTS = ["a graph", "an actor", "the stream", "my laptop", "this cluster", "shared memory", "the index"]
QUERIES = [question.format(it) for question in ("how do I close {}?", "why is {} so slow today?") for it in SUBJECTS]


@dataclass(frozen=True)
class Shape:
    """A graph whose every node runs one method. All but `same` and `touch` add one, so that a skipped node shows."""

    actors: int = 1
    fan_out: bool = False
    method: str = "add"  # "nap" first waits NAP seconds, "burn" computes for BURN seconds, and "step" takes a record
    callers: int = 1
    array_bytes: int = 0
    tensors: int = 0  # If any, the bytes are a dict of this many tensors.
    seconds: float = WINDOW
    sequential: bool = False  # This and `retries` are options of asyncdag's, which its peers ignore.
    retries: int = 0


class AsyncNodes:
    """The nodes of every contender whose actors take plain `async def` methods."""

    async def add(self, x: Any) -> Any:
        return x + 1

    async def nap(self, x: int) -> int:
        await asyncio.sleep(NAP)
        return x + 1

    async def step(self, record: Record) -> Record:
        return next_record(record)

    async def add_in_place(self, x: np.ndarray) -> np.ndarray:
        return add_in_place(x)

    async def same(self, x: Any) -> Any:
        return x

    async def touch(self, x: np.ndarray) -> float:
        return touch(x)

    async def is_known(self, record: Record) -> bool:
        return record.id < 0

    async def score(self, record: Record, index: int) -> int:
        return record.id + index

    async def total(self, *scores: int) -> int:
        return sum(scores)


def integer_step(call: Call, shape: Shape) -> Step:
    async def chain(i: int) -> None:
        check(await call(i), i + shape.actors)

    async def fan_out(i: int) -> None:
        check(await call(i), [i + 1] * shape.actors)

    return fan_out if shape.fan_out else chain


def record_step(call: Call, shape: Shape) -> Step:
    first = make_record()

    async def step(i: int) -> None:
        result = await call(Record(i, first.text, first.tokens, first.vector, first.labels))
        results, added = (result, [1] * shape.actors) if shape.fan_out else ([result], [shape.actors])
        for one, count in zip(results, added, strict=True):
            check((one.id, one.text, one.vector.shape), (i + count, first.text, first.vector.shape))

    return step


def array_step(call: Call, shape: Shape) -> Step:
    array = np.ones(shape.array_bytes // 8)
    added = 0 if shape.method == "same" else shape.actors

    async def step(i: int) -> None:
        # One element in every page is new and checked, so a receiver pays for mapping all that it was given.
        array[::PAGE] = i
        result = await call(array)
        if shape.fan_out:
            check(list(result), [i * len(array) // PAGE] * shape.actors)
        else:
            check(result.shape, array.shape)
            check(bool((result[::PAGE] == i + added).all()), True)

    return step


def state_dict_step(call: Call, shape: Shape) -> Step:
    state = make_state_dict(shape.tensors, shape.array_bytes)
    last = next(reversed(state))

    async def step(i: int) -> None:
        state[last][-1] = i
        result = await call(state)
        check((len(result), result[last][-1].item()), (shape.tensors, i))

    return step


async def time_graph(call: Call, shape: Shape) -> Figures:
    if shape.array_bytes:
        step = (state_dict_step if shape.tensors else array_step)(call, shape)
    else:
        step = (record_step if shape.method == "step" else integer_step)(call, shape)
    for i in range(PRIMERS):
        await step(i)
    return await timed(step, shape.callers, shape.seconds)


async def time_all_reduce(call: Call) -> Figures:
    async def step(i: int) -> None:
        check(list(await call(i)), [RANKS * i] * RANKS)

    for i in range(PRIMERS):
        await step(i)
    return await timed(step, seconds=1)


async def time_branching(call: Call, callers: int) -> Figures:
    """`call` asks one actor `is_known`, has a pool `score` the record WIDTH times, and has that actor `total` those."""
    first = make_record()

    async def step(i: int) -> None:
        check(
            await call(Record(i, first.text, first.tokens, first.vector, first.labels)), WIDTH * i + sum(range(WIDTH))
        )

    for i in range(4 * PRIMERS):
        await step(i)
    return await timed(step, callers)


class Uneven:
    """Of the replicas that are given one folder, the first to start is the slow one."""

    def __init__(self, folder: str) -> None:
        self.turn, self.seconds = asyncio.Lock(), UNEVEN["seconds"]
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.join(folder, "slow"))
            self.seconds *= 10

    async def work(self, x: int) -> int:
        async with self.turn:
            await asyncio.sleep(self.seconds)
        return x + 1


async def sample_latencies(call: Call, seconds: float) -> list[float]:
    """What one of the calling processes does."""
    latencies: list[float] = []

    async def step(i: int) -> None:
        began = perf_counter()
        check(await call(i), i + 1)
        latencies.append(perf_counter() - began)

    await drive(step, UNEVEN["callers"], seconds)
    return latencies


async def time_processes(samplers: list[Callable[[float], Awaitable[list[float]]]]) -> Figures:
    for seconds in (0, 1, UNEVEN["window"]):  # to start, to warm up, and to measure
        samples = await asyncio.gather(*[sample(seconds) for sample in samplers])
    latencies = sorted(latency for some in samples for latency in some)
    count = len(latencies)
    return {"median": latencies[count // 2], "p99": latencies[int(count * 0.99)], "rate": count / seconds}


async def time_stream(stream: Callable[[int], AsyncIterator[int]], items: int) -> Figures:
    """The latency is the time to the first item, and the rate is of items."""

    async def step(_: int) -> float:
        first, expected = None, 0
        async for item in stream(items):
            first = first or perf_counter()
            check(item, expected)
            expected += 1
        check(expected, items)
        return first

    return await timed(step, items=items)


async def time_restart(next_pid: Callable[[], Awaitable[int]]) -> Figures:
    """From `kill -9` to the first answer of the process that takes over."""

    async def trial() -> float:
        old = await next_pid()
        began = perf_counter()
        os.kill(old, signal.SIGKILL)
        while await next_pid() == old:
            pass
        return perf_counter() - began

    return await repeated(trial, 3)


class Embedder:
    def __init__(self) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(MODEL_THREADS)
        self.model = SentenceTransformer(MODEL, device="cpu")

    def __call__(self, texts: list[str]) -> list[Any]:
        return list(self.model.encode(texts, batch_size=BATCH_SIZE, show_progress_bar=False))


def check_vector(got: Any, expected: Any) -> None:
    check(bool(got @ expected > 0.9999), True)  # Unit vectors; padding moves their last digits.


async def time_embedding(embed: Call) -> Figures:
    expected = [await embed(query) for query in QUERIES]  # One at a time, so that no batch can mix them up.

    async def step(i: int) -> None:
        check_vector(await embed(QUERIES[i % len(QUERIES)]), expected[i % len(QUERIES)])

    return await timed(step, CLIENTS, SERVING_WINDOW)
