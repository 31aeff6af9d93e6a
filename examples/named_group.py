"""A graph compiled for a concurrency group runs on that group's own loop and thread."""

import asyncio
import threading

import asyncdag


class Worker(asyncdag.Actor, concurrency_groups={"compute": 1}):
    def __init__(self) -> None:
        self.init_thread = threading.current_thread()

    async def where(self) -> str:
        thread = "the thread of __init__" if threading.current_thread() is self.init_thread else "another thread"
        return f"group {asyncdag.current().group}, {thread}, loop {id(asyncio.get_running_loop()):#x}"


async def main() -> None:
    worker = Worker.remote()

    async with asyncdag.compile(lambda: worker.where.bind()) as graph:
        print("default graph:", await graph.execute())

    async with asyncdag.compile(lambda: worker.where.bind(), concurrency_group="compute") as graph:
        print("compute graph:", await graph.execute())

    print("compute call: ", await worker.where.options(concurrency_group="compute")())


if __name__ == "__main__":
    asyncdag.run(main())
