"""A mistyped concurrency group is a `CompileError`. The actor keeps its state and goes on serving."""

import asyncdag


class Counter(asyncdag.Actor, concurrency_groups={"compute": 1, "io": 4}):
    def __init__(self) -> None:
        self.total = 0

    async def add(self, amount: int) -> int:
        self.total += amount
        return self.total


async def main() -> None:
    counter = Counter.remote()
    print("before:", await counter.add(1))

    try:
        await asyncdag.compile(lambda x: counter.add.bind(x), concurrency_group="nonexistent")
    except asyncdag.CompileError as error:
        print("CompileError:", error)

    async with asyncdag.compile(lambda x: counter.add.bind(x), concurrency_group="compute") as graph:
        print("after:", await graph.execute(1))


if __name__ == "__main__":
    asyncdag.run(main())
