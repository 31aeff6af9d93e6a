"""Starts Ray from a thread that exits, ends it while a forked child lives, and starts it again."""

import asyncio
import multiprocessing
import threading
import warnings

import psutil
import ray

import asyncdag


class Echo(asyncdag.Actor):
    async def echo(self, value):
        return value


thread = threading.Thread(target=asyncdag.init, kwargs={"num_cpus": 1})
thread.start()
thread.join()
old = Echo.remote()
print(asyncdag.run(old.echo("after the thread")))
assert ray.is_initialized(), "run ended a Ray that it had not started"

# Like a worker of a process pool, this holds a copy of each of our descriptors.
forking = multiprocessing.get_context("fork")
child = forking.Process(target=threading.Event().wait, daemon=True)
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    child.start()
asyncdag.shutdown()
assert not ray.is_initialized()
assert [process.pid for process in psutil.Process().children()] == [child.pid]
child.kill()


def check_old_is_dead():
    for call in (lambda: asyncio.run(old.echo("too late")), lambda: old.echo.remote("too late")):
        try:
            call()
        except (asyncdag.Error, RuntimeError) as error:
            assert "shut down" in str(error) or "it was stopped" in str(error), error
        else:
            raise AssertionError("an actor answered after shutdown")
    asyncdag.kill(old)


check_old_is_dead()
assert not ray.is_initialized(), "a stale handle started Ray"

asyncdag.init(num_cpus=2, namespace="second")
assert ray.get_runtime_context().namespace == "second"
print(asyncio.run(Echo.remote().echo("after shutdown")))
check_old_is_dead()
