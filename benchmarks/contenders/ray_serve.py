"""Ray Serve handles with `serve.batch`: no HTTP proxy, no access log, and room for every client."""

import asyncio

from ray import serve

from benchmarks.contenders.on_ray import OnRay
from benchmarks.workloads import BATCH_SIZE, BATCH_WAIT, CLIENTS, Embedder, time_embedding


@serve.deployment(max_ongoing_requests=4 * CLIENTS, logging_config={"enable_access_log": False})
class Model:
    def __init__(self):
        self.embedder = Embedder()

    @serve.batch(max_batch_size=BATCH_SIZE, batch_wait_timeout_s=BATCH_WAIT)
    async def __call__(self, texts):
        return await asyncio.to_thread(self.embedder, texts)  # The loop fills the next batch meanwhile.


class Serve(OnRay):
    async def embed(self):
        serve.start(proxy_location="Disabled")
        try:
            handle = await asyncio.to_thread(serve.run, Model.bind(), route_prefix=None)
            return await time_embedding(handle.remote)
        finally:
            await serve.shutdown_async()
