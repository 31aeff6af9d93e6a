"""Work on the library's own threads."""

import asyncio
import threading

from asyncdag._transport import service


def test_work_that_is_cancelled_before_it_begins_still_cleans_up():
    cancelled, cleaned = threading.Event(), threading.Event()
    requests = []

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            requests.append(asyncio.current_task().cancelling())
            cleaned.set()

    service.post(service.loop(), cancelled.wait)  # holds the loop, so that it finds the work already cancelled
    try:
        assert service.spawn(work()).cancel()
    finally:
        cancelled.set()
    assert cleaned.wait(10)
    assert requests == [1]
