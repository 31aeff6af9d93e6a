"""Initialises Ray itself, at the given address, before asyncdag."""

import sys

import ray

import asyncdag


class Echo(asyncdag.Actor):
    async def echo(self, value):
        return value


async def main():
    echo = Echo.options(name="echo").remote()
    assert asyncdag.get_actor("echo", namespace="mine") == echo
    return await echo.echo("answered")


ray.init(address=sys.argv[1], namespace="mine")
ref = ray.put("kept")
print(asyncdag.run(main()))
print(ray.get(ref), ray.get_runtime_context().namespace)

asyncdag.init()
ray.shutdown()  # behind asyncdag's back
asyncdag.shutdown()
assert not ray.is_initialized()
