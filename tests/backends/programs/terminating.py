"""Handles SIGTERM itself, as a web server does, and finishes its work before it ends."""

import asyncio
import os
import signal

import asyncdag


class Echo(asyncdag.Actor):
    async def echo(self, value):
        return value


async def main():
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    asyncdag.init(num_cpus=1)
    os.kill(os.getpid(), signal.SIGTERM)
    await terminated.wait()
    print(await Echo.remote().echo("drained"))


asyncio.run(main())
