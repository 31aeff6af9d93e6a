"""A plain Ray actor in a DAG built with Ray's `InputNode`. Its node sees the thread-local that `__init__` filled."""

import threading

import ray
from ray.dag import InputNode

import asyncdag


@ray.remote
class Worker:
    def __init__(self, seed: int) -> None:
        self.local = threading.local()
        self.local.seed = seed

    def add_seed(self, x: int) -> int:
        return x + self.local.seed


async def main() -> None:
    worker = Worker.remote(42)
    with InputNode() as x:
        dag = worker.add_seed.bind(x)

    async with asyncdag.compile(dag) as graph:
        print("threading.local, plain Ray actor:", await graph.execute(10))


if __name__ == "__main__":
    asyncdag.init()  # before any use of Ray, which would otherwise start itself and listen beyond loopback
    asyncdag.run(main())
