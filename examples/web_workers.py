"""Several web workers that share one set of named actors.

ray start --head
RAY_ADDRESS=auto uvicorn examples.web_workers:app --workers 2
curl 'http://127.0.0.1:8000/?word=hello'
"""

import collections
import contextlib
import os

from fastapi import FastAPI, Request

import asyncdag

SHARDS = 2


class Counter(asyncdag.Actor, max_restarts=-1):
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()

    @asyncdag.method
    async def add(self, word: str) -> int:
        self.counts[word] += 1
        return self.counts[word]


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    asyncdag.init(namespace="web-workers")
    # The first worker to get here starts each actor, and the rest find it. Being detached, it outlives any one of them.
    shared = Counter.options(get_if_exists=True, lifetime="detached")
    counters = asyncdag.pool(shared.options(name=f"counter-{shard}").remote() for shard in range(SHARDS))
    graph = await asyncdag.compile(lambda word: counters.add.options(key=word).bind(word))
    yield {"graph": graph}
    await graph.aclose(drain=True)
    asyncdag.shutdown()


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def count(word: str, request: Request) -> dict[str, int]:
    return {"count": await request.state.graph.execute(word), "worker": os.getpid()}
