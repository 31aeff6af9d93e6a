"""Two actors and one graph: each text goes from the tokenizer straight to the model."""

import asyncio

import asyncdag


class Tokenizer(asyncdag.Actor):
    @asyncdag.method
    async def split(self, text: str) -> list[str]:
        return text.lower().split()


class Model(asyncdag.Actor, concurrency_groups={"compute": 1}, max_restarts=3):
    def __init__(self, vocabulary: list[str]) -> None:
        self.vocabulary = vocabulary

    @asyncdag.method(concurrency_group="compute")
    async def embed(self, tokens: list[str]) -> list[int]:
        return [tokens.count(word) for word in self.vocabulary]


async def main() -> None:
    tokenizer, model = Tokenizer.remote(), Model.remote(["hello", "async", "world"])

    def pipeline(text: str) -> list[int]:
        return model.embed.bind(tokenizer.split.bind(text))

    async with asyncdag.compile(pipeline) as graph:
        print(await graph.execute("Hello world"))  # [1, 0, 1]
        print(await asyncio.gather(graph.execute("hello hello"), graph.execute("async world")))


if __name__ == "__main__":
    asyncdag.run(main())
