"""Nodes see the thread-local and context variables that their actor's `__init__` set."""

import contextvars
import threading

import asyncdag

SEED = contextvars.ContextVar("SEED")


class Worker(asyncdag.Actor, concurrency_groups={"compute": 1}):
    def __init__(self, seed: int) -> None:
        self.local = threading.local()
        self.local.seed = seed  # seen on the default loop, which runs on this thread
        SEED.set(seed)  # seen on every loop

    async def add_thread_local(self, x: int) -> int:
        return x + self.local.seed

    async def add_context_variable(self, x: int) -> int:
        return x + SEED.get()


async def main() -> None:
    worker = Worker.remote(42)

    async with asyncdag.compile(lambda x: worker.add_thread_local.bind(x)) as graph:
        print("threading.local, default loop:", await graph.execute(10))

    async with asyncdag.compile(lambda x: worker.add_context_variable.bind(x)) as graph:
        print("ContextVar, default loop:", await graph.execute(10))

    async with asyncdag.compile(lambda x: worker.add_context_variable.bind(x), concurrency_group="compute") as graph:
        print("ContextVar, compute loop:", await graph.execute(10))


if __name__ == "__main__":
    asyncdag.run(main())
