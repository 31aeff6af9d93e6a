"""Random programs, full of races, do the same at every replay. `DURABLE_SEEDS=100-999` runs more of them."""

import asyncio
import contextlib
import os
import random

from stores import until_status
from support import Boom

import asyncdag

FIRST, LAST = map(int, os.environ.get("DURABLE_SEEDS", "0-39").split("-"))
LEAVES = ["node", "node", "call", "fail", "sleep", "record", "receive", "put", "get", "stream"]
BRANCHES = ["sequence", "gather", "wait", "first", "as_completed", "group", "timeout", "lock"]


def make_program(random, depth=3):
    if depth == 0 or (depth < 3 and random.random() < 0.2):
        return random.choice(LEAVES), random.choice([0, 0.001, 0.004, 0.02]), []
    children = [make_program(random, depth - 1) for _ in range(random.randint(2, 3))]
    return random.choice(BRANCHES), random.choice([0.002, 0.01, 0.05]), children


async def jitter(value):
    await asyncio.sleep(random.random() * 0.005)
    return value, random.random()


class Interpreter:
    """Everything that it sees goes into its trace, and the trace's length into the arguments of each step."""

    def __init__(self, worker, trace):
        self.worker, self.trace = worker, trace
        self.queue, self.lock = asyncio.Queue(), asyncio.Lock()

    async def run(self, program, path=""):
        kind, seconds, children = program
        self.trace.append((path, "begins"))
        try:
            value = await self.do(kind, seconds, [(child, f"{path}{n}") for n, child in enumerate(children)])
        except (Boom, TimeoutError, asyncdag.Error) as error:
            value = type(error).__name__
        self.trace.append((path, value, asyncio.get_running_loop().time()))
        return path

    async def do(self, kind, seconds, children):
        worker, mark = self.worker, len(self.trace)
        match kind:
            case "node":
                return await worker.apply.bind(jitter, worker.apply.bind(jitter, mark)[1])
            case "call":
                return await worker.apply(jitter, mark)
            case "fail":
                return await worker.fail.bind(mark)
            case "stream":
                return [item async for item in worker.count.bind(mark, 3)]
            case "sleep":
                return await asyncio.sleep(seconds)
            case "record":
                return await asyncdag.record(random.random)
            case "receive":
                return await asyncio.wait_for(asyncdag.receive("note"), seconds)
            case "put":
                return self.queue.put_nowait(mark)
            case "get":
                return await asyncio.wait_for(self.queue.get(), seconds)
            case "sequence":
                return [await self.run(*child) for child in children]
            case "gather":
                return await asyncio.gather(*[self.run(*child) for child in children])
            case "as_completed":
                return [await each for each in asyncio.as_completed([self.run(*child) for child in children])]
            case "wait" | "first":
                tasks = {asyncio.create_task(self.run(*child)) for child in children}
                when = asyncio.FIRST_COMPLETED if kind == "first" else asyncio.ALL_COMPLETED
                done, pending = await asyncio.wait(tasks, timeout=seconds, return_when=when)
                for task in pending:
                    task.cancel()
                return [task.result() for task in done]
            case "group":
                async with asyncio.TaskGroup() as group:
                    for child in children:
                        group.create_task(self.run(*child))
            case "timeout":
                async with asyncio.timeout(seconds):
                    return await self.do("group", seconds, children)
            case "lock":
                async with asyncio.timeout(seconds), self.lock:
                    return await self.do("sequence", seconds, children)


async def check(seed, store, worker):
    chance = random.Random(seed)
    program, traces, seen = make_program(chance), [], []

    async def job():
        traces.append(trace := [])
        await Interpreter(worker, trace).run(program)
        yield list(trace)
        while await asyncdag.receive("again"):
            yield list(trace)

    @contextlib.asynccontextmanager
    async def process():
        async with asyncdag.compile(job, store=store, name=f"seed {seed}") as graph:
            yield await graph.start("one")
            seen.extend(map(list, traces))
        traces.clear()

    for number in range(4):
        async with process() as run:
            await run.send("note", number)
            await asyncio.sleep(chance.random() * 0.03)  # Wherever this cuts the run, the result must be the same.
    for number in range(2):
        async with process() as run:
            await run.send("again", True)
            await anext(run.stream(number + 1))
            await until_status(run, "waiting")
    async with process() as run:
        await run.send("again", False)
        assert await run.result() is None
        items = [item async for item in run.stream()]
    assert [len(trace) >= len(items[0]) for trace in seen[-3:]] == [True] * 3
    last = max(seen, key=len)
    for trace in seen + items:
        assert trace == last[: len(trace)], f"seed {seed}"


async def test_every_replay_does_the_same(store, a):
    for first in range(FIRST, LAST + 1, 10):
        await asyncio.gather(*[check(seed, store, a) for seed in range(first, min(first + 10, LAST + 1))])
