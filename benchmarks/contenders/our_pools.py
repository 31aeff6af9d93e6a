"""asyncdag's pools as they grow, move waiting work, and start from zero."""

import asyncio
import contextlib
import tempfile

import asyncdag
from benchmarks.contenders.on_ray import placed
from benchmarks.pool_workloads import (
    COLD_STARTS,
    POOL_SIZE,
    Latecomer,
    Sleeper,
    time_burst,
    time_cold_starts,
    time_varied,
    until,
)


class Single(Sleeper, asyncdag.Actor, max_concurrency=1):
    pass


class Late(Latecomer, asyncdag.Actor, max_concurrency=1):
    pass


class Pools:
    """Rows of the asyncdag contender."""

    async def burst(self):
        late = Late.options(**placed())
        with tempfile.TemporaryDirectory() as folder:
            async with asyncdag.pool([late.remote(folder)]) as pool:
                await pool.wait(0)
                others = [late.remote(folder) for _ in range(POOL_SIZE - 1)]
                add = asyncdag.replicas(pool).add
                return await time_burst(pool.wait, folder, lambda: asyncio.gather(*map(add, others)))

    async def varied(self, method):
        async with asyncdag.pool(Single.options(**placed()).remote() for _ in range(POOL_SIZE)) as pool:
            await pool.wait.broadcast(0)
            return await time_varied(getattr(pool, method))

    async def from_zero(self):
        factory = Single.options(**placed()).remote
        async with contextlib.AsyncExitStack() as stack:
            pools = [await stack.enter_async_context(asyncdag.pool([factory()])) for _ in range(COLD_STARTS)]
            await asyncio.gather(*[pool.wait(0) for pool in pools])
            for pool in pools:
                scaling = asyncdag.replicas(pool).autoscale(factory, minimum=0, maximum=1, target_in_flight=1)
                await stack.enter_async_context(scaling)
            await until(lambda: not any(len(asyncdag.replicas(pool)) for pool in pools))
            return await time_cold_starts([pool.wait for pool in pools])

    async def one_actor(self):
        async def start_and_call(seconds):
            stack.push_async_callback(asyncdag.stop, actor := factory())
            return await actor.wait(seconds)

        factory = Single.options(**placed()).remote
        async with contextlib.AsyncExitStack() as stack:
            # These use up the workers that Ray has started in advance, as the first replicas of `from_zero` do.
            await asyncio.gather(*[start_and_call(0) for _ in range(COLD_STARTS)])
            return await time_cold_starts([start_and_call] * COLD_STARTS)
