"""Ray can start two threads for one concurrency group's loop, and none for another's."""

import asyncio
import contextlib
import threading

import uvloop

from asyncdag._backends.ray.group_loops import run_forgotten_loops


def test_a_loop_whose_thread_ran_another_loop_is_given_a_thread():
    forgotten, shared = loops = uvloop.new_event_loop(), uvloop.new_event_loop()

    def run_shared():
        with contextlib.suppress(RuntimeError):
            shared.run_forever()

    threads = [threading.Thread(target=run_shared, name=f"group {number}", daemon=True) for number in range(2)]
    for thread in threads:
        thread.start()
    run_forgotten_loops(list(zip(loops, threads, strict=True)))

    async def this_thread():
        return threading.current_thread()

    runners = [asyncio.run_coroutine_threadsafe(this_thread(), loop).result(10) for loop in (forgotten, shared)]
    assert runners[0] not in threads and runners[1] in threads
    for loop, runner in zip(loops, runners, strict=True):
        loop.call_soon_threadsafe(loop.stop)
        runner.join()
        loop.close()
