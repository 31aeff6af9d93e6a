"""Graphs whose links are TCP connections."""

import asyncio
import socket

import numpy as np
import pytest
import ray
from support import REQUEST, Boom, Counter, Worker, cancel, collect, start

import asyncdag

from .nodes import add_node, address_of, link_kinds, on, relayed


class Batcher(asyncdag.Actor):
    @asyncdag.batch(max_size=4, max_wait=60)
    async def sized(self, items):
        return [(item, len(items)) for item in items]


def node_id():
    return ray.get_runtime_context().get_node_id()


async def test_links_are_unix_sockets_on_one_node_and_tcp_between_nodes(near, left, right):
    assert await near.apply(link_kinds) == {"AF_UNIX"}
    async with asyncdag.compile(lambda x: right.add.bind(left.add.bind(near.add.bind(x)))) as graph:
        assert await asyncio.gather(*map(graph.execute, range(500))) == list(range(3, 503))
    assert await near.apply(link_kinds) == {"AF_UNIX", "AF_INET"}
    assert await left.apply(link_kinds) == await right.apply(link_kinds) == {"AF_INET"}


async def test_context_errors_and_cancellation_cross_nodes(left, right, key):
    asyncdag.propagate(REQUEST)
    REQUEST.set("request")
    async with asyncdag.compile(lambda: right.apply.bind(lambda _: REQUEST.get(), left.echo.bind())) as graph:
        assert await graph.execute() == "request"
    async with asyncdag.compile(lambda: right.echo.bind(left.fail.bind("far away"))) as graph:
        with pytest.raises(Boom, match="far away"):
            await graph.execute()
    async with asyncdag.compile(lambda: right.hold.bind(key, left.echo.bind())) as graph:
        execution = start(graph.execute())
        await right.until(key, "start")
        await cancel(execution)
        await right.until(key, "cancelled")


async def test_a_stream_crosses_nodes(left, right, key):
    async with asyncdag.compile(lambda stop: right.doubled.bind(left.count.bind(key, stop))) as graph:
        assert await collect(graph.stream(5000)) == list(range(0, 10_000, 2))
        async with graph.stream(None) as items:
            assert await anext(items) == 0
        await left.until(key, "closed", 2)


async def test_a_pool_spreads_over_nodes(left, right, key):
    replicas = asyncdag.pool([left, right])
    async with asyncdag.compile(lambda: replicas.whoami.bind(replicas.hold.bind(key))) as graph:
        executions = [start(graph.execute()) for _ in range(2)]
        for worker in (left, right):
            await worker.until(key, "start")
        for worker in (left, right):
            await worker.open(key)
        assert sorted(await asyncio.gather(*executions)) == ["left", "right"]


async def test_a_batch_gathers_items_from_another_node(left):
    async with on("right", Batcher).remote() as batcher:
        graph = await asyncdag.compile(lambda x: batcher.sized.bind(left.add.bind(x)))
        assert await asyncio.gather(*map(graph.execute, range(8))) == [(number + 1, 4) for number in range(8)]


@pytest.mark.parametrize("size", [2**16, 2**20 + 1, 2**26])
async def test_large_values_cross_nodes_among_small_ones(left, right, size):
    array = np.random.default_rng(size).integers(256, size=size, dtype="u1")
    async with asyncdag.compile(lambda x: right.echo.bind(left.echo.bind(x))) as graph:
        copy, small, raw = await asyncio.gather(*map(graph.execute, [array, "small", array.tobytes()]))
    assert np.array_equal(copy, array) and copy.flags.writeable
    assert small == "small"
    assert raw == array.tobytes()


async def test_object_refs_and_handles_cross_nodes(near, left, right):
    async def use(ref, handle):
        return ray.put(f"{await ref} and {await handle.whoami()}")

    async with asyncdag.compile(lambda x, y: right.apply.bind(use, left.echo.bind(x), left.echo.bind(y))) as graph:
        assert await (await graph.execute(ray.put("a ref"), near)) == "a ref and near"


async def test_nodes_on_several_ray_nodes_share_state(left, right):
    async def add(amount):
        await (await asyncdag.current_state().get("total")).add(amount)
        return amount

    graph = await asyncdag.compile(lambda x: right.apply.bind(add, left.apply.bind(add, x)))
    async with graph, asyncdag.open_state() as state:
        total = await state.create("total", Counter)
        await asyncio.gather(*map(graph.execute, range(50)))
        assert await total.read() == 2 * sum(range(50))


async def test_the_state_actor_starts_on_its_owners_node(left, right):
    class Locator:
        def node(self):
            return node_id()

    async def is_beside_its_state():
        async with asyncdag.open_state() as state:
            return await (await state.create("locator", Locator)).node() == node_id()

    assert await is_beside_its_state()
    assert await asyncio.gather(left.apply(is_beside_its_state), right.apply(is_beside_its_state)) == [True, True]


async def test_a_cut_link_fails_what_it_carried_and_is_dialled_again(left, key):
    async with relayed(left) as relay:
        call = start(left.hold(key))
        await left.until(key, "start")
        relay.cut()
        with pytest.raises(asyncdag.LinkLostError):
            await call
        await left.until(key, "cancelled")


async def test_actors_listen_within_the_port_range_and_a_full_range_is_named(cluster, monkeypatch):
    with socket.socket() as reserved:
        # Bound but not listening, it keeps the port from all but those who ask for it by number.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        monkeypatch.setenv("ASYNCDAG_PORTS", f"{port}-{port}")
        async with on("left").remote() as first:
            assert (await address_of(first)).port == port
            with pytest.raises(asyncdag.ActorDiedError, match=f"ASYNCDAG_PORTS={port}-{port} is in use"):
                await on("left").remote().echo()
            assert await first.echo(1) == 1


async def test_removing_a_node_under_load_fails_or_replays_each_execution(cluster, left, right, key):
    doomed = add_node(cluster, "doomed")
    stayer = on("doomed").remote()
    held = start(stayer.hold(key))
    await stayer.until(key, "start")
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(doomed.node_id, soft=True)
    mover = Worker.options(num_cpus=0, memory=1, max_restarts=1, scheduling_strategy=strategy).remote()
    replaying = await asyncdag.compile(lambda x: right.add.bind(mover.add.bind(left.add.bind(x))), retries=3)
    assert await mover.apply(node_id) == doomed.node_id
    loaded, moved = asyncio.Event(), asyncio.Event()

    async def load(number):
        while not moved.is_set():
            assert await replaying.execute(number) == number + 3
            number += 32
            if number > 1000:
                loaded.set()

    async with replaying, asyncio.TaskGroup() as callers:
        for number in range(32):
            callers.create_task(load(number))
        await loaded.wait()
        await asyncio.to_thread(cluster.remove_node, doomed)
        with pytest.raises(asyncdag.ActorDiedError, match="Worker"):
            await held
        async with asyncdag.compile(lambda: mover.apply.bind(node_id), retries=3) as where:
            while await where.execute() == doomed.node_id:
                pass
        moved.set()
    await asyncdag.stop(mover)
