"""What is dropped is freed."""

import asyncio
import contextlib
import gc
import os
import select

import psutil
import pytest
import ray
import uvloop
from support import Worker, crash, start

import asyncdag
from asyncdag._api.inventory import current_inventory
from asyncdag._transport.hub import current_hub

from .watching import holdings, is_alive, no_collector, until, until_holding, wait_until


class Tidy(asyncdag.Actor, concurrency_groups={"io": 1}):
    def __init__(self, folder):
        self.folder = folder

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        await asyncio.sleep(0)  # its loop must still be running
        (self.folder / str(group)).touch()

    async def pid(self):
        return os.getpid()


@pytest.fixture(scope="module")
def workers(embedded):
    return Worker.remote("a"), Worker.remote("b")


def counted_refs():
    """The ids of the objects that this process owns or borrows, and that anyone still refers to."""
    return {name.decode() for name in ray._private.worker.global_worker.core_worker.get_all_reference_counts()}


async def test_dropping_the_last_handle_and_graph_leaves_the_lifespans_and_ends_the_actor(embedded, tmp_path):
    with no_collector():
        tidy = Tidy.remote(tmp_path)
        process = psutil.Process(await tidy.pid())
        graph = await asyncdag.compile(lambda: tidy.pid.bind())
        assert await tidy.pid.remote() == process.pid
        tidy = None
        assert await graph.execute() == process.pid
        del graph
        await until(lambda: not is_alive(process))
    assert {path.name for path in tmp_path.iterdir()} == {"None", "io"}


async def test_a_dropped_actor_leaves_its_lifespans_though_it_follows_a_pool(workers, tmp_path):
    class Follower(Tidy):
        async def follow(self, pool):
            self.pool = pool
            return await pool.apply(os.getpid)

    follower, pool = Follower.remote(tmp_path), asyncdag.pool(workers)
    await follower.follow(pool)
    process = psutil.Process(await follower.pid())
    del follower
    gc.collect()
    await until(lambda: not is_alive(process))
    assert {path.name for path in tmp_path.iterdir()} == {"None", "io"}


async def test_actors_that_were_dropped_are_forgotten_whether_or_not_they_were_called(workers, tmp_path):
    def keep(worker, tidy):
        worker.kept["tidy"] = tidy
        return tidy.pid()

    made = current_inventory().actors
    before = set(made)
    await Tidy.remote(tmp_path).pid()
    await workers[0].run(keep, Tidy.remote(tmp_path))
    await until(lambda: len(made.keys() - before) == 1)
    await workers[0].run(lambda worker: worker.kept.clear())
    await until(lambda: made.keys() <= before)


@pytest.mark.parametrize("size", [1, 2**20])
async def test_what_a_restart_needs_is_kept_until_the_actor_has_ended(embedded, size):
    ref = ray.put("value")
    name = ref.hex()
    worker = Worker.options(max_restarts=1).remote((ref, bytes(size)))
    del ref
    await crash(worker, restart=True)
    ref, padding = await worker.whoami()
    assert (await ref, len(padding)) == ("value", size)
    await asyncdag.stop(worker)
    del ref, worker
    await until(lambda: (gc.collect(), name not in counted_refs())[1])


async def test_a_dropped_graph_is_freed_on_its_actors(workers):
    a, b = workers
    await (await asyncdag.compile(lambda x: b.echo.bind(a.echo.bind(x)))).aclose()  # leaves their link
    with no_collector():
        graph = await asyncdag.compile(lambda x: b.echo.bind(a.echo.bind(x)))
        assert await graph.execute(1) == 1
        held = [await worker.apply(holdings) for worker in workers]
        del graph
        for worker, (links, partitions) in zip(workers, held, strict=True):
            await until_holding(worker, (links, partitions - 1))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
async def test_a_closed_loops_links_are_freed_at_both_ends(workers, run):
    worker = workers[0]
    graph = await asyncdag.compile(lambda: worker.apply.bind(holdings))
    before, descriptors = await worker.apply(holdings), psutil.Process().num_fds()
    for _ in range(20):
        links, _ = await asyncio.to_thread(run, graph.execute())
        assert links > before[0]
    await until_holding(worker, before)
    await until(lambda: psutil.Process().num_fds() <= descriptors)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_link_ends_when_its_peer_dies_with_last_words_and_unread_bytes(embedded, run):
    async def main():
        worker = Worker.remote()
        process, call = psutil.Process(await worker.apply(os.getpid)), start(worker.hold("key"))
        await worker.until("key", "start")
        (link,) = current_hub().links()
        # The loop does not run from here on, so that it finds a heartbeat and a reset at once.
        select.select([link.pipe.socket], [], [])
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        link.beat()
        process.kill()
        wait_until(lambda: not process.is_running())
        with pytest.raises(asyncdag.ActorDiedError):
            await asyncio.wait_for(call, 10)

    run(main())


async def test_the_callers_object_ref_is_not_pinned_by_having_been_sent(workers):
    a, b = workers
    async with asyncdag.compile(lambda x: b.echo.bind(a.echo.bind(x))) as graph:
        ref = ray.put("value")
        name = ref.hex()
        assert await (await graph.execute([ref]))[0] == "value"
        assert await a.echo(ref) == ref
        assert name in counted_refs()
        del ref
        await until(lambda: name not in counted_refs())


async def test_an_actors_object_ref_is_not_pinned_by_having_been_sent(workers):
    a, b = workers
    async with asyncdag.compile(lambda x: b.echo.bind(a.apply.bind(ray.put, x))) as graph:
        ref = await graph.execute("value")
        name = ref.hex()
        assert await ref == "value"
        assert name in await a.apply(counted_refs)
        del ref
        await a.apply(until, lambda: name not in counted_refs())


async def test_a_constant_object_ref_is_freed_with_its_graph(workers):
    refs = [ray.put("value")]
    name = refs[0].hex()
    with no_collector():
        async with asyncdag.compile(lambda: workers[0].echo.bind(refs.pop())) as graph:
            assert await (await graph.execute()) == "value"
        await until(lambda: name not in counted_refs())


async def test_a_handle_that_was_sent_keeps_its_actor_alive_only_while_it_is_held(workers, tmp_path):
    a, b = workers

    def keep(worker, tidy):
        worker.kept["tidy"] = tidy

    tidy = Tidy.remote(tmp_path)
    process = psutil.Process(await tidy.pid())
    async with asyncdag.compile(lambda x: b.run.bind(keep, a.echo.bind(x))) as graph:
        await graph.execute(tidy)
        del tidy
        assert await b.run(lambda worker: worker.kept["tidy"].pid()) == process.pid
        await b.run(lambda worker: worker.kept.clear())
        await until(lambda: not is_alive(process))
