"""What blocks one call must not hold up the thread that keeps links alive, or unrelated work."""

import asyncio
import contextlib
import pathlib
import threading

import psutil
import pytest
import ray
from backends.watching import is_alive, until
from chaos.probes import state_actor
from cluster.nodes import address_of
from ray.dag import InputNode
from sessions import backend_fixture
from support import Counter, Worker, start

import asyncdag
from asyncdag._transport import service

backend = backend_fixture("ray", scope="module", num_cpus=4, log_to_driver=False)


@contextlib.contextmanager
def paused_gcs():
    (gcs,) = [child for child in psutil.Process().children() if child.name() == "gcs_server"]
    gcs.suspend()
    try:
        yield
    finally:
        gcs.resume()


async def send_a_reference(victim, reference):
    assert await victim.apply(len, [reference]) == 1


async def use_shared_state(victim, reference):
    async with asyncdag.open_state() as state:
        assert await (await state.create("counter", Counter)).add() == 1


async def stop(victim, reference):
    await asyncdag.stop(victim)


@pytest.mark.parametrize("needs_the_gcs", [send_a_reference, use_shared_state, stop])
async def test_unrelated_work_goes_on_while_the_gcs_is_paused(needs_the_gcs):
    victim = type(f"Victim_{needs_the_gcs.__name__}", (Worker,), {}).remote()  # a class that Ray has yet to load
    async with (
        Worker.remote() as bystander,
        asyncdag.compile(lambda x: bystander.add.bind(x), sequential=True) as sequential,
    ):
        reference = ray.put(await victim.echo(1))
        with paused_gcs():
            stuck = start(needs_the_gcs(victim, reference))
            async with asyncio.timeout(20):
                for number in range(500):
                    assert await sequential.execute(number) == number + 1
                    await service.checkpoint()
                assert await bystander.echo.options(concurrency_group="wide")("on a new link") == "on a new link"
        await stuck


def thread_name():
    return threading.current_thread().name


class Spy:
    """Turns into the name of the thread that unpickles it."""

    def __reduce__(self):
        return thread_name, ()


async def test_a_sequential_graph_of_plain_ray_actors_unpickles_nothing_on_the_service_thread():
    @ray.remote(num_cpus=0)
    class Plain:
        def echo(self, value):
            return value

    plain = Plain.remote()
    with InputNode() as value:
        dag = plain.echo.bind(value)
    async with asyncdag.compile(dag, sequential=True) as graph:
        assert await graph.execute(Spy()) == service.Guest.name


async def test_a_ray_task_that_used_shared_state_leaves_no_state_actor():
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])}})
    def task():
        async def count():
            async with asyncdag.open_state() as state:
                result = await (await state.create("counter", Counter)).add()
                # Find the process while the scope is open, because an idle state actor may end at any time.
                return result, psutil.Process((await address_of(state_actor(service.PROCESS))).pid)

        async def main():
            first, process = await count()
            await until(lambda: not is_alive(process))
            second, process = await count()
            return [first, second], process.pid

        return asyncio.run(main())

    results, pid = await task.remote()
    assert results == [1, 1]
    await until(lambda: not psutil.pid_exists(pid))
