"""One graph in a Ray Serve deployment with two replicas. Each replica's copy talks to the same actors itself."""

import argparse
import asyncio
import collections
import contextlib

from ray import serve
from starlette.requests import Request

import asyncdag


class Tokenizer(asyncdag.Actor):
    async def split(self, text: str) -> list[str]:
        return text.lower().split()


class Tally(asyncdag.Actor):
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()

    async def add(self, words: list[str]) -> dict[str, int]:
        self.counts.update(words)
        return {word: self.counts[word] for word in words}


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0})
class WordCounts:
    def __init__(self, graph: asyncdag.Graph) -> None:
        self.graph = graph

    async def __call__(self, request: Request) -> dict[str, object]:
        counts = await self.graph.execute(request.query_params.get("text", ""))
        return {"replica": serve.get_replica_context().replica_id.unique_id, "counts": counts}


async def main(port: int) -> None:
    tokenizer, tally = Tokenizer.remote(), Tally.remote()

    async with asyncdag.compile(lambda text: tally.add.bind(tokenizer.split.bind(text))) as graph:
        try:
            await asyncio.to_thread(serve.start, http_options={"host": "127.0.0.1", "port": port})
            await asyncio.to_thread(serve.run, WordCounts.bind(graph))
            print(f"Try: curl 'http://127.0.0.1:{port}/?text=hello+world'", flush=True)
            await asyncio.Event().wait()  # until Ctrl-C
        finally:
            await serve.shutdown_async()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    asyncdag.init()  # before any use of Ray, which would otherwise start itself and listen beyond loopback
    with contextlib.suppress(KeyboardInterrupt):
        asyncdag.run(main(options.port))
