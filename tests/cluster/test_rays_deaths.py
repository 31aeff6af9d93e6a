"""Deaths that Ray decides on. Each is an `ActorDiedError` with Ray's reason, whatever Ray's own class for it."""

import asyncio
import contextlib
import logging

import psutil
import pytest
import ray
from backends.watching import Program, until
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from support import Worker, start

import asyncdag
from asyncdag._transport.sockets import dialler

from .nodes import add_node, address_of, on

restarts = pytest.mark.parametrize("restarts", [0, -1], ids=["final", "restartable"])


@pytest.fixture(autouse=True)
def _nothing_is_logged(cluster, caplog):
    yield
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


@contextlib.asynccontextmanager
async def spare_node(cluster, **options):
    node = add_node(cluster, "spare", **options)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            await asyncio.to_thread(cluster.remove_node, node)


async def assert_dead(worker, reason, *calls):
    for call in (*calls, worker.echo(), worker.echo(), asyncdag.compile(lambda: worker.echo.bind())):
        with pytest.raises(asyncdag.ActorDiedError, match=reason):
            await call
    await asyncdag.stop(worker)


async def holding(worker, key):
    call = start(worker.hold(key))
    await worker.until(key, "start")
    return call


def on_node(node_id, **options):
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return Worker.options(num_cpus=0, scheduling_strategy=strategy, **options).remote()


def in_group(group, **options):
    (resource,) = group.bundle_specs[0]
    return on(resource, scheduling_strategy=PlacementGroupSchedulingStrategy(group), **options).remote()


@restarts
async def test_a_runtime_env_that_fails(restarts, tmp_path):
    broken = {"runtime_env": {"working_dir": (tmp_path / "absent.zip").as_uri()}, "max_restarts": restarts}
    await assert_dead(on("left", **broken).remote(), "Failed to set up runtime environment.*absent")
    await asyncdag.stop(on("left", **broken).remote())


async def test_a_node_that_was_never_there():
    await assert_dead(on_node("ab" * 28), "not schedulable")
    await asyncdag.stop(on_node("ab" * 28))


@restarts
async def test_a_node_that_goes(cluster, restarts, key):
    async with spare_node(cluster) as node:
        worker = on_node(node.node_id, max_restarts=restarts)
        call = await holding(worker, key)
    with pytest.raises(asyncdag.ActorDiedError):
        await call
    await assert_dead(worker, "(?i)node")


async def test_a_node_that_goes_silent_is_waited_on_until_ray_gives_it_up(cluster, monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SILENCE_S", "3")
    monkeypatch.setattr(dialler, "_PROCESS_CHECK_SECONDS", 0.1)
    findings = []

    async def probe(address, thorough, probe=dialler.probe):
        findings.append(await probe(address, thorough))
        return findings[-1]

    monkeypatch.setattr(dialler, "probe", probe)
    async with spare_node(cluster) as node:
        worker = on_node(node.node_id)
        process = psutil.Process((await address_of(worker)).pid)
        frozen = process, process.parent()
        try:
            for one in frozen:
                one.suspend()
            call = start(worker.echo())
            await until(lambda: call.done() or findings.count(dialler.Health.NODE_SILENT) >= 3)
            assert not call.done()
        finally:
            for one in frozen:
                one.resume()
            process.kill()
    with pytest.raises(asyncdag.ActorDiedError):
        await call


@restarts
async def test_a_placement_group_that_is_removed(restarts, key):
    group = ray.util.placement_group([{"left": 2}])
    worker, unused = in_group(group, max_restarts=restarts), in_group(group, max_restarts=restarts)
    call = await holding(worker, key)
    ray.util.remove_placement_group(group)
    with pytest.raises(asyncdag.ActorDiedError):
        await call
    await assert_dead(worker, "placement group.*removed")
    await asyncdag.stop(unused)
    await assert_dead(in_group(group, max_restarts=restarts), "placement group.*removed")


async def test_a_placement_group_that_is_removed_before_it_has_room():
    group = ray.util.placement_group([{"left": 1000}])
    worker = in_group(group)
    call = start(worker.echo())
    ray.util.remove_placement_group(group)
    await assert_dead(worker, "placement group.*removed", call)


def eat(megabytes):
    eat.kept = bytearray(b"x") * (megabytes << 20)
    return asyncio.Event().wait()


@pytest.mark.parametrize("restarts", [0, 1], ids=["final", "restartable"])
async def test_a_kill_for_want_of_memory(cluster, monkeypatch, restarts):
    threshold = (get_used_memory() + (700 << 20)) / get_system_memory()
    monkeypatch.setenv("RAY_memory_usage_threshold", str(threshold))
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "100")
    async with spare_node(cluster):
        worker = on("spare", max_restarts=restarts).remote()
        for _ in range(restarts):
            with pytest.raises(asyncdag.ActorDiedError):
                await worker.apply(eat, 1500)
        await assert_dead(worker, "(?i)memory", start(worker.apply(eat, 1500)))


def test_a_program_ends_quietly_with_a_dead_actor_that_it_never_stopped(cluster, tmp_path):
    (script := tmp_path / "main.py").write_text(
        "import asyncdag\n"
        "class Absent(asyncdag.Actor, num_cpus=0, runtime_env={'working_dir': 'file:///absent.zip'}): ...\n"
        "actor = Absent.remote()\n"
        "asyncdag.shutdown()\n"
    )
    with Program(script, tmp_path, RAY_ADDRESS=cluster.address) as program:
        assert program.finish() == ""
        assert "asyncdag" not in program.stderr
