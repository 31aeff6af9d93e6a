"""Each node of an execution has a step id, which is the same at every attempt and unique for ever."""

import asyncio
import gc

import pytest
from support import Flaky, crash, start

import asyncdag

from .helpers import flaky, run


def step_id(*after):
    return asyncdag.current().step


def note_and_fail_twice(self, key, *after):
    self.board.note(key, step_id())
    return flaky(self, key, step_id(), failures=2)


async def test_a_step_id_is_a_string_that_is_the_same_at_every_attempt(a, key, form):
    last = await run(form(lambda: a.run.bind(note_and_fail_twice, key)), retries=2)
    assert isinstance(last, str)
    assert await a.log(key) == [last] * 3


async def test_a_step_id_outlasts_the_death_of_its_actor(a, phoenix, key, form):
    async def report():
        await a.record(key, step_id())
        await a.hold((key, "gate"))
        return step_id()

    execution = start(run(form(lambda: phoenix.apply.bind(report)), retries=1))
    await a.until((key, "gate"), "start")
    await crash(phoenix, restart=True)
    await a.open((key, "gate"))
    assert [await execution] * 2 == await a.log(key)


async def test_no_two_nodes_executions_graphs_or_direct_calls_share_a_step_id(a, b, form):
    def pipeline():
        return [worker.apply.bind(step_id) for worker in (a, a, b)]

    ids = [await a.apply(step_id) for _ in range(3)]
    for retries in (0, 0, 1):
        async with asyncdag.compile(form(pipeline), retries=retries) as graph:
            ids += [id for result in await asyncio.gather(graph.execute(), graph.execute()) for id in result]
    assert len(set(ids)) == 3 + 18


async def test_each_iteration_of_a_loop_has_its_own_step_id_though_the_earlier_nodes_are_freed(a):
    async def loop():
        ids = []
        for iteration in range(20):
            ids.append(await a.apply.bind(step_id))
            if iteration % 10 == 0:
                gc.collect()
        return ids

    assert len(set(await run(loop, retries=1))) == 20


async def test_a_retried_node_keeps_its_step_id_when_the_nodes_bound_with_it_have_finished(a, b, key):
    async def pipeline():
        earlier = b.echo.bind(b.echo.bind())
        retried = a.run.bind(note_and_fail_twice, key, earlier)
        del earlier
        beside = [await b.apply.bind(step_id) for _ in range(3)]
        return await retried, beside

    last, beside = await run(pipeline, retries=2)
    assert await a.log(key) == [last] * 3
    assert last not in beside


@pytest.mark.parametrize("nested", ["direct calls", "executions"])
async def test_what_a_node_starts_has_ids_of_its_own_that_repeat_with_the_node(a, b, key, form, nested):
    async def starter(self):
        if nested == "direct calls":
            ids = [await b.apply(step_id), await b.apply(step_id)]
        else:
            async with asyncdag.compile(form(lambda: b.apply.bind(step_id))) as graph:
                ids = [await graph.execute(), await graph.execute()]
        self.board.note(key, (step_id(), *ids))
        return flaky(self, key)

    await run(form(lambda: a.run.bind(starter)), retries=1)
    first, second = await a.log(key)
    assert first == second
    assert len(set(first)) == 3


async def test_calls_to_different_targets_keep_their_ids_when_a_retry_makes_them_in_another_order(a, b, c, key, form):
    async def starter(self):
        order = [b, c] if asyncdag.current().attempt == 0 else [c, b]
        ids = {worker: await worker.apply(step_id) for worker in order}
        self.board.note(key, (ids[b], ids[c]))
        if asyncdag.current().attempt == 0:
            raise Flaky

    await run(form(lambda: a.run.bind(starter)), retries=1)
    first, second = await a.log(key)
    assert first == second
    assert len(set(first)) == 2
