"""What Ray adds: a caller that is killed while its actor lives on, a script's classes, Ray's tasks, and meshes."""

import asyncio
import os
import signal
import sys

import pytest
import ray
from support import Worker

import asyncdag

SCRIPT = """
import asyncio, dataclasses, sys
import asyncdag

@dataclasses.dataclass
class Quote:
    total: int

async def hold(worker, quote):
    worker.board.note("steps", asyncdag.current().step)
    return await worker.hold("pay", Quote(quote.total + 1))

async def main():
    worker = asyncdag.get_actor("durable")

    async def refund(total):
        quote = await worker.echo.bind(Quote(total))
        await worker.record.bind("quoted", total)
        return await worker.run.bind(hold, quote)

    async with asyncdag.open_store(sys.argv[1], lease=0.5) as store, asyncdag.compile(refund, store=store) as graph:
        print(await (await graph.start("order", 7)).result() == Quote(8))

asyncdag.run(main())
"""


@pytest.fixture(scope="module", autouse=True)
def session():
    asyncdag.init(num_cpus=4)
    yield
    asyncdag.shutdown()


@pytest.fixture(scope="module")
def worker(session):
    return Worker.options(name="durable").remote()


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "store.db")


async def test_a_node_is_fed_an_endless_stream(worker, location):
    async def take(_, items):
        return [await anext(items) for _ in range(600)]

    async def job():
        return await worker.run.bind(take, worker.count.bind("endless"))

    async with asyncdag.open_store(location) as store, asyncdag.compile(job, store=store) as graph:
        assert await graph.execute() == list(range(600))
    await worker.until("endless", "closed")


async def test_a_script_that_is_killed_goes_on_when_it_is_run_again(worker, location, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    for count in (1, 2):
        arguments = sys.executable, tmp_path / "script.py", location
        script = await asyncio.create_subprocess_exec(*arguments, env=env, stdout=asyncio.subprocess.PIPE)
        await worker.until("pay", "start", count)
        if count == 1:
            script.send_signal(signal.SIGKILL)
        else:
            await worker.open("pay")
        output, _ = await script.communicate()
    assert output.splitlines()[-1] == b"True"
    assert await worker.log("quoted") == [7]
    first, second = await worker.log("steps")
    assert first == second


class Rank(asyncdag.Actor):
    async def add(self, number):
        return number + asyncdag.current_mesh().rank


async def test_rays_tasks_and_meshes_are_steps_and_references_are_not_stored(worker, store):
    mesh = asyncdag.mesh(Rank, 2).remote()
    double = ray.remote(lambda number: 2 * number)

    async def job(number):
        doubled = double.bind(worker.add.bind(number))
        ranks = await mesh.add.bind(asyncdag.scatter([10, await doubled]))
        with pytest.raises(asyncdag.Error, match=r"Worker\.apply.*ObjectRef.*belongs to a process"):
            await worker.apply.bind(lambda: [ray.put(1)])
        yield ranks
        yield await asyncdag.receive("go")

    async with asyncdag.compile(job, store=store) as graph:
        assert await anext((await graph.start("one", 1)).stream()) == [10, 5]
    async with asyncdag.compile(job, store=store) as graph:
        await graph.run("one").send("go", "replayed")
        assert await anext(graph.run("one").stream(1)) == "replayed"
