import asyncio
import time

import pytest
from support import Boom, Worker, collect, start

import asyncdag


def counts(statistics):
    return {name: (node.calls, node.errors) for name, node in statistics.nodes.items()}


async def test_each_nodes_calls_and_errors_are_counted_for_this_graph_alone(a, b):
    def check(value):
        if value:
            raise Boom

    async with asyncdag.compile(lambda x: b.echo.bind(a.apply.bind(check, x))) as graph:
        assert counts(await graph.statistics()) == {"Worker.apply": (0, 0), "Worker.echo": (0, 0)}
        await collect(graph.map([0, 1, 0], return_exceptions=True))
        await b.echo()
        statistics = await graph.statistics()
    assert counts(statistics) == {"Worker.apply": (3, 1), "Worker.echo": (2, 0)}
    assert str(statistics).splitlines()[1].split()[:3] == ["Worker.apply", "3", "1"]


async def test_a_call_is_counted_once_its_result_has_come(a):
    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        for calls in range(1, 30):
            await graph.execute(0)
            assert counts(await graph.statistics()) == {"Worker.echo": (calls, 0)}


async def test_time_queued_is_told_from_time_running(a, key):
    on_compute = {"concurrency_group": "compute"}
    async with asyncdag.compile(lambda: [a.hold.bind(key), a.echo.bind()], **on_compute) as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
        while "a slot" not in str(await graph.pending()):
            pass
        began = time.perf_counter()
        await a.echo()
        held = time.perf_counter() - began
        await a.open(key)
        await execution
        hold, echo = (await graph.statistics()).nodes.values()
    assert hold.running > held and echo.queued > held
    assert (echo.actor, echo.group) == ("Worker", "compute")


async def test_figures_add_up_over_replicas_and_callers_loops(a, b, key):
    both = asyncdag.pool([a, b])
    async with asyncdag.compile(lambda: [both.collect.bind(both.count.bind(key, 3)), a.echo.bind()]) as graph:
        await asyncio.gather(*[graph.execute() for _ in range(4)])
        await asyncio.to_thread(asyncio.run, graph.execute())
        assert set(counts(await graph.statistics()).values()) == {(5, 0)}


async def test_a_dead_actor_is_named_and_the_others_still_answer(a):
    doomed = Worker.remote()
    async with asyncdag.compile(lambda x: doomed.add.bind(a.echo.bind(x))) as graph:
        await graph.execute(1)
        asyncdag.kill(doomed)
        statistics = await graph.statistics()
        assert statistics.nodes["Worker.echo"].calls == 1
        assert "Worker#2 is left out: it has died" in str(statistics)
        assert "Worker#2 is left out: it has died" in str(await graph.pending())


async def test_a_closed_graph_refuses(a, tmp_path):
    async with asyncdag.compile(lambda x: a.echo.bind(x)) as graph:
        pass
    for inspection in (graph.statistics, graph.pending, graph.trace(tmp_path / "trace.json").__aenter__):
        with pytest.raises(asyncdag.GraphClosedError):
            await inspection()


async def test_plain_ray_actors_and_rays_dags_can_be_inspected(backend, a, tmp_path):
    if backend == "local":
        pytest.skip("has no meaning on the local backend")
    import ray
    from ray.dag import InputNode

    @ray.remote
    class Plain:
        def double(self, x):
            return 2 * x

    plain = Plain.remote()
    with InputNode() as inputs:
        dag = a.add.bind(plain.double.bind(inputs[0]), inputs[1])
    async with asyncdag.compile(dag) as graph:
        async with graph.trace(tmp_path / "trace.json"):
            assert await graph.execute(1, 2) == 4
        assert counts(await graph.statistics()) == {"Plain.double": (1, 0), "Worker.add": (1, 0)}
    assert "Plain.double" in (tmp_path / "trace.json").read_text()
    assert "Plain.double, input" in str(graph)
