"""asyncdag's pools, shedding and metrics."""

import asyncio
import statistics
import tempfile
from time import perf_counter

import asyncdag
from benchmarks.contenders.on_ray import placed
from benchmarks.measure import check, growth_since, resident_sizes
from benchmarks.workloads import NAP, UNEVEN, Uneven, sample_latencies, time_processes

PLACES = 10
TICK = 0.001


class Replica(Uneven, asyncdag.Actor):
    pass


class Client(asyncdag.Actor):
    def __init__(self, pool):
        self.pool = pool

    async def sample(self, seconds):
        return await sample_latencies(self.pool.work, seconds)


class Service:
    """Rows of the asyncdag contender."""

    async def uneven(self):
        with tempfile.TemporaryDirectory() as folder:
            replicas = [Replica.options(**placed()).remote(folder) for _ in range(UNEVEN["replicas"])]
            async with asyncdag.pool(replicas) as pool:
                await pool.work.broadcast(0)
                clients = [Client.options(**placed()).remote(pool) for _ in range(UNEVEN["processes"])]
                async with asyncdag.pool(clients):
                    return await time_processes([client.sample for client in clients])

    async def offered(self, times, seconds):
        """Requests come at so many times the graph's capacity, served or not. Times are of refusals."""
        [stage] = await self.stages(1)
        served, refusals, tasks, before = 0, [0.0] * 10_000, set(), None

        async def request(i):
            nonlocal served
            began = perf_counter()
            try:
                check(await graph.execute(i), i + 1)
                served += 1
            except asyncdag.OverloadedError:
                refusals[i % len(refusals)] = perf_counter() - began

        async with asyncdag.compile(lambda x: stage.nap.bind(x), max_in_flight=PLACES, max_waiting=PLACES) as graph:
            start, sent = perf_counter(), 0
            while (elapsed := perf_counter() - start) < seconds:
                while sent < elapsed * times * PLACES / NAP:
                    tasks.add(task := asyncio.create_task(request(sent)))
                    task.add_done_callback(tasks.discard)
                    sent += 1
                if before is None and elapsed > seconds / 4:
                    before = resident_sizes()
                await asyncio.sleep(TICK)
            figures = {"rate": served / elapsed} | growth_since(before)
            await asyncio.gather(*tasks)
        if len(refused := [refusal for refusal in refusals if refusal]) > 100:
            figures |= {"median": statistics.median(refused), "p99": statistics.quantiles(refused, n=100)[-1]}
        return figures
