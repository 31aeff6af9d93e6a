"""An execution never mixes two results of one node. `ticket` gives another at each run, so that a mix shows."""

import asyncio

import pytest
from support import Worker, crash, settle, start

import asyncdag

from .helpers import flaky, run, ticket


def noted(self, key, value):
    """For `Worker.run`: count this run, and pass the value on."""
    self.board.note(key, "run")
    return value


async def hold_and_fail_once(self, key, value):
    return flaky(self, key, await self.hold(key, value))


async def test_both_branches_of_a_diamond_have_the_same_result_of_a_producer_that_died(a, phoenix, key, form):
    def diamond():
        top = phoenix.apply.bind(ticket)
        return a.run.bind(noted, key, top), phoenix.apply.bind(lambda value: a.hold((key, "right"), value), top)

    execution = start(run(form(diamond), retries=1))
    await asyncio.gather(a.until(key, "run"), a.until((key, "right"), "start"))
    await crash(phoenix, restart=True)
    await a.open((key, "right"))
    left, right = await execution
    assert left == right


async def test_a_result_that_is_only_on_its_way_out_of_the_execution_has_not_been_seen(a, phoenix, key, on_local):
    kept = []

    async def pipeline():
        top = phoenix.apply.bind(ticket)
        left = a.run.bind(noted, key, top)
        right = phoenix.apply.bind(lambda value: a.hold((key, "right"), value), top)
        kept.extend([top, left, right, a.record.bind((key, "read"), right["id"])])
        return left

    execution = start(run(pipeline, retries=1))
    await a.until((key, "right"), "start")
    await a.until(key, "run")
    await settle(a)
    await crash(phoenix, restart=True)
    await a.open((key, "right"))
    assert [(await execution)["id"]] == await a.log((key, "read"))


async def test_a_fixed_graph_returns_the_result_that_its_readers_had(a, phoenix, key, on_local):
    def pipeline():
        top = phoenix.apply.bind(ticket)
        return top, phoenix.apply.bind(lambda value: a.hold(key, value), top)

    execution = start(run(pipeline, retries=1))
    await a.until(key, "start")
    await crash(phoenix, restart=True)
    await a.open(key)
    returned, read = await execution
    assert returned == read


@pytest.mark.parametrize("gives", ["stream", "copy=False"])
async def test_the_readers_of_a_value_that_is_made_anew_for_a_retry_all_have_the_new_one(a, b, key, form, gives):
    async def tickets(self):
        yield ticket()

    async def read(value):
        return [item async for item in value] if gives == "stream" else value

    async def read_and_note(self, value):
        return noted(self, key, await read(value))

    async def read_and_fail_once(self, value):
        value = await read(value)
        await b.until(key, "run")
        return flaky(self, key, value)

    def pipeline():
        top = a.generate.bind(tickets) if gives == "stream" else a.apply.options(copy=False).bind(ticket)
        return b.run.bind(read_and_note, top), a.run.bind(read_and_fail_once, top)

    left, right = await run(form(pipeline), retries=1)
    assert left == right


@pytest.mark.parametrize("retries", [0, 1])
async def test_an_awaited_value_stays_the_nodes_value_when_its_producer_dies(a, phoenix, retries):
    async def pipeline():
        node = phoenix.apply.bind(ticket)
        seen = dict(await node)
        await crash(phoenix, restart=True)
        return seen, await node["id"], await a.echo.bind(node), await phoenix.echo.bind(node["id"]), node

    seen, *later = await run(pipeline, retries=retries)
    assert later == [seen["id"], seen, seen["id"], seen]


async def test_an_awaited_value_outlasts_a_producer_that_is_dead_for_good(a, on_local):
    mortal = Worker.remote()

    async def pipeline():
        node = mortal.apply.bind(ticket)
        seen = await node
        await crash(mortal, restart=False)
        return seen, a.echo.bind(node)

    seen, passed_on = await run(pipeline)
    assert passed_on == seen


async def test_what_the_function_does_to_an_awaited_value_does_not_reach_readers_after_a_death(a, phoenix, on_local):
    async def pipeline():
        node = phoenix.echo.bind([1, 2])
        (await node).append("the function's own")
        before = await a.echo.bind(node)
        await crash(phoenix, restart=True)
        return before, a.echo.bind(node)

    assert await run(pipeline, retries=1) == ([1, 2], [1, 2])


async def test_an_awaited_value_that_was_not_copied_is_made_anew_after_a_death(a, phoenix, key, on_local):
    async def pipeline():
        node = phoenix.apply.options(copy=False).bind(lambda: a.record(key, "made"))
        await node
        await crash(phoenix, restart=True)
        return phoenix.echo.bind(node)

    assert await run(pipeline, retries=1) == "made"
    assert await a.log(key) == ["made"] * 2


async def test_the_readers_of_a_result_that_nobody_saw_run_again_when_it_changes(a, b, phoenix, key):
    async def pipeline():
        top = phoenix.apply.bind(ticket)
        reader = a.run.bind(noted, key, top)
        indirect = b.echo.bind(reader)
        last = b.record.bind(key, "finished", indirect)
        await b.until(key, "finished")
        await crash(phoenix, restart=True)
        late = await a.echo.bind(top)
        return late, await reader, await indirect, await last

    late, direct, indirect, _ = await run(pipeline, retries=1)
    assert late == direct == indirect
    assert await a.log(key) == ["run"] * 2


async def test_the_readers_of_a_result_that_comes_out_the_same_do_not_run_again(a, phoenix, key, on_local):
    async def pipeline():
        top = phoenix.echo.bind({"id": 7, "kind": "ticket"})
        seen = await top["id"], await a.run.bind(noted, key, top["kind"])
        await crash(phoenix, restart=True)
        return seen, a.echo.bind(top)

    assert await run(pipeline, retries=1) == ((7, "ticket"), {"id": 7, "kind": "ticket"})
    assert await a.log(key) == ["run"]


@pytest.mark.parametrize("trace", ["a part was seen", "a reader was seen", "a finished reader was dropped"])
async def test_a_result_that_changes_after_it_has_left_a_trace_is_recovery_failed(a, phoenix, key, on_local, trace):
    async def pipeline():
        top = phoenix.apply.bind(ticket)
        if trace == "a part was seen":
            await top["id"]
        elif trace == "a reader was seen":
            reader = a.echo.bind(a.echo.bind(top))
            await reader
        else:
            a.run.bind(noted, key, top)
            await a.until(key, "run")
            await a.echo.bind()
        await crash(phoenix, restart=True)
        return await a.echo.bind(top)

    with pytest.raises(asyncdag.RecoveryFailed):
        await run(pipeline, retries=3)


async def test_a_stream_that_must_run_again_after_one_readers_result_was_seen_is_recovery_failed(a, b, key):
    async def read_and_fail_once(self, items):
        items = [item async for item in items]
        await self.hold(key)
        return flaky(self, key, items)

    async def pipeline():
        items = a.count.bind(key, 3)
        quick, slow = a.collect.bind(items), b.run.bind(read_and_fail_once, items)
        await quick
        await b.open(key)
        return await slow

    with pytest.raises(asyncdag.RecoveryFailed):
        await run(pipeline, retries=3)


async def test_a_long_chain_through_streams_gives_its_last_value_with_retries(a, key):
    async def following(self, number):
        yield number + 1

    async def pipeline():
        node = 0
        for _ in range(20):
            node = a.collect.bind(a.generate.bind(following, node))[0]
        await a.echo.bind(node)
        return node

    assert await run(pipeline, retries=1) == 20


async def return_and_block(self, key, value):
    """The first time, block the loop in the very iteration in which the call ends."""
    if not await self.log(key):
        await self.hold(key)
        loop = asyncio.get_running_loop()
        resumed = loop.create_future()
        loop.call_soon(lambda: (resumed.set_result(None), loop.call_soon(self.block, (key, "loop"))))
        await resumed
    return value


async def test_a_node_that_waits_for_a_value_gets_it_though_a_retry_replaces_that_at_once(a, b, key):
    async def pipeline():
        top = a.apply.options(copy=False).bind(ticket)
        copy, user = b.run.bind(return_and_block, (key, "copy"), top), a.run.bind(hold_and_fail_once, key, top)
        await b.until((key, "copy"), "start")
        return copy, user, b.whoami.options(after=copy).bind()

    execution = start(run(pipeline, retries=1))
    await b.until((key, "copy"), "start")
    await settle(b)
    await b.open.options(concurrency_group="wide")((key, "copy"))
    await b.until.options(concurrency_group="wide")(((key, "copy"), "loop"), "start")
    await settle(a)
    await a.open(key)
    await a.until(key, "start", 2)
    await b.open.options(concurrency_group="wide")(((key, "copy"), "loop"))
    copied, used, _ = await execution
    assert copied == used


async def test_a_result_that_has_come_for_an_unfinished_wait_is_made_again_with_its_source(a, phoenix, key):
    async def pipeline():
        top = phoenix.apply.options(copy=False).bind(ticket)
        near = phoenix.echo.bind(top)
        return await asyncdag.resolve((near, a.run.options(after=near).bind(hold_and_fail_once, key, top)))

    execution = start(run(pipeline, retries=3))
    await a.until(key, "start")
    await settle(phoenix)
    await crash(phoenix, restart=True)
    await a.open(key)
    near, far = await execution
    assert near == far


async def test_a_retry_that_would_mix_results_names_the_value_that_cannot_be_compared(a, b, key):
    async def pipeline():
        top = a.apply.options(copy=False).bind(ticket)
        copy, user = b.echo.bind(top), a.run.bind(hold_and_fail_once, key, top)
        await copy
        await a.open(key)
        return user

    with pytest.raises(asyncdag.RecoveryFailed, match=r"The node Worker\.apply would have to run again"):
        await run(pipeline, retries=1)
