"""An actor that can end in each of the ways that actors do."""

import asyncio
import contextlib
import os

import ray
from support import Boom, Worker

from asyncdag._transport import service


class Victim(Worker):
    def __init__(self, name="victim", poison=None):
        """Refuse to start if the file `poison` exists."""
        if poison is not None and poison.exists():
            raise Boom("poisoned")
        super().__init__(name)

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        async def crash_when_told():
            await asyncio.wrap_future(self.board.gate(("lifespan", group)))
            raise Boom("in the background")

        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(crash_when_told())
            yield
            watcher.cancel()

    def exit_process(self, *after):
        os._exit(1)

    def exit_actor(self, *after):
        ray.actor.exit_actor()

    def process(self):
        return service.PROCESS
