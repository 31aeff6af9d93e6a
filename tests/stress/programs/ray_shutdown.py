"""Shuts Ray down under a call that waits for its guard, and one that is running."""

import asyncio
import sys

import ray

import asyncdag


class Latch:
    def poke(self):
        pass

    @asyncdag.when(lambda self: False)
    def wait(self):
        pass


class Sleeper:
    async def wait(self):
        await asyncio.Event().wait()


async def main(thread):
    async with asyncdag.open_state() as state:
        latch, sleeper = await state.create("latch", Latch), await state.create("sleeper", Sleeper)
        calls = [asyncio.create_task(latch.wait()), asyncio.create_task(sleeper.wait())]
        for _ in range(2):
            await latch.poke()
        if thread == "loop":
            ray.shutdown()
        else:
            await asyncio.to_thread(ray.shutdown)
        print("shut down")
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            print("failed" if isinstance(outcome, asyncdag.Error) else repr(outcome))


ray.init(log_to_driver=False)
asyncio.run(main(sys.argv[1]))
