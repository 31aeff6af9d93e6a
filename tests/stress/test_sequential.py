"""A sequential graph keeps one order, whatever becomes of the loops that run it."""

import asyncio
import threading

import pytest
import uvloop
from support import cancel, start

import asyncdag
from asyncdag._transport import service

from .gauges import soon


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


async def test_executions_run_on_in_order_after_their_loop_has_closed(a, b, board, run):
    async def leave_two_behind():
        executions = [start(graph.execute(number)) for number in range(2)]
        await board.until("held", "start")
        for execution in executions:
            await cancel(execution)

    async with asyncdag.compile(lambda x: b.record.bind("order", a.hold.bind("held", x)), sequential=True) as graph:
        await asyncio.to_thread(run, leave_two_behind())
        later = start(graph.execute(2))
        await a.open("held")
        assert await soon(later) == 2
    assert board.logs["order"] == [0, 1, 2]


async def test_a_loop_that_blocks_holds_up_neither_its_own_execution_nor_later_ones(a, board, run):
    blocked, released = threading.Event(), threading.Event()

    async def execute_and_block():
        await graph.execute(0)
        execution = start(graph.execute(1))
        await asyncio.sleep(0)
        blocked.set()
        released.wait()
        return await execution

    async with asyncdag.compile(lambda x: a.record.bind("order", x), sequential=True) as graph:
        elsewhere = start(asyncio.to_thread(run, execute_and_block()))
        try:
            await asyncio.to_thread(blocked.wait)
            await board.until("order", 1)
            assert await soon(graph.execute(2)) == 2
        finally:
            released.set()
        assert await elsewhere == 1


async def test_loops_that_execute_at_once_each_keep_their_order_and_get_their_own_results(a, board, run):
    async def execute_all(name):
        for first in range(0, 300, 3):
            values = [(name, number) for number in range(first, first + 3)]
            assert await asyncio.gather(*map(graph.execute, values)) == values

    async with asyncdag.compile(lambda x: a.record.bind("order", x), sequential=True) as graph:
        await soon(asyncio.gather(execute_all("here"), *[asyncio.to_thread(run, execute_all(name)) for name in "xy"]))
    for name in ("here", "x", "y"):
        assert [number for whose, number in board.logs["order"] if whose == name] == list(range(300))


async def test_a_waiting_loop_sends_and_receives_on_its_own_thread(a, monkeypatch):
    async with asyncdag.compile(lambda x: a.echo.bind(x), sequential=True) as graph:
        posted, post = [], service.post
        monkeypatch.setattr(service, "post", lambda loop, *call: posted.append(loop) or post(loop, *call))
        for number in range(200):
            assert await graph.execute(number) == number
    # The library's thread still gets the GIL every few milliseconds, and may then find a result first.
    assert posted.count(asyncio.get_running_loop()) < 100


async def test_a_signal_handler_finds_its_own_loop_and_can_shut_down_in_the_middle_of_a_read(a, monkeypatch):
    found, wake = [], service.wake

    def handle_a_signal(future):
        if threading.current_thread() is threading.main_thread() and not found:
            found.append(asyncio.get_running_loop())
            asyncdag.shutdown()
        wake(future)

    graph = await asyncdag.compile(lambda x: a.echo.bind(x), sequential=True)
    await graph.execute(0)
    monkeypatch.setattr(service, "wake", handle_a_signal)
    while not found:
        assert await graph.execute(1) == 1
    assert found == [asyncio.get_running_loop()]


async def test_a_loop_reads_no_results_while_another_loop_waits_for_one(a, b, board, run, monkeypatch):
    async with (
        asyncdag.compile(lambda: a.hold.bind("held"), sequential=True) as slow,
        asyncdag.compile(lambda x: b.echo.bind(x), sequential=True) as quick,
    ):
        elsewhere = start(asyncio.to_thread(run, slow.execute()))
        await board.until("held", "start")
        guest, reads = service.loop(service.Guest), []
        while not guest.expected:
            await b.echo()
        monkeypatch.setattr(guest, "serve_sockets", lambda: reads.append(threading.current_thread()))
        assert [await quick.execute(number) for number in range(50)] == list(range(50))
        assert threading.current_thread() not in reads
        monkeypatch.undo()
        await a.open("held")
        await soon(elsewhere)


async def test_the_thread_of_sequential_graphs_sleeps_when_they_are_idle(a):
    async with asyncdag.compile(lambda x: a.echo.bind(x), sequential=True) as graph:
        await graph.execute(0)
        async with asyncio.timeout(10):
            while (guest := service.loop(service.Guest))._waiting_on is not guest._watching:
                await asyncio.sleep(0.01)


async def test_a_new_deployment_does_not_overtake_the_executions_on_the_old_one(a, board):
    async with asyncdag.compile(lambda x: a.hold.bind("held", x), sequential=True) as graph:
        first = start(graph.execute(0))
        await board.until("held", "start")
        (deployment,) = graph._executor.deployments()
        deployment.retire()
        second = start(graph.execute(1))
        for _ in range(20):
            await a.echo()
        await a.open("held")
        assert await soon(asyncio.gather(first, second)) == [0, 1]
    assert board.logs["held"] == ["start", "end"] * 2
