"""Starting the actors, and joining them into the service's two graphs."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np
from tqdm.asyncio import tqdm

import asyncdag

from .actors import Cache, Embedder, Generator, Index, Reranker
from .documents import Passage
from .logs import REQUEST_ID

CANDIDATES = 20
RETRIES = 2


class Graphs(NamedTuple):
    search: asyncdag.Graph
    generate: asyncdag.Graph


@contextlib.asynccontextmanager
async def open_graphs(passages: list[Passage], replicas: int, threads: int) -> AsyncIterator[Graphs]:
    asyncdag.propagate(REQUEST_ID)
    embedders = asyncdag.pool(Embedder.remote(threads) for _ in range(replicas))
    cache, reranker, generator = Cache.remote(), Reranker.remote(threads), Generator.remote(threads)

    async with (
        asyncdag.compile(lambda text: embedders.embed.bind(text), retries=RETRIES) as embedding,
        embedding.map((passage.text for passage in passages), concurrency=64 * replicas) as results,
    ):
        vectors = [vector async for vector in tqdm(results, desc="Indexing", total=len(passages), unit="passage")]
    index = Index.remote(passages, np.stack(vectors))

    def search(query, limit):
        vector = embedders.embed.bind(cache.check.bind(query, limit))
        hits = reranker.rerank.bind(query, index.nearest.bind(vector, CANDIDATES), limit)
        return cache.store.bind(query, limit, hits)

    def generate(prompt, max_tokens):
        return generator.generate.bind(prompt, max_tokens)

    async with (
        asyncdag.compile(search, retries=RETRIES) as searching,
        asyncdag.compile(generate, retries=RETRIES) as generating,
    ):
        yield Graphs(searching, generating)
