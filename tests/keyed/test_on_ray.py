"""What Ray adds: processes that are killed or paused, scripts that share hosts, and the command."""

import asyncio
import os
import signal
import sys
import threading

import psutil
import pytest
import ray
from sessions import embedded_ray
from stores import sql, until
from support import Flaky, Worker, cancel, start

import asyncdag
from asyncdag._runtime.context import CURRENT
from asyncdag._runtime.limiter import UNLIMITED

from .actors import Cell, key_on, number_of_host

SCRIPT = """
import dataclasses, os, sys
import asyncdag

@dataclasses.dataclass
class Item:
    name: str

@dataclasses.dataclass
class Stranger:
    name: str

class Cart(asyncdag.Actor):
    uses = (Item,)

    def __init__(self):
        self.items = []

    async def add(self, item):
        self.items.append(item)
        return [item.name for item in self.items], os.getpid()

async def main():
    store = await asyncdag.open_store(sys.argv[1], lease=3600)
    carts = await asyncdag.keyed(Cart, store=store)
    try:
        await carts["ann"].add(Stranger("unnamed"))
    except asyncdag.Error as error:
        assert "the script's Stranger, which a new host would lack" in str(error), error
    for line in sys.stdin:
        print("added", *await carts["ann"].add(Item(line.strip())), flush=True)

asyncdag.run(main())
"""


@pytest.fixture(scope="module", autouse=True)
def session():
    with embedded_ray(num_cpus=4):
        yield


@pytest.fixture(scope="module")
def worker(session):
    return Worker.remote()


def pid(self):
    return os.getpid()


def stop(self, victim):
    """Stop a host on its store's thread, so that it has no row locked. By its own clock, its lease then ends."""
    tenure = CURRENT.get().resources.actor.instance._host.server.tenure

    def pause(database, _):
        tenure.lease.certain_until = 1.0
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    if os.getpid() == victim:
        tenure.committer.read(pause, None)


async def run_python(*arguments, **options):
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    return await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=env, stdout=asyncio.subprocess.PIPE, **options
    )


async def test_calls_take_effect_once_through_a_kill_and_the_command_shows_them(file, worker, key):
    async def spend(self, inner):
        self.items.append(await inner.add(1))
        await worker.hold(key)

    async def retried(cell):
        count = await cell.add(1)
        if not asyncdag.current().attempt:
            raise Flaky
        return count

    async with asyncdag.open_store(file, lease=3600) as store, asyncdag.keyed(Cell, store=store, hosts=2) as cells:
        outer, inner = cells[key_on(cells, 0)], cells[key_on(cells, 1)]
        # Only the worker has a link from this process, so the hosts ask through it whether the execution has ended.
        async with asyncdag.compile(lambda: worker.apply.bind(lambda: cells["a"].add(1)), retries=1) as graph:
            await graph.execute()
            await until(lambda: sql(file, "SELECT * FROM asyncdag_answers") == [])
        async with asyncdag.compile(lambda: worker.apply.bind(retried, cells["b"]), retries=1, retry_on=Flaky) as graph:
            assert await graph.execute() == 1
        with pytest.raises(asyncdag.Error, match="would wait for ever"):
            await outer.run(lambda self: inner.run(lambda self: outer.add(1)))

        victim, call = await outer.run(pid), start(outer.run(spend, inner))
        await worker.until(key, "start")
        actors, calls = [
            (await (await run_python("-m", "asyncdag", verb)).communicate())[0].decode() for verb in ("actors", "calls")
        ]
        assert actors.split("\n")[0].split()[-1] == "keys" and "Cell host 1 of store" in actors
        assert str(UNLIMITED) not in actors
        assert f"Cell.run for key {key_on(cells, 0)} on Cell 'Cell host 0" in calls
        os.kill(victim, signal.SIGKILL)
        await worker.until(key, "start", 2)
        await worker.open(key)
        await call
        assert [await outer.read(), await inner.read()] == [[1], [1]]


async def test_a_paused_host_that_wakes_after_its_keys_have_moved_does_no_harm(postgresql, worker, key):
    location = postgresql.new_store()

    async def spend(self, inner):
        await worker.hold(key)
        self.items.append(await inner.add(1))

    async with asyncdag.open_store(location, lease=3600) as store, asyncdag.keyed(Cell, store=store, hosts=2) as cells:
        stays, moves = cells[key_on(cells, 0)], cells[key_on(cells, 1)]
        read = cells[next(one for one in range(100, 200) if number_of_host(cells, one))]
        assert await read.add("old") == 1
        victim, call = await moves.run(pid), start(moves.run(spend, stays))
        await worker.until(key, "start")

        stopping = start(read.run(stop, victim))
        await until(lambda: psutil.Process(victim).status() == psutil.STATUS_STOPPED)
        try:
            stale = start(read.read())
            await asyncio.sleep(0)
            sql(location, "DELETE FROM asyncdag_leases WHERE id = (SELECT lease FROM asyncdag_hosts WHERE number = 1)")
            await cells.resize(1)
            assert await moves.add("meanwhile") == 1
            assert await read.add("new") == 2
            await worker.open(key)
        finally:
            os.kill(victim, signal.SIGCONT)
        await call
        assert await stale == ["old", "new"]
        assert [await moves.read(), await stays.read()] == [["meanwhile", 1], [1]]
        await stopping


async def test_scripts_share_hosts_which_last_until_the_last_script_ends(file, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    async def add(script, item):
        script.stdin.write(f"{item}\n".encode())
        while not (line := (await script.stdout.readline()).decode()).startswith("added"):
            assert line
        return line.split(maxsplit=1)[1].rsplit(maxsplit=1)

    first, second = [await run_python(tmp_path / "script.py", file, stdin=asyncio.subprocess.PIPE) for _ in range(2)]
    try:
        _, host = await add(first, "tea")
        assert await add(second, "jam") == ["['tea', 'jam']", host]
        first.stdin.close()
        assert await first.wait() == 0
        os.kill(int(host), signal.SIGKILL)  # The next incarnation loads the classes of a script that has ended.
        assert (await add(second, "rye"))[0] == "['tea', 'jam', 'rye']"
    finally:
        for script in (first, second):
            script.stdin.close()
            await script.communicate()
    assert sql(file, "SELECT * FROM asyncdag_hosts") == []
    assert [actor for actor in (await asyncdag.snapshot()).actors if actor.class_name == "Cart"] == []


async def test_keyed_nodes_of_both_kinds_of_graph_take_effect_once_through_a_kill(on_file, worker, key):
    async with asyncdag.keyed(Cell, store=on_file) as cells:

        def fixed(name):
            return cells[name].add_and_hold.bind(cells[name].add.bind("first"), worker, (key, "fixed"))

        async def awaiting(name):
            return cells[name].add_and_hold.bind(await cells[name].add.bind("first"), worker, (key, "awaiting"))

        victim, names = await cells["a"].run(pid), ["fixed", "awaiting"]
        async with asyncdag.compile(fixed) as first, asyncdag.compile(awaiting) as second:
            executions = asyncio.gather(first.execute("fixed"), second.execute("awaiting"))
            for name in names:
                await worker.until((key, name), "start")
            os.kill(victim, signal.SIGKILL)
            for name in names:
                await worker.open((key, name))
            assert await executions == [2, 2]
        assert [await cells[name].read() for name in names] == [["first", 1], ["first", 1]]


async def test_a_resize_moves_no_key_until_there_is_room_for_its_hosts(on_file, file):
    class Large(Cell, num_cpus=2):
        pass

    async def hosts():
        return [actor for actor in (await asyncdag.snapshot()).actors if actor.class_name == "Large"]

    async def until_there_are(count):
        while len(await hosts()) != count:
            await asyncio.sleep(0.1)

    async def add_to_all():
        return {await cells[key].add(0) for key in range(10)}

    async with asyncdag.keyed(Large, store=on_file) as cells:
        async with Worker.options(num_cpus=2).remote() as occupant:
            await occupant.apply(os.getpid)
            resizing = start(cells.resize(2))
            await until_there_are(2)
            assert await add_to_all() == {1}
            await cancel(resizing)
            await until_there_are(1)
            assert sql(file, "SELECT hosts FROM asyncdag_keyed") == [(1,)]

            resizing = start(cells.resize(2))
            await until_there_are(2)
            assert await add_to_all() == {2}
        await resizing
        assert await add_to_all() == {3}
        assert len({await cells[key].run(pid) for key in range(10)}) == 2


async def test_a_stream_waits_for_its_reader_and_a_reader_that_calls_its_key_fails(on_file, worker):
    async with asyncdag.keyed(Cell, store=on_file) as cells:
        assert [item async for item in cells["a"].add_each([1])] == [1]
        with pytest.raises(asyncdag.Error, match="the reader of its stream"):
            async with cells["a"].add_each([2]) as stream:
                async for _ in stream:
                    await worker.apply(cells["a"].read)
        assert await cells["a"].read() == [1]
