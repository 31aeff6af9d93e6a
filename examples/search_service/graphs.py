"""Starting the actors, and joining them into the service's graphs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import numpy as np
from tqdm.asyncio import tqdm

import asyncdag

from .actors import Cache, Embedder, Generator, Index, Reranker
from .documents import Passage
from .logs import REQUEST_ID

CANDIDATES = 20
RETRIES = 2


class Graphs(NamedTuple):
    answer: asyncdag.Graph
    search: asyncdag.Graph
    generate: asyncdag.Graph


@contextlib.asynccontextmanager
async def open_graphs(
    passages: list[Passage], embedding_replicas: int, reranking_replicas: int, threads: int, patience: float
) -> AsyncIterator[Graphs]:
    asyncdag.propagate(REQUEST_ID)
    embedders = asyncdag.pool(Embedder.remote(threads) for _ in range(embedding_replicas))
    rerankers = asyncdag.pool(Reranker.remote(threads) for _ in range(reranking_replicas))
    cache, generator = Cache.remote(), Generator.remote(threads)

    async with (
        asyncdag.compile(lambda text: embedders.embed.bind(text), retries=RETRIES) as embedding,
        embedding.map((passage.text for passage in passages), concurrency=64 * embedding_replicas) as results,
    ):
        vectors = [vector async for vector in tqdm(results, desc="Indexing", total=len(passages), unit="passage")]
    index = Index.remote(passages, np.stack(vectors))

    score = rerankers.score.options(spread=True)

    async def search(query: str, limit: int) -> dict[str, Any]:
        if (hits := await cache.lookup.bind(query, limit)) is not None:
            return {"cached": True, "reranked": True, "hits": hits}
        hits = await index.nearest.bind(embedders.embed.bind(query), CANDIDATES)
        try:
            async with asyncio.timeout(patience):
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

    async with (
        asyncdag.compile(answer, retries=RETRIES) as answering,
        asyncdag.compile(search, retries=RETRIES) as searching,
        asyncdag.compile(lambda prompt, count: generator.generate.bind(prompt, count), retries=RETRIES) as generating,
        # A graph that awaits waits for no actor, but the first request should find the rerankers ready.
        asyncdag.compile(lambda pair: rerankers.score.bind(pair)),
    ):
        yield Graphs(answering, searching, generating)
