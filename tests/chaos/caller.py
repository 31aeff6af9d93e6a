"""A process that takes part in the durable runs of `durable.py`: `python -m tests.chaos.caller STORE LOG`.

It appends a line to the log whenever a step runs, and whenever the function has seen a step's result.
"""

import asyncio
import logging
import os
import sys
import uuid

import asyncdag

LEASE_SECONDS = 0.5
STEPS = 4


def note(log, *words):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, " ".join(map(str, [os.getpid(), *words])).encode() + b"\n")
    finally:
        os.close(descriptor)


class Stage(asyncdag.Actor):
    async def work(self, log, run, step, value):
        note(log, "ran", run, step, asyncdag.current().step)
        await asyncio.sleep(0.01)
        return value + 1, uuid.uuid4().hex


def make_job(log, point=lambda: None):
    """Return the function of run `n`. With the message `m`, it yields 0, 1 and `expected(n, m)`."""
    stage = Stage.remote()

    async def step(run, number, value):
        work = stage.work if number == 3 else stage.work.bind
        value, token = await work(log, run, number, value)
        point()
        note(log, "saw", run, number, token)
        return value

    async def job(run):
        value = await step(run, 0, run)
        yield 0
        left, right = await asyncio.gather(step(run, 1, value), step(run, 2, 2 * value))
        await asyncio.sleep(0.001)
        yield 1
        yield await step(run, 3, left + right + await asyncdag.receive("number"))

    return job


def expected(run, message):
    return 3 * (run + 1) + 3 + message


async def main(location, log):
    async with (
        asyncdag.open_store(location, lease=LEASE_SECONDS) as store,
        asyncdag.compile(make_job(log), store=store, max_in_flight=4),
    ):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


class ToLog(logging.Handler):
    def emit(self, record):
        kind = "error" if record.levelno >= logging.ERROR else "late" if "held up" in record.msg else None
        if kind:
            note(sys.argv[2], kind, repr(self.format(record)))


if __name__ == "__main__":
    logging.getLogger().addHandler(ToLog())
    asyncdag.init(local=True)
    asyncdag.run(main(*sys.argv[1:]))
