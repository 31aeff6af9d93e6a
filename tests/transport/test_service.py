"""Waiting on a loop for another thread's future."""

import asyncio
import concurrent.futures
import gc
import tracemalloc

from asyncdag._transport import service


async def test_cancelled_waits_leave_nothing_behind_and_the_others_are_woken():
    future = concurrent.futures.Future()
    patient = asyncio.gather(service.wait(future), service.wait(future))

    async def give_up(times):
        for _ in range(times):
            task = asyncio.create_task(service.wait(future))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        gc.collect()
        here = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, service.__file__)])
        return len(here.traces)

    tracemalloc.start()
    try:
        assert await give_up(500) < 50
    finally:
        tracemalloc.stop()
    await asyncio.to_thread(future.set_result, 7)
    assert await patient == [7, 7]
