"""The rules of `init` and `shutdown` that need no Ray to be started."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest
import ray
from support import Worker

import asyncdag
from asyncdag._api.inventory import current_inventory

from .watching import until


@pytest.fixture(autouse=True)
def _shut_down():
    yield
    asyncdag.shutdown()


@pytest.mark.parametrize("again", [{}, {"local": True}, {"namespace": "asyncdag"}, {"local": True, "namespace": None}])
async def test_repeating_init_does_nothing(again):
    asyncdag.init(local=True)
    worker = Worker.remote()
    asyncdag.init(**again)
    assert await worker.echo(1) == 1


@pytest.mark.parametrize("again", [{"local": False}, {"namespace": "other"}, {"num_cpus": 3}])
async def test_a_conflicting_init_is_refused_by_name_and_changes_nothing(again):
    asyncdag.init(local=True)
    worker = Worker.remote()
    with pytest.raises(RuntimeError, match=f"{next(iter(again))}=.*already run"):
        asyncdag.init(**again)
    assert await worker.echo(1) == 1


def test_init_sets_the_namespace():
    asyncdag.init(local=True, namespace="ours")
    worker = Worker.options(name="worker").remote()
    assert asyncdag.get_actor("worker") == asyncdag.get_actor("worker", "ours") == worker
    with pytest.raises(ValueError, match="asyncdag"):
        asyncdag.get_actor("worker", "asyncdag")


async def test_after_shutdown_old_actors_are_dead_and_new_ones_work():
    asyncdag.init(local=True)
    old = Worker.remote()
    graph = await asyncdag.compile(lambda x: old.echo.bind(x))
    asyncdag.shutdown()
    asyncdag.shutdown()
    asyncdag.init(local=True, namespace="other")
    with pytest.raises(asyncdag.ActorDiedError):
        await old.echo()
    with pytest.raises(asyncdag.GraphClosedError):
        await graph.execute(1)
    assert await Worker.remote().echo(1) == 1


async def test_a_dropped_local_actor_is_freed():
    asyncdag.init(local=True)
    threads = set(threading.enumerate())
    freed = threading.Event()

    class Model(asyncdag.Actor):
        async def watch(self):
            weakref.finalize(self, freed.set)

    await Model.remote().watch()
    await until(lambda: not current_inventory().actors)
    await until(lambda: (gc.collect(), freed.is_set())[1])
    await until(lambda: set(threading.enumerate()) <= threads)


def test_run_leaves_alone_what_init_started():
    asyncdag.init(local=True)
    worker = Worker.remote()
    assert [asyncdag.run(worker.echo(number)) for number in range(2)] == [0, 1]


def test_ray_client_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray was asked to connect"))
    with pytest.raises(asyncdag.Error, match=r"Ray Client \(ray://\)"):
        asyncdag.init(address="ray://localhost")
    monkeypatch.setenv("RAY_ADDRESS", "ray://localhost")
    with pytest.raises(asyncdag.Error, match="Ray Client"):
        Worker.remote()


def test_a_ray_client_that_is_already_connected_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(asyncdag.Error, match="Ray Client"):
        asyncdag.init()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ASYNCDAG_POLL_US", "-1"),
        ("ASYNCDAG_SHM_BYTES", "1G"),
        ("ASYNCDAG_SILENCE_S", ""),
        ("ASYNCDAG_PORTS", "20000"),
        ("ASYNCDAG_PORTS", "20-10"),
        ("ASYNCDAG_PORTS", "0-100"),
        ("ASYNCDAG_PORTS", "65000-70000"),
    ],
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*{value!r}"):
        asyncdag.init(local=True)


def test_children_forked_before_init_have_names_of_their_own():
    program = """
import os, asyncdag
from asyncdag._transport import service
if os.fork():
    os.wait()
print(service.PROCESS, flush=True)
"""
    names = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert len(set(names)) == 2
