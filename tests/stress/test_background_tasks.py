"""A task that outlives its call or its block does not pass the closed scope on: its executions get their own."""

import asyncio
import contextlib

import pytest
from support import Boom, Counter, cancel, start

import asyncdag

from .gauges import soon


async def count_in_the_scope():
    """Return how many executions have done this in the running one's scope."""
    counter = await asyncdag.current_state().create("counter", Counter, exist_ok=True)
    return await counter.add()


async def count_later(board, worker):
    """Once the gate opens, make calls and executions, and note what each found in its scope."""
    await board.opened("later")
    try:
        async with asyncdag.compile(lambda: worker.apply.bind(count_in_the_scope)) as graph:
            counts = [await worker.apply(count_in_the_scope) for _ in range(2)]
            counts += [await graph.execute() for _ in range(2)]
    except Exception as error:
        counts = [error]
    board.note("counts", tuple(counts))
    board.note("later", "done")


async def leave_a_task(self, worker, ending="return"):
    await count_in_the_scope()
    self.kept["task"] = asyncio.create_task(count_later(self.board, worker))
    if ending == "raise":
        raise Boom
    if ending == "hold":
        await self.hold("call")


async def counts_of_the_task(board):
    board.open("later")
    await board.until("later", "done")
    (counts,) = board.logs["counts"]
    return counts


async def test_a_task_outlives_a_call_that_returned(a, b, board):
    await a.run(leave_a_task, b)
    assert await counts_of_the_task(board) == (1, 1, 1, 1)


async def test_a_task_outlives_a_call_that_raised(a, b, board):
    with pytest.raises(Boom):
        await a.run(leave_a_task, b, "raise")
    assert await counts_of_the_task(board) == (1, 1, 1, 1)


async def test_a_task_outlives_a_call_that_was_cancelled(a, b, board):
    call = start(a.run(leave_a_task, b, "hold"))
    await board.until("call", "start")
    await cancel(call)
    await board.until("call", "cancelled")
    assert await counts_of_the_task(board) == (1, 1, 1, 1)


@pytest.mark.parametrize("options", [{}, {"retries": 1}, {"sequential": True}], ids=["plain", "retries", "sequential"])
async def test_a_task_outlives_a_node(a, b, board, options):
    async with asyncdag.compile(lambda: a.run.bind(leave_a_task, b), **options) as graph:
        await graph.execute()
    assert await counts_of_the_task(board) == (1, 1, 1, 1)


async def test_a_task_outlives_a_stream_that_its_reader_left(a, b, board):
    async def produce(self):
        await leave_a_task(self, b)
        try:
            yield "item"
            await asyncio.Event().wait()
        finally:
            self.board.note("stream", "closed")

    async with contextlib.aclosing(a.generate(produce)) as stream:
        assert await anext(stream) == "item"
    await board.until("stream", "closed")
    assert await counts_of_the_task(board) == (1, 1, 1, 1)


async def test_a_task_outlives_its_open_state_block(a, board):
    async with asyncdag.open_state():
        await a.apply(count_in_the_scope)
        task = start(count_later(board, a))
    assert await counts_of_the_task(board) == (1, 1, 1, 1)
    await task


async def test_a_task_outlives_a_block_inside_a_call_and_then_the_call(a, b, board):
    async def in_a_block(self):
        async with asyncdag.open_state():
            await leave_a_task(self, b)

    await a.run(in_a_block)
    assert await counts_of_the_task(board) == (1, 1, 1, 1)


async def test_a_task_shares_the_scope_of_its_call_for_as_long_as_that_runs(a, b, board):
    call = start(a.run(leave_a_task, b, "hold"))
    await board.until("call", "start")
    assert await counts_of_the_task(board) == (2, 3, 4, 5)
    board.open("call")
    await soon(call)


async def test_a_task_shares_the_scope_of_its_block_for_as_long_as_that_is_open(a, board):
    async with asyncdag.open_state():
        task = start(count_later(board, a))
        assert await counts_of_the_task(board) == (1, 2, 3, 4)
        await task
