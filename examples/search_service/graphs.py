"""Starting the actors, and joining them into the service's graphs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np

import asyncdag

from .actors import Cache, Embedder, Generator, Index, Reranker
from .documents import Passage
from .logs import REQUEST_ID

CANDIDATES = 20
RETRIES = 2
DRAIN_SECONDS = 30


class Settings(NamedTuple):
    embedders: int
    rerankers: int
    reranker: str
    threads: int
    patience: float
    max_in_flight: int
    max_waiting: int


class Graphs(NamedTuple):
    answer: asyncdag.Graph
    search: asyncdag.Graph
    generate: asyncdag.Graph
    pools: dict[str, Any]
    roll: Callable[[], Awaitable[None]]


@contextlib.asynccontextmanager
async def open_graphs(passages: list[Passage], settings: Settings) -> AsyncIterator[Graphs]:
    def new_reranker() -> Reranker:
        return Reranker.remote(settings.threads, settings.reranker)

    asyncdag.propagate(REQUEST_ID)
    embedders = asyncdag.pool(Embedder.remote(settings.threads) for _ in range(settings.embedders))
    rerankers = asyncdag.pool(new_reranker() for _ in range(settings.rerankers))
    cache, generator = Cache.remote(), Generator.remote(settings.threads)

    texts = [passage.text for passage in passages]

    def indexing(text):
        return embedders.embed.bind(text)

    async with (
        asyncdag.compile(indexing, retries=RETRIES) as embedding,
        embedding.map(texts, concurrency=64 * settings.embedders, progress=True) as results,
    ):
        vectors = [vector async for vector in results]
    index = Index.remote(passages, np.stack(vectors))

    score = rerankers.score.options(spread=True)

    async def search(query: str, limit: int) -> dict[str, Any]:
        if (hits := await cache.lookup.bind(query, limit)) is not None:
            return {"cached": True, "reranked": True, "hits": hits}
        hits = await index.nearest.bind(embedders.embed.bind(query), CANDIDATES)
        try:
            async with asyncio.timeout(settings.patience):
                hits = await index.best.bind(hits, [score.bind((query, hit["text"])) for hit in hits], limit)
        except TimeoutError:  # the order of the embeddings is the next best thing
            return {"cached": False, "reranked": False, "hits": hits[:limit]}
        cache.store.bind(query, limit, hits)
        return {"cached": False, "reranked": True, "hits": hits}

    async def answer(question: str, limit: int, max_tokens: int) -> AsyncIterator[dict[str, Any] | str]:
        sources = await search(question, limit)
        yield sources
        passages = "\n\n".join(hit["text"] for hit in reversed(sources["hits"]))  # the best is nearest the question
        async for token in generator.generate.bind(f"{passages}\n\nQuestion: {question}\nAnswer:", max_tokens):
            yield token

    def generate(prompt, max_tokens):
        return generator.generate.bind(prompt, max_tokens)

    async def roll() -> None:
        await asyncdag.replicas(rerankers).replace(new_reranker)
        await cache.clear()  # it has the old model's order

    await rerankers.score.broadcast(("", ""))  # a graph that awaits waits for no actor, but the first request should
    limits = {"retries": RETRIES, "max_in_flight": settings.max_in_flight, "max_waiting": settings.max_waiting}
    graphs = [await asyncdag.compile(function, **limits) for function in (answer, search, generate)]
    try:
        yield Graphs(*graphs, {"embedders": embedders, "rerankers": rerankers}, roll)
    finally:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await asyncio.gather(*[graph.aclose(drain=True) for graph in graphs])
