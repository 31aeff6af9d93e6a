"""Exceptions, cancellation and `Return`."""

import asyncio
import contextlib

import anyio
import pytest
from support import Boom, Worker, cancel, describe, settle, start

import asyncdag

from .helpers import run


async def test_an_exception_is_raised_where_its_node_or_a_reader_is_awaited(a, b, key):
    async def pipeline():
        failing = a.fail.bind("first")
        early = b.record.bind(key, failing)
        for node in (early, failing, b.record.bind(key, early), failing["part"]):
            with pytest.raises(Boom, match="first") as caught:
                await node
            assert "node Worker.fail" in describe(caught.value)
        return b.echo.bind("recovered")

    assert await run(pipeline) == "recovered"
    assert await b.log(key) == []


async def test_a_failure_leaves_the_other_nodes_alone(a, b, key):
    async def pipeline():
        slow = b.hold.bind(key, "slow")
        await b.until(key, "start")
        with pytest.raises(Boom):
            await a.add.bind(slow, a.fail.bind())
        await settle(b)
        await b.open(key)
        return slow

    assert await run(pipeline) == "slow"


@pytest.mark.parametrize("kept", [False, True])
async def test_an_exception_that_was_never_shown_fails_the_execution_when_the_function_ends(a, b, key, kept):
    async def pipeline():
        nodes = [a.fail.bind("unseen")]
        if not kept:
            nodes.clear()
        await settle(a)
        await b.record.bind(key, "went on")
        return b.hold.bind(key)

    with pytest.raises(Boom, match="unseen"):
        await run(pipeline)
    assert (await b.log(key))[0] == "went on"


async def test_so_does_one_that_comes_after_the_function_has_ended(a, key):
    async def pipeline():
        a.fail.bind("late", a.hold.bind(key))

    execution = start(run(pipeline))
    await a.open(key)
    with pytest.raises(Boom, match="late"):
        await execution


async def test_an_exception_counts_as_shown_once_a_wait_that_depended_on_it_has_raised(a, b, key):
    async def pipeline():
        later = b.fail.bind("second", b.hold.bind(key))
        with pytest.raises(Boom, match="first"):
            await a.echo.bind([a.fail.bind("first"), later])
        await b.open(key)
        await b.until(key, "end")
        await settle(b)
        return "fine"

    assert await run(pipeline) == "fine"


async def test_or_has_been_cancelled(a, b, key):
    async def pipeline():
        later = b.fail.bind("unseen", b.hold.bind(key))
        wait = start(a.echo.bind(later))
        await b.until(key, "start")
        await cancel(wait)
        await b.open(key)
        await b.until(key, "end")
        await settle(b)
        return "fine"

    assert await run(pipeline) == "fine"


@pytest.mark.parametrize("limit", [asyncio.timeout, anyio.fail_after])
async def test_a_time_limit_cancels_the_nodes_behind_a_wait(a, b, key, limit):
    async def pipeline():
        documents = await a.echo.bind([1, 2])
        with contextlib.suppress(TimeoutError):
            async with contextlib.AsyncExitStack() as stack:
                scope = limit(None)
                scope = (
                    await stack.enter_async_context(scope) if limit is asyncio.timeout else stack.enter_context(scope)
                )
                expiry = start(expire(scope))
                documents = await a.echo.bind([b.hold.bind(key, document) for document in documents])
        await expiry
        await b.until(key, "cancelled", 2)
        return documents

    async def expire(scope):
        await b.until(key, "start", 2)
        scope.reschedule(0) if limit is asyncio.timeout else setattr(scope, "deadline", 0)

    assert await run(pipeline) == [1, 2]


async def test_a_node_whose_wait_was_cancelled_cannot_be_used(a, b, key):
    async def pipeline():
        node = a.hold.bind(key)
        wait = start(node)
        await a.until(key, "start")
        await cancel(wait)
        await a.until(key, "cancelled")
        for use in (lambda: node, lambda: node[0], lambda: b.echo.bind(node)):
            with pytest.raises(asyncdag.Error, match=r"Worker\.hold was cancelled"):
                await use()
        return "fine"

    assert await run(pipeline) == "fine"


@pytest.mark.parametrize("other", ["wait", "reader", "shield"])
async def test_unless_something_else_needs_it(a, b, key, other):
    async def pipeline():
        node = a.hold.bind(key, "value")
        wait = asyncio.shield(node) if other == "shield" else start(node)
        needer = {"wait": lambda: start(node), "reader": lambda: b.echo.bind(node), "shield": lambda: node}[other]()
        await a.until(key, "start")
        await cancel(wait)
        await settle(a)
        await a.open(key)
        return await needer, node

    assert await run(pipeline) == ("value", "value")
    assert await a.log(key) == ["start", "end"]


@pytest.mark.parametrize("how", ["dropped", "returned"])
async def test_a_node_whose_readers_were_cancelled_is_cancelled_once_it_cannot_be_used(a, b, key, how):
    nodes = []

    async def pipeline():
        nodes.append(a.hold.bind(key))
        wait = start(b.add.bind(nodes[0]))
        await a.until(key, "start")
        await cancel(wait)
        await settle(a)
        assert await a.log(key) == ["start"]
        if how == "dropped":
            nodes.clear()
            await a.until(key, "cancelled")

    await run(pipeline)
    await a.until(key, "cancelled")


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("kept", ["neither", "the write", "the failing node"])
@pytest.mark.parametrize("how", ["raises", "dies", "was dead", "the reader dies", "the reader was dead"])
async def test_a_failure_leaves_the_other_inputs_of_its_readers_to_finish(a, b, key, how, kept, retries):
    doomed = Worker.remote("doomed")
    await doomed.echo()

    async def end_it():
        await a.until(key, "start")
        asyncdag.kill(doomed)

    async def pipeline():
        write = a.record.bind(key, a.hold.bind(key, "written"))
        other = b.fail.bind() if how == "raises" else (b.echo if "reader" in how else doomed.hold).bind(key)
        nodes = {"the write": write, "the failing node": other}.get(kept)
        waits = [(doomed if "reader" in how else b).add.bind(write, other)]
        del write, other
        with pytest.raises((Boom, asyncdag.ActorDiedError)):
            await waits.pop()
        del nodes
        await settle(a, b)
        await a.open(key)

    if "was dead" in how:
        asyncdag.kill(doomed)
    await asyncio.gather(run(pipeline, retries=retries), end_it())
    assert await a.log(key) == ["start", "end", "written"]


async def test_an_exception_that_nobody_sees_is_logged(a, b, key, caplog):
    async def pipeline():
        with pytest.raises(Boom, match="seen"):
            await a.add.bind(a.fail.bind("seen"), b.fail.bind("missed", b.hold.bind(key)))
        await b.open(key)

    await run(pipeline)
    (message,) = [record.getMessage() for record in caplog.records if record.name == "asyncdag"]
    assert "Boom: missed" in message and "node Worker.fail" in message


async def test_cancelling_the_execution_cancels_the_function_and_then_its_nodes(a, b, key):
    async def pipeline():
        a.hold.bind(key)
        try:
            await a.hold.bind(key)
        finally:
            await b.record.bind(key, "cleaned up")

    execution = start(run(pipeline))
    await a.until(key, "start", 2)
    await cancel(execution)
    await a.until(key, "cancelled", 2)
    assert await b.log(key) == ["cleaned up"]


async def test_a_function_that_raises_cancels_its_nodes_and_the_waits_of_its_tasks(a, key):
    tasks = []

    async def pipeline():
        tasks.append(start(a.hold.bind(key)))
        await a.until(key, "start")
        a.record.bind(key, "never sent")
        raise Boom("in the function")

    with pytest.raises(Boom, match="in the function"):
        await run(pipeline)
    with pytest.raises(asyncio.CancelledError):
        await tasks[0]
    await a.until(key, "cancelled")
    assert await a.log(key) == ["start", "cancelled"]


@pytest.mark.parametrize("waits_for", ["it", "a reader", "a task group", "something else", "nothing"])
async def test_return_in_a_node_cancels_the_function_and_gives_the_result(a, b, key, waits_for):
    log = []

    async def pipeline():
        b.hold.bind(key)
        await b.until(key, "start")
        node = a.throw.bind(asyncdag.Return("early"))
        try:
            if waits_for == "nothing":
                return "late"
            if waits_for == "a task group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(asyncdag.resolve(node))
            await {"it": lambda: node, "a reader": lambda: b.echo.bind(node)}.get(waits_for, asyncio.Event().wait)()
        except asyncio.CancelledError:
            log.append(await a.echo.bind("cancelled"))
            raise

    assert await run(pipeline) == "early"
    assert log == ([] if waits_for == "nothing" else ["cancelled"])
    assert asyncio.current_task().cancelling() == 0
    await b.until(key, "cancelled")


async def test_the_function_can_raise_return_too():
    async def pipeline():
        raise asyncdag.Return("early")

    assert await run(pipeline) == "early"


async def test_a_failure_passes_down_a_long_chain(a, key):
    async def pipeline():
        nodes = [a.fail.bind("at the top", a.hold.bind(key))]
        for _ in range(3000):
            nodes.append(a.echo.bind(nodes[-1]))
        await a.open(key)
        await nodes[-1]

    with pytest.raises(Boom, match="at the top"):
        await run(pipeline)


@pytest.mark.parametrize("kept", [False, True])
async def test_when_resolve_raises_its_other_nodes_go_on(a, b, key, kept):
    async def pipeline():
        nodes = [b.hold.bind(key)]
        with pytest.raises(Boom):
            await asyncdag.resolve([a.fail.bind(), (nodes[0] if kept else nodes.pop())])
        await b.until(key, "start")
        await settle(b)
        await b.open(key)

    await run(pipeline)
    assert await b.log(key) == ["start", "end"]


async def test_cancelling_one_wait_for_a_chain_cancels_all_of_it(a, key):
    async def pipeline():
        nodes = [a.hold.bind(key)]
        for _ in range(50):
            nodes.append(a.echo.bind(nodes[-1]))
        wait = start(asyncdag.resolve(nodes))
        await a.until(key, "start")
        await cancel(wait)
        await a.until(key, "cancelled")

    await run(pipeline)
