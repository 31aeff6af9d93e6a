"""A repair for a race in Ray, which can leave the event loop of a concurrency group without a thread.

Ray starts a thread for each group in a `for` loop, and each thread reads that loop's variable only once it runs. On a
busy machine a thread can be late enough to read the next group's event loop. Two threads then try to run one event
loop, and the second dies. The first group's event loop never runs, so its calls would wait for ever.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Sequence

_POLL_SECONDS = 0.001


def run_forgotten_loops(groups: Sequence[tuple[asyncio.AbstractEventLoop, threading.Thread]]) -> None:
    """Wait until each of Ray's threads runs an event loop or has died. Then start the event loops that none runs."""
    while sum(loop.is_running() for loop, _ in groups) < sum(thread.is_alive() for _, thread in groups):
        time.sleep(_POLL_SECONDS)
    for loop, thread in groups:
        if not loop.is_running():
            threading.Thread(target=loop.run_forever, name=thread.name, daemon=True).start()
