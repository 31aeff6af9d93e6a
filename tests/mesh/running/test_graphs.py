import asyncio
import json
import threading

import numpy as np
import pytest
from engine.dynamic.helpers import nothing_left
from support import Boom, Counter, start

import asyncdag
from asyncdag import scatter

from .actors import Traveller, rank


@pytest.fixture(params=["fixed", "awaiting"])
def compiled(request):
    def compiled(function, **options):
        async def awaiting(*args):
            return function(*args)

        return asyncdag.compile(function if request.param == "fixed" else awaiting, **options)

    return compiled


async def test_a_node_is_the_list_of_the_ranks_results(compiled, three, witness):
    def pipeline(x):
        each = three.apply.bind(lambda x: {"sum": x + rank()}, witness.add.bind(x))
        return witness.apply.bind(repr, each), each[2], each[-3]["sum"], each[1:]

    async with compiled(pipeline) as graph:
        assert await graph.execute(1) == (
            repr([{"sum": n} for n in (2, 3, 4)]),
            {"sum": 4},
            2,
            [{"sum": 3}, {"sum": 4}],
        )


async def test_selecting_a_rank_brings_only_its_result(compiled, three):
    async with compiled(lambda: three.apply.bind(lambda: "mine" if rank() == 1 else threading.Lock())[1]) as graph:
        assert await graph.execute() == "mine"


async def test_selecting_a_rank_that_is_not_there_raises(compiled, three):
    async with compiled(lambda: three.echo.bind()[3]) as graph:
        with pytest.raises(IndexError):
            await graph.execute()


async def test_inputs_constants_nodes_and_lists_of_nodes_can_be_scattered(compiled, three, witness):
    def pipeline(x):
        parts = scatter(x), scatter("abc"), scatter(witness.echo.bind(x)), scatter([witness.add.bind(x[0]), x[0], 0])
        return three.echo.bind(parts)

    async with compiled(pipeline) as graph:
        assert await graph.execute([1, 2, 3]) == [(1, "a", 1, 2), (2, "b", 2, 1), (3, "c", 3, 0)]


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("size", [1, 2**18])
async def test_a_meshs_node_is_scattered_from_rank_to_rank(compiled, three, other_three, size, retries):
    def pipeline():
        made = three.apply.bind(lambda: Traveller(np.full(size, rank())))
        return other_three.echo.bind(scatter(three.echo.bind(scatter(made))))

    async with compiled(pipeline, retries=retries) as graph:
        for _ in range(3):
            results = await graph.execute()
            assert [(set(one.value), one.stops) for one in results] == [({n}, (n, n, "elsewhere")) for n in range(3)]


async def test_a_meshs_node_that_is_not_scattered_reaches_every_rank_whole(compiled, three, other_three):
    async with compiled(lambda: other_three.apply.bind(repr, three.apply.bind(rank))) as graph:
        assert await graph.execute() == ["[0, 1, 2]"] * 3


async def test_a_held_node_serves_late_readers(three, other_three, witness):
    async def pipeline():
        made = three.apply.bind(lambda: Traveller(np.full(2**16, rank())))
        assert await made[1].value[0] == 1
        stops = await other_three.apply.bind(lambda one: (one.value[0], one.stops), scatter(made))
        return stops, await witness.apply.bind(len, made), (await made)[2].value[0]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == ([(n, (n,)) for n in range(3)], 3, 2)
        await nothing_left(witness)


async def test_a_held_result_that_does_not_pickle_fails_only_its_uses(three):
    async def pipeline():
        node = three.apply.bind(lambda: "mine" if rank() == 1 else threading.Lock())
        assert await node[1] == "mine"
        with pytest.raises(asyncdag.Error, match="cannot be pickled"):
            await node[0]
        return node[1]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == "mine"


async def test_a_node_of_the_wrong_length_fails_before_any_rank_starts(compiled, three, witness, key):
    async with compiled(lambda x: three.record.bind(key, scatter(witness.echo.bind(x)))) as graph:
        with pytest.raises(ValueError, match="runs on 3 ranks, but scatter was given 2 values"):
            await graph.execute([1, 2])
        with pytest.raises(TypeError, match="a value for each rank, not int"):
            await graph.execute(5)
    assert await three.log(key) == [[], [], []]


async def test_a_retry_runs_every_rank_again_and_each_ones_effect_happens_once(compiled, three):
    async def step():
        await (await asyncdag.current_state().get("counter")).add(10 ** rank())
        if asyncdag.current().attempt == 0:
            raise Boom
        return asyncdag.current().attempt

    async with compiled(lambda: three.apply.bind(step), retries=1, retry_on=Boom) as g, asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        assert await g.execute() == [1, 1, 1]
        assert await counter.read() == 111


async def test_a_retry_for_another_nodes_failure_does_not_repeat_a_call_that_was_running(compiled, three, witness, key):
    async def sibling():
        if asyncdag.current().attempt == 0:
            await witness.until(key, "start", 3)
            raise Boom
        await witness.open(key)

    def pipeline():
        return three.apply.bind(lambda: witness.hold(key, "held")), witness.apply.bind(sibling)

    async with compiled(pipeline, retries=1, retry_on=Boom) as graph:
        assert await graph.execute() == (["held"] * 3, None)
    assert await witness.log(key) == ["start"] * 3 + ["end"] * 3


async def test_a_sequential_graph_keeps_its_order(three, key):
    async with asyncdag.compile(lambda x: three.record.bind(key, x), sequential=True) as graph:
        await asyncio.gather(*map(graph.execute, range(50)))
    assert await three.log(key) == [list(range(50))] * 3


async def test_a_graph_with_a_nodes_value_for_a_key_scatters_too(three, witness):
    pool = asyncdag.pool([three])
    async with asyncdag.compile(lambda: pool.echo.options(key=witness.echo.bind(1)).bind(scatter("abc"))) as graph:
        assert await graph.execute() == ["a", "b", "c"]


async def test_pictures_statistics_and_traces_show_the_ranks(compiled, three, tmp_path):
    def step(fails):
        if fails and rank() == 2:
            raise Boom

    async with compiled(lambda fails: three.apply.bind(step, fails)) as graph:
        async with graph.trace(tmp_path / "trace.json"):
            await graph.execute(False)
        with pytest.raises(Boom):
            await graph.execute(True)
        await three.echo()
        statistics = await graph.statistics()
        assert "Rank (mesh of 3 ranks)" in str(graph)
        assert "mesh of 3 ranks" in graph.to_mermaid()
    node = statistics.nodes["Rank.apply"]
    assert (node.calls, node.errors) == (2, 1)
    assert [(one.calls, one.errors) for one in node.ranks] == [(2, 0), (2, 0), (2, 1)]
    assert "rank 2" in str(statistics)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    slices = sorted(processes[event["pid"]] for event in events if event["ph"] == "X")
    assert slices == ["Rank", "Rank, rank 0", "Rank, rank 1", "Rank, rank 2"]


async def test_pending_names_the_rank_that_has_not_finished(compiled, three, witness, key):
    async def linger():
        if rank() == 1:
            await witness.hold(key)

    async with compiled(lambda: three.apply.bind(linger)) as graph:
        running = start(graph.execute())
        await witness.until(key, "start")
        (execution,) = await graph.pending()
        await witness.open(key)
        await running
    assert ("Rank, rank 1", "linger") in [(node.actor, node.function) for node in execution.nodes]
