"""A task that is cancelled before its first step runs none of its code, and yet nobody is left waiting for it.

That is what `for task in asyncio.all_tasks(): task.cancel()` does to a task that has only just been created.
"""

import asyncio
import contextlib

import pytest
from support import Worker, collect

import asyncdag
from asyncdag._api import health
from asyncdag._backends.ray.callers import Callers

from .gauges import soon


def cancel_new_task(name, ordinal=1):
    """Cancel one of the running loop's next tasks as it is created, given its coroutine's qualified name."""
    left, loop = iter(range(ordinal - 1)), asyncio.get_running_loop()

    def factory(loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        if getattr(coroutine, "__qualname__", None) == name and next(left, None) is None:
            loop.set_task_factory(None)
            task.cancel()
        return task

    loop.set_task_factory(factory)


@contextlib.asynccontextmanager
async def echoes(a):
    async with asyncdag.compile(lambda value: a.echo.bind(value)) as graph:
        yield graph


async def test_a_map_whose_feeder_is_cancelled_raises(a):
    async with echoes(a) as graph:
        cancel_new_task("Mapper._feed")
        with pytest.raises(asyncio.CancelledError):
            await soon(collect(graph.map(range(3))))
        assert await soon(collect(graph.map(range(3)))) == [0, 1, 2]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_a_map_whose_execution_is_cancelled_raises_after_the_earlier_results(a, ordered, return_exceptions):
    async def read(results):
        async for result in results:
            seen.append(result)

    seen = []
    async with echoes(a) as graph:
        cancel_new_task("Mapper._run", 2)
        with pytest.raises(asyncio.CancelledError):
            await soon(read(graph.map(range(3), concurrency=1, ordered=ordered, return_exceptions=return_exceptions)))
    assert seen == [0]


async def test_an_actor_whose_lifespan_is_cancelled_fails_to_start():
    class Tidy(Worker):
        def __init__(self):
            cancel_new_task("ActorProcess._live")

    with pytest.raises(asyncdag.ActorDiedError):
        await soon(Tidy.remote().echo())


async def test_an_actor_that_stops_itself_and_cancels_every_task_stops(board):
    class Quitter(asyncdag.Actor):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            yield
            board.note("lifespan", "left")

        async def quit(self):
            cancel_new_task("_send_earlier_calls")
            await asyncdag.stop(asyncdag.current().actor)

    quitter = Quitter.remote()
    await quitter.quit()
    await soon(asyncio.wrap_future(board.signal("lifespan", "left")))


class Spoiler:
    """A remote object that cancels the task of its next `async def` call."""

    def arm(self):
        loop = asyncio.get_running_loop()

        def watch():
            if new := [task for task in asyncio.all_tasks() if task.get_name().endswith(".work")]:
                new[0].cancel()
            else:
                loop.call_soon(watch)

        watch()

    async def work(self):
        return "done"


async def test_a_call_to_a_remote_object_whose_task_is_cancelled_raises():
    async with asyncdag.open_state() as state:
        spoiler = await state.create("spoiler", Spoiler)
        await spoiler.arm()
        with pytest.raises(asyncdag.Error, match="CancelledError"):
            await soon(spoiler.work())
        assert await soon(spoiler.work()) == "done"


async def test_a_replica_whose_health_check_is_cancelled_is_checked_again(a, monkeypatch):
    monkeypatch.setattr(health, "_CHECK_SECONDS", 0.01)
    checked, replicas = asyncio.Event(), asyncdag.replicas(asyncdag.pool([a]))
    cancel_new_task("HealthWatch._run_check")
    async with replicas.autoscale(
        lambda: Worker.remote(), maximum=1, target_in_flight=4, check=lambda _: checked.set()
    ):
        await soon(checked.wait())


async def test_a_caller_whose_watch_is_cancelled_is_watched_again_at_its_next_call():
    callers, before = Callers(), asyncio.all_tasks()
    for number in (2, 3):
        cancel_new_task("Callers._watch")
        callers.arrive(None, ("caller", number, number - 1))
        (watch,) = asyncio.all_tasks() - before
        await asyncio.wait([watch])
