import asyncio
import itertools
import threading

import pytest
from support import cancel, settle, start

import asyncdag


def most_at_once(log):
    return max(itertools.accumulate(1 if event == "start" else -1 for event in log))


async def test_a_node_sees_the_thread_local_that_init_filled(a):
    async with asyncdag.compile(lambda x: a.run.bind(lambda self, x: self.local.seed + x, x)) as graph:
        assert await graph.execute(10) == 52


async def test_the_default_loop_is_on_the_thread_that_ran_init(a):
    assert await a.run(lambda self: threading.get_ident() == self.init_thread)


async def test_a_graph_runs_on_the_loop_and_thread_of_its_group(a):
    async with asyncdag.compile(lambda: a.where.bind(), concurrency_group="compute") as graph:
        place = await graph.execute()
    assert place[0] == "compute"
    assert place == await a.where.options(concurrency_group="compute").remote()
    assert place[1] != (await a.where())[1]


async def test_each_group_has_its_own_loop_and_thread(a):
    places = [await a.where.options(concurrency_group=group)() for group in ("compute", "pair", "wide")]
    groups, threads, loops = zip(await a.where(), *places, strict=True)
    assert groups == (None, "compute", "pair", "wide")
    assert len(set(threads)) == len(set(loops)) == 4


async def test_a_nodes_group_beats_its_methods_which_beats_the_graphs(a):
    def groups():
        return [
            a.group_of_paired.options(concurrency_group="wide").bind(),
            a.group_of_paired.bind(),
            a.where.bind()[0],
        ]

    async with asyncdag.compile(groups, concurrency_group="compute") as graph:
        assert await graph.execute() == ["wide", "pair", "compute"]
    async with asyncdag.compile(groups) as graph:
        assert await graph.execute() == ["wide", "pair", None]
    assert await a.group_of_paired() == await a.group_of_paired.remote() == "pair"


async def test_an_unknown_group_lists_the_real_ones_and_the_actor_lives_on(a, key):
    await a.record(key, "before")
    with pytest.raises(asyncdag.CompileError) as graph_wide:
        await asyncdag.compile(lambda: a.echo.bind(), concurrency_group="nonexistent")
    with pytest.raises(asyncdag.CompileError) as on_a_node:
        await asyncdag.compile(lambda: a.echo.options(concurrency_group="nonexistent").bind())
    with pytest.raises(asyncdag.CompileError) as direct:
        await a.echo.options(concurrency_group="nonexistent")()
    with pytest.raises(asyncdag.CompileError) as by_reference:
        await a.echo.options(concurrency_group="nonexistent").remote()
    for caught in (graph_wide, on_a_node, direct, by_reference):
        assert isinstance(caught.value, ValueError)
        for word in ("Worker", "nonexistent", "compute", "pair", "wide"):
            assert word in str(caught.value)
    assert await a.log(key) == ["before"]


async def test_each_call_is_a_task_of_its_own(a, key):
    def keep_task(self):
        self.kept.setdefault(key, []).append(asyncio.current_task())

    async def time_out():
        try:
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        except TimeoutError:
            return "timed out"

    async with asyncdag.compile(lambda: [a.run.bind(keep_task), a.run.bind(keep_task)]) as graph:
        await graph.execute()
    await a.run(keep_task)
    assert await a.run(lambda self: [isinstance(task, asyncio.Task) for task in set(self.kept.pop(key))]) == [True] * 3
    assert await a.apply(time_out) == "timed out"


async def test_a_groups_limit_holds_over_graphs_and_all_ways_to_call(a, key):
    hold = a.hold.options(concurrency_group="pair")
    async with asyncdag.compile(lambda: hold.bind(key)) as one, asyncdag.compile(lambda: hold.bind(key)) as other:
        calls = [start(call) for call in (one.execute(), other.execute(), hold(key), hold(key), hold.remote(key))]
        await a.until(key, "start", 2)
        await settle(a)
        assert await a.log(key) == ["start", "start"]
        await a.open(key)
        await asyncio.gather(*calls)
    log = await a.log(key)
    assert (log.count("end"), most_at_once(log)) == (5, 2)


async def test_the_default_loop_runs_hundreds_of_calls_at_once(a, key):
    calls = [start(a.hold(key, number)) for number in range(900)]
    await a.until(key, "start", 900)
    await a.open(key)
    assert await asyncio.gather(*calls) == list(range(900))


async def test_waiting_calls_are_served_first_come_first_served(a, key):
    holder = start(a.hold.options(concurrency_group="compute")(key))
    await a.until(key, "start")
    calls = [start(a.record.options(concurrency_group="compute")(key, number)) for number in range(20)]
    await settle(a)
    await a.open(key)
    await asyncio.gather(holder, *calls)
    assert await a.log(key) == ["start", "end", *range(20)]


async def test_a_call_cancelled_while_it_waits_for_a_slot_gives_the_slot_on(a, key):
    hold = a.hold.options(concurrency_group="compute")
    holder = start(hold(key))
    await a.until(key, "start")
    waiter = start(a.record.options(concurrency_group="compute")(key, "cancelled call ran"))
    await settle(a)
    await cancel(waiter)
    await cancel(holder)
    await a.record.options(concurrency_group="compute")(key, "next")
    assert await a.log(key) == ["start", "cancelled", "next"]


async def test_a_node_holds_no_slot_while_it_waits_for_its_inputs(a, b, key):
    add = a.add.options(concurrency_group="compute")
    async with asyncdag.compile(lambda x: add.bind(x, b.hold.bind(key, x))) as graph:
        execution = start(graph.execute(2))
        await b.until(key, "start")
        assert await add(1, 1) == 2
        await b.open(key)
        assert await execution == 4


async def test_executions_that_cross_between_limit_one_loops_do_not_deadlock(a, b):
    def zigzag(x):
        return a.add.bind(b.add.bind(a.add.bind(x))), b.add.bind(a.add.bind(b.add.bind(x)))

    async with asyncdag.compile(zigzag, concurrency_group="compute") as graph:
        assert await asyncio.gather(*map(graph.execute, range(50))) == [(x + 3, x + 3) for x in range(50)]


async def test_a_def_method_that_blocks_its_loop_delays_no_other(a, key):
    blocked = start(a.block.options(concurrency_group="wide")(key))
    await a.until(key, "start")
    assert await a.group_of_paired() == "pair"
    async with asyncdag.compile(lambda x: a.add.bind(x), concurrency_group="compute") as graph:
        assert await graph.execute(1) == 2
    await a.open(key)
    assert await blocked == "unblocked"


async def test_a_blocked_default_loop_delays_no_group(a, key):
    until, release = a.until.options(concurrency_group="wide"), a.open.options(concurrency_group="wide")
    blocked = start(a.block(key))
    await until(key, "start")
    await release(key)
    assert await blocked == "unblocked"


async def test_a_finished_result_does_not_wait_behind_a_blocking_call(a, key):
    quick = start(a.echo.options(concurrency_group="wide")("quick"))
    blocked = start(a.block.options(concurrency_group="wide")(key))
    assert await quick == "quick"
    await a.open(key)
    assert await blocked == "unblocked"
