import asyncio
import logging
import threading
import time

import pytest

import asyncdag


class Sleeper(asyncdag.Actor, concurrency_groups={"own": 1}):
    def __init__(self):
        self.warnings = []
        self.warned = threading.Event()
        self.handler = logging.Handler()
        self.handler.emit = lambda record: (self.warnings.append(record.getMessage()), self.warned.set())
        logging.getLogger("asyncdag").addHandler(self.handler)

    def block(self):
        self.warned.wait(60)
        time.sleep(0.6)  # long enough for the watch to look twice more

    @asyncdag.method(concurrency_group="own")
    def block_its_own_loop(self):
        time.sleep(1.5)

    async def work_in_steps(self):
        for _ in range(15):
            time.sleep(0.1)
            await asyncio.sleep(0)

    async def report(self):
        logging.getLogger("asyncdag").removeHandler(self.handler)
        return self.warnings


async def test_only_a_node_that_blocks_a_default_loop_is_warned_of_and_only_once():
    async with Sleeper.remote() as sleeper, asyncdag.compile(lambda: sleeper.block.bind()) as graph:
        await asyncio.gather(sleeper.block_its_own_loop(), sleeper.work_in_steps())
        await graph.execute()
        (warning,) = await sleeper.report()
    assert warning.startswith("Sleeper.block has blocked")
    assert "concurrency_group" in warning and "to_thread" in warning


async def test_print_and_logging_in_a_node_reach_the_driver(backend, a, key, capfd):
    if backend == "local":
        pytest.skip("has no meaning on the local backend")
    await a.apply(lambda: (print(f"printed {key}", flush=True), logging.getLogger("app").warning("logged %s", key)))
    seen = ""
    while f"printed {key}" not in seen or f"logged {key}" not in seen:
        await asyncio.sleep(0.05)  # Ray forwards logs by polling, and tells no one
        seen += "".join(capfd.readouterr())
    assert "(Worker pid=" in seen
