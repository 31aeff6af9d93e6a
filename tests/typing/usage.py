"""What mypy and pyright must make of a user's code. It is checked, never run.

Each line with an ignore is a mistake that both must flag: they are told to report an ignore that is not needed.
"""

import contextlib
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass
from typing import Any, assert_type

import ray

import asyncdag


@dataclass
class Summary:
    words: list[str]
    count: int


class Model(asyncdag.Actor, concurrency_groups={"compute": 1}, max_restarts=3):
    def __init__(self, name: str, size: int = 1) -> None:
        self.name = name

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        yield

    @asyncdag.method
    async def split(self, text: str, *, limit: int = 10) -> list[str]:
        return text.split()[:limit]

    @asyncdag.method(concurrency_group="compute")
    async def summarise(self, words: list[str]) -> Summary:
        return Summary(words, len(await self.split(" ".join(words))))

    @asyncdag.method
    def size(self) -> int:
        return 1

    @asyncdag.method
    async def generate(self, prompt: str) -> AsyncIterator[str]:
        yield prompt

    @asyncdag.method(concurrency_group="compute")
    async def count(self, words: AsyncIterator[str]) -> int:
        return len([word async for word in words])

    @asyncdag.batch(max_size=8, max_wait=0.01)
    async def score(self, texts: list[str]) -> list[float]:
        return [1.0 for _ in texts]

    @asyncdag.batch(max_size=8, max_wait=0.01)
    def parse(self, texts: list[str]) -> list[int | Exception]:
        return [ValueError(text) for text in texts]

    @asyncdag.method(concurrency_group="compute")
    @asyncdag.batch(max_size=8, max_wait=0.01)
    async def outer(self, texts: list[str]) -> list[bytes]:
        return []

    @asyncdag.batch(max_size=8, max_wait=0.01)
    @asyncdag.method(concurrency_group="compute")
    async def inner(self, texts: list[str]) -> list[bytes]:
        return []

    async def bare(self, text: str) -> int:
        return 0


class Shouting(Model):
    @asyncdag.method
    async def split(self, text: str, *, limit: int = 10) -> list[str]:
        return await super().split(text.upper(), limit=limit)


async def starting() -> None:
    assert_type(Model.remote("small", size=2), Model)
    assert_type(Shouting.options(num_cpus=1).options(name="m").remote("small"), Shouting)
    assert_type(asyncdag.pool([Model.remote("small")]), Model)
    async with Model.remote("small") as model:
        assert_type(model, Model)
    Model.remote(1)  # type: ignore
    Model.remote()  # type: ignore
    Model.options(num_cpus=1).remote("small", size="2")  # type: ignore
    Model.options("small")  # type: ignore


async def calling(model: Model) -> None:
    assert_type(await model.split("a b", limit=1), list[str])
    assert_type(await model.summarise(["a"]), Summary)
    assert_type(await model.size(), int)
    assert_type(await model.bare("a"), int)
    assert_type(await model.split.options(concurrency_group="compute")("a"), list[str])
    assert_type(model.split.remote("a"), ray.ObjectRef[list[str]])
    assert_type(await model.split.remote("a"), list[str])
    assert_type(model.summarise.remote(model.split.remote("a")), ray.ObjectRef[Summary])
    assert_type(Model.remote(ray.put("small")), Model)
    assert_type(Model.options(num_cpus=1).remote("small", model.size.remote()), Model)
    await model.split(1)  # type: ignore
    await model.split("a", 1)  # type: ignore
    await model.summarise("a")  # type: ignore
    await model.split.remote(b"a")  # type: ignore
    await model.bare(1)  # type: ignore
    await model.missing()  # type: ignore
    model.split.options(group="compute")  # type: ignore


async def streams(model: Model) -> None:
    async with model.generate("a") as words:
        assert_type(await anext(words), str)
    async with asyncdag.compile(lambda: model.count.bind(model.generate.bind("a"))) as counting:
        assert_type(await counting.execute(), int)
        counting.stream()  # type: ignore

    def talk(prompt: str) -> AsyncIterator[str]:
        return model.generate.bind(prompt)

    graph = await asyncdag.compile(talk)
    async for word in graph.stream("a"):
        assert_type(word, str)
    graph.stream(1)  # type: ignore
    model.generate(1)  # type: ignore
    model.generate.remote("a")  # type: ignore
    await model.generate("a")  # type: ignore
    model.split.bind(model.generate.bind("a"))  # type: ignore


async def batches(model: Model) -> None:
    assert_type(await model.score("a"), float)
    assert_type(await model.score.remote("a"), float)
    assert_type(model.score.bind("a"), float)
    assert_type(await model.parse("a"), int)
    assert_type(await model.outer("a"), bytes)
    assert_type(await model.inner("a"), bytes)
    await model.score(["a"])  # type: ignore
    await model.outer(["a"])  # type: ignore
    await model.inner(["a"])  # type: ignore


async def graphs(model: Model) -> None:
    def pipeline(text: str, limit: int = 3) -> tuple[Summary, dict[str, int]]:
        words = model.split.bind(text, limit=limit)
        summary = model.summarise.options(after=words, copy=False).bind([words[0], "end"])
        model.summarise.bind(text)  # type: ignore
        model.split.bind(summary.count)  # type: ignore
        model.split.bind(summary.missing)  # type: ignore
        return summary, {"count": summary.count}

    async with asyncdag.compile(pipeline, retries=1, retry_on=OSError) as graph:
        assert_type(await graph.execute("a", limit=1), tuple[Summary, dict[str, int]])
        assert_type(await anext(graph.map(["a"])), tuple[Summary, dict[str, int]])
        assert_type(await anext(graph.map(["a"], return_exceptions=True)), tuple[Summary, dict[str, int]] | Exception)
        assert_type((await graph.statistics()).nodes["Model.split"].calls, int)
        await graph.execute(1)  # type: ignore
        await graph.execute("a", most=1)  # type: ignore
        graph.map([1])  # type: ignore
        await takes_any_graph(graph)
        await takes_a_counter(graph)  # type: ignore

    def count(text: str) -> int:
        return model.parse.bind(text)

    await takes_a_counter(await asyncdag.compile(count))


async def awaiting_graphs(model: Model) -> None:
    async def pipeline(text: str) -> list[Summary]:
        words = model.split.bind(text)
        assert_type(await asyncdag.resolve(words), list[str])
        assert_type(await asyncdag.resolve(model.summarise.bind(words).count), int)
        assert_type(await asyncdag.resolve([model.score.options(spread=True).bind(text)]), list[float])
        model.summarise.bind(await asyncdag.resolve(model.size.bind()))  # type: ignore
        return [model.summarise.bind(words)]

    async def answer(text: str) -> AsyncIterator[str]:
        async for word in model.generate.bind(text):
            assert_type(word, str)
            yield word

    async def choose(text: str) -> AsyncIterator[str]:
        return model.generate.bind(text)

    async with asyncdag.compile(pipeline, retries=1) as graph:
        assert_type(await graph.execute(text="a"), list[Summary])
        assert_type(await anext(graph.map(["a"])), list[Summary])
        await graph.execute(1)  # type: ignore
        graph.stream("a")  # type: ignore
    async with asyncdag.compile(answer) as answering, asyncdag.compile(choose) as choosing:
        assert_type(await anext(answering.stream("a")), str)
        assert_type(await anext(choosing.stream("a")), str)
        answering.stream(1)  # type: ignore


class Writer(asyncdag.Actor):
    @asyncdag.batch(max_size=8, max_wait=0.01)
    async def score(self, questions: list[str], lengths: list[int]) -> list[float]:
        return []

    @asyncdag.batch(max_size=8, max_wait=0.01)
    async def write(self, prompts: list[str]) -> AsyncIterator[list[str | type[StopAsyncIteration]]]:
        yield [StopAsyncIteration for _ in prompts]


class Reader(Model):
    @asyncdag.method
    def lines(self, text: str) -> Iterator[str]:
        yield from text.splitlines()

    @asyncdag.method(concurrency_group="compute")
    def sizes(self, text: str) -> Generator[int, None, None]:
        yield len(text)

    @asyncdag.method
    def longest(self, lines: Iterator[str]) -> str:
        return max(lines, key=len)

    @asyncdag.batch(max_size=8, max_wait=0.01)
    def spell(self, words: list[str]) -> Iterator[list[str]]:
        yield words

    @asyncdag.batch(max_size=8, max_wait=0.01)
    async def score(self, texts: list[str]) -> list[float]:
        return await Model.score(self, texts)

    async def on_self(self) -> None:
        assert_type(await self.score("a"), float)
        assert_type(await self.parse("a"), int)
        assert_type(await anext(self.spell("a")), str)
        assert_type(Reader.lines(self, "a"), Iterator[str])
        await self.score(["a"])  # type: ignore


async def plain_generators(reader: Reader) -> None:
    assert_type(await anext(reader.lines("a")), str)
    assert_type(await anext(reader.sizes.options(concurrency_group="compute")("a")), int)
    assert_type(reader.lines.bind("a"), AsyncIterator[str])
    assert_type(reader.count.bind(reader.lines.bind("a")), int)
    assert_type(reader.longest.bind(reader.lines.options(copy=False).bind("a")), str)
    reader.longest.bind(reader.lines.bind("a"))  # type: ignore
    reader.count.bind(reader.lines.options(copy=False).bind("a"))  # type: ignore
    reader.lines.remote("a")  # type: ignore
    await reader.lines("a")  # type: ignore


async def pools(model: Model, writer: Writer) -> None:
    models = asyncdag.pool([model])
    assert_type(await models.split.options(key=("user", 1))("a"), list[str])
    assert_type(await models.split.broadcast("a"), list[list[str]])
    await models.split.broadcast(1)  # type: ignore
    replicas = asyncdag.replicas(models)
    assert_type(list(replicas), list[Model])
    assert_type((await replicas.statistics())[0].handle, Model)
    await replicas.replace(lambda: Model.remote("v2"))
    await replicas.add(writer)  # type: ignore
    assert_type(await writer.score("a", 1), float)
    assert_type(await anext(writer.write("a")), str)
    await writer.score("a", "b")  # type: ignore


async def meshes() -> None:
    async with asyncdag.mesh(Model.options(max_restarts=1), 4, process_group="gloo").remote("small") as ranks:
        assert_type(await ranks.split("a"), list[Any])
        assert_type(await ranks[Model.split](asyncdag.scatter(["a", "b"])), list[list[str]])
        assert_type(await ranks[Model.size](), list[int])
        assert_type(ranks[Model.size].bind()[0], int)
        await ranks[Model.split](asyncdag.scatter([1, 2]))  # type: ignore
        await asyncdag.pool([ranks])[Model.size](1)  # type: ignore
    asyncdag.mesh(Model, 4).remote(1)  # type: ignore
    assert_type(asyncdag.current_mesh().rank, int)


async def takes_any_graph(graph: asyncdag.Graph) -> None:
    assert_type(await graph.execute(1, two=2), Any)
    async for _ in graph.stream(1):
        graph.map([1])


async def takes_a_counter(graph: asyncdag.Graph[[str], int]) -> None:
    assert_type(await graph.execute("a"), int)


async def plain_objects() -> None:
    model = Model("small")
    assert_type(model.name, str)
    assert_type(await model.split("a"), list[str])
    assert_type([word async for word in model.generate("a")], list[str])
    assert_type(Model.size(model), int)
    assert_type(await Model.score(model, ["a"]), list[float])
    await Model.score(model, "a")  # type: ignore


async def durable_runs() -> None:
    async def length(text: str) -> int:
        assert_type(await asyncdag.record(len, text), int)
        return len(await asyncdag.receive("note"))

    async with asyncdag.open_store("runs.db") as store, asyncdag.compile(length, store=store) as graph:
        run = await graph.start("one", "text")
        assert_type(await run.result(), int)
        assert_type(await graph.execute("text"), int)
        await graph.start("two", 2)  # type: ignore


async def keyed_actors(store: asyncdag.Store) -> None:
    class Cart(asyncdag.Actor):
        async def add(self, item: str) -> int:
            return len(item)

    async with asyncdag.keyed(Cart, store=store) as carts:
        assert_type(carts, asyncdag.KeyedActors[Cart])
        assert_type(await carts["ann"].add("tea"), int)
        await carts["ann"].add(1)  # type: ignore
