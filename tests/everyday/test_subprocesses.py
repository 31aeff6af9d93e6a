"""Programs that a method, or a caller, starts."""

import asyncio
import os
import pathlib
import socket
import subprocess
import sys

import anyio
import psutil
import pytest
import uvloop
from shared_memory import filled, home, needed

WAYS = {
    "exec": lambda: asyncio.create_subprocess_exec("echo", "hi", stdout=subprocess.PIPE),
    "shell": lambda: asyncio.create_subprocess_shell("echo hi", stdout=subprocess.PIPE),
}


async def echo_many(way):
    async def echo():
        if way == "anyio":
            return (await anyio.run_process(["echo", "hi"])).stdout
        return (await (await WAYS[way]()).communicate())[0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # The GIL then changes hands in the middle of most spawns.
    try:
        return {await echo() for _ in range(20)}
    finally:
        sys.setswitchinterval(max(interval, 0.005))


@pytest.mark.parametrize("way", [*WAYS, "anyio"])
def test_several_loops_start_subprocesses_at_the_same_time(worker, way):
    async def main():
        await worker.echo()
        calls = [worker.apply.options(concurrency_group=group)(echo_many, way) for group in (None, "compute", "pair")]
        return await asyncio.gather(*calls, echo_many(way))  # The local backend's loops share this one's process.

    assert uvloop.run(main()) == [{b"hi\n"}] * 4


async def test_a_spawn_that_fails_or_is_cancelled_holds_up_no_other_loop(worker):
    async def fail_and_cancel():
        with pytest.raises(FileNotFoundError):
            await asyncio.create_subprocess_exec("/no/such/program")
        task = asyncio.create_task(asyncio.create_subprocess_exec("sleep", "60"))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert await worker.apply(fail_and_cancel)
    assert await worker.apply.options(concurrency_group="compute")(echo_many, "exec") == {b"hi\n"}


def inherited(array):
    """Return the sockets and the anonymous files of a program that is started as `os.system` would start it."""
    assert home(array) is not None
    with subprocess.Popen(["cat"], close_fds=False, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"!")
        child.stdout.read(1)  # The program is running, so its `exec` is over.
        targets = [os.readlink(link) for link in pathlib.Path(f"/proc/{child.pid}/fd").iterdir()]
        sockets = [one for one in psutil.Process(child.pid).net_connections("all") if one.fd > 2]
    # Ray's workers may hold a TCP connection that is Ray's own. On one machine, ours are Unix sockets and listeners.
    ours = [one for one in sockets if one.family == socket.AF_UNIX or one.status == psutil.CONN_LISTEN]
    return ours + [target for target in targets if "memfd:" in target]


@needed
async def test_a_program_inherits_no_socket_and_no_segment_from_an_actor_or_from_a_caller(worker):
    assert await worker.apply(inherited, filled(1)) == []
    assert inherited(await worker.echo(filled(1))) == []


@needed
async def test_a_program_that_anyio_starts_leaves_an_array_free_to_be_passed_on(worker):
    async def start_a_program(array):
        await anyio.run_process(["true"])
        return home(array), array

    segment, array = await worker.apply(start_a_program, filled(1))
    assert segment is not None and home(array) == segment
