"""Ray Serve handles with `serve.batch`: no HTTP proxy, no access log, and room for every client."""

import asyncio
import contextlib
import tempfile

import ray
from ray import serve

from benchmarks.contenders.on_ray import OnRay
from benchmarks.pool_workloads import (
    COLD_STARTS,
    POOL_SIZE,
    Latecomer,
    Sleeper,
    time_burst,
    time_cold_starts,
    time_varied,
)
from benchmarks.workloads import (
    BATCH_SIZE,
    BATCH_WAIT,
    CLIENTS,
    REPLICAS,
    UNEVEN,
    WIDTH,
    AsyncNodes,
    Embedder,
    Uneven,
    sample_latencies,
    time_branching,
    time_embedding,
    time_processes,
)


@serve.deployment(max_ongoing_requests=4 * CLIENTS, logging_config={"enable_access_log": False})
class Model:
    def __init__(self):
        self.embedder = Embedder()

    @serve.batch(max_batch_size=BATCH_SIZE, batch_wait_timeout_s=BATCH_WAIT)
    async def __call__(self, texts):
        return await asyncio.to_thread(self.embedder, texts)  # The loop fills the next batch meanwhile.


@serve.deployment(
    max_ongoing_requests=WIDTH * CLIENTS, logging_config={"enable_access_log": False}, ray_actor_options={"num_cpus": 0}
)
class Stage(AsyncNodes):
    pass


@ray.remote(num_cpus=0)
class Client:
    def __init__(self, handle):
        self.work = handle.work

    async def sample(self, seconds):
        return await sample_latencies(self.work.remote, seconds)


def one_at_a_time(cls, **options):
    quiet = {"logging_config": {"enable_access_log": False}, "ray_actor_options": {"num_cpus": 0}}
    return serve.deployment(cls, max_ongoing_requests=1, **quiet, **options)


@contextlib.asynccontextmanager
async def serving(*applications, wait=True):
    """Run Serve with these applications, and give their handles."""
    targets = [serve.RunTarget(one, name=f"app-{i}", route_prefix=None) for i, one in enumerate(applications)]
    serve.start(proxy_location="Disabled")
    try:
        yield await asyncio.to_thread(serve.run_many, targets, wait_for_applications_running=wait)
    finally:
        await serve.shutdown_async()


class Serve(OnRay):
    async def burst(self):
        with tempfile.TemporaryDirectory() as folder:
            async with serving(one_at_a_time(Latecomer, num_replicas=POOL_SIZE).bind(folder), wait=False) as [handle]:
                return await time_burst(handle.wait.remote, folder)

    async def varied(self, method):
        async with serving(one_at_a_time(Sleeper, num_replicas=POOL_SIZE).bind()) as [handle]:
            return await time_varied(getattr(handle, method).remote)

    async def from_zero(self):
        scaling = {"min_replicas": 0, "max_replicas": 1, "target_ongoing_requests": 1, "upscale_delay_s": 0}
        deployment = one_at_a_time(Sleeper, autoscaling_config=scaling)
        async with serving(*[deployment.bind() for _ in range(COLD_STARTS)]) as handles:
            return await time_cold_starts([handle.wait.remote for handle in handles])

    async def uneven(self):
        options = {"logging_config": {"enable_access_log": False}, "ray_actor_options": {"num_cpus": 0}}
        deployment = serve.deployment(Uneven, num_replicas=UNEVEN["replicas"], **options)
        serve.start(proxy_location="Disabled")
        try:
            with tempfile.TemporaryDirectory() as folder:
                handle = await asyncio.to_thread(serve.run, deployment.bind(folder), route_prefix=None)
                clients = [Client.remote(handle) for _ in range(UNEVEN["processes"])]
                return await time_processes([client.sample.remote for client in clients])
        finally:
            await serve.shutdown_async()

    async def branching(self, callers):
        async def call(record):
            if not await head.is_known.remote(record):
                return await head.total.remote(*[pool.score.remote(record, index) for index in range(WIDTH)])

        serve.start(proxy_location="Disabled")
        try:
            head, pool = [
                await asyncio.to_thread(
                    serve.run, Stage.options(num_replicas=count).bind(), name=name, route_prefix=None
                )
                for name, count in (("head", 1), ("pool", REPLICAS))
            ]
            return await time_branching(call, callers)
        finally:
            await serve.shutdown_async()

    async def embed(self):
        serve.start(proxy_location="Disabled")
        try:
            handle = await asyncio.to_thread(serve.run, Model.bind(), route_prefix=None)
            return await time_embedding(handle.remote)
        finally:
            await serve.shutdown_async()
