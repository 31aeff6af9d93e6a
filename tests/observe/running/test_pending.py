import asyncio
import linecache

from support import cancel, start

import asyncdag


class Batching(asyncdag.Actor):
    @asyncdag.batch(max_size=2, max_wait=600)
    async def wait(self, items):
        await asyncio.Event().wait()


def source(node):
    return linecache.getline(node.file, node.line).strip()


async def pending_when(graph, text):
    while text not in str(pending := await graph.pending()):
        pass
    return pending


async def test_a_waiting_node_is_shown_with_its_file_and_line(a, b, key):
    async with asyncdag.compile(lambda x: b.add.bind(a.hold.bind(key, 1), x)) as graph:
        assert not await graph.pending()
        execution = start(graph.execute(2))
        (pending,) = await pending_when(graph, "in hold")
        hold, add = pending.nodes
        assert source(hold) == "await asyncio.wrap_future(self.board.gate(key))"
        assert f'support.py", line {hold.line}' in str(pending)
        assert (add.name, add.state) == ("Worker.add", "waiting for Worker.hold")
        await a.open(key)
        assert await execution == 3
        assert str(await graph.pending()) == "No execution is in flight."


async def test_it_answers_while_a_node_blocks_the_default_loop(a, key):
    until, release = a.until.options(concurrency_group="wide"), a.open.options(concurrency_group="wide")
    async with asyncdag.compile(lambda: a.block.bind(key)) as graph:
        first = start(graph.execute())
        await until(key, "start")
        second = start(graph.execute())
        blocking, unread = await graph.pending()
        await release(key)
        await asyncio.gather(first, second)
    assert blocking.nodes[0].state == "holding its loop"
    assert source(blocking.nodes[0]) == "self.board.gate(key).result(timeout=60)"
    assert unread.state == "waiting for a loop to read its messages"


async def test_waits_for_a_slot_and_for_admission_are_told_apart(a, key):
    async with asyncdag.compile(lambda: a.hold.bind(key), concurrency_group="compute", max_in_flight=2) as graph:
        executions = [start(graph.execute()) for _ in range(3)]
        running, queued, outside = await pending_when(graph, "a slot")
        await a.open(key)
        await asyncio.gather(*executions)
    assert (running.nodes[0].state, running.nodes[0].loop) == ("running", "group compute")
    assert queued.nodes[0].state == "waiting for a slot"
    assert "max_in_flight" in outside.state


async def test_the_line_is_the_innermost_of_the_users_code_even_inside_generators(a, b):
    async def inner(worker):
        yield asyncdag.current().execution
        await asyncio.Event().wait()

    async with asyncdag.compile(lambda: b.doubled.bind(a.generate.bind(inner))) as graph, graph.stream() as items:
        doubled_id = await anext(items)
        (pending,) = await pending_when(graph, "an item from Worker.generate")
    assert 2 * pending.execution == doubled_id
    assert [source(node) for node in pending.nodes] == ["await asyncio.Event().wait()", "async for item in items:"]


async def test_a_producer_that_is_ahead_waits_for_its_reader(a, key):
    async with asyncdag.compile(lambda: a.count.bind(key)) as graph, graph.stream():
        (pending,) = await pending_when(graph, "its slowest reader")
    assert source(pending.nodes[0]) == "yield number"


async def test_an_item_waits_for_its_batch_and_then_runs_in_it():
    batching = Batching.remote()
    async with asyncdag.compile(lambda x: batching.wait.bind(x)) as graph:
        first = start(graph.execute(1))
        await pending_when(graph, "waiting for its batch")
        second = start(graph.execute(2))
        pending = await pending_when(graph, "running in a batch")
        assert [source(execution.nodes[0]) for execution in pending] == ["await asyncio.Event().wait()"] * 2
        await cancel(first)
        await cancel(second)


async def test_a_sequential_graph_shows_what_its_order_holds_up(a, key):
    async with asyncdag.compile(lambda: a.hold.bind(key), sequential=True) as graph:
        first, second = start(graph.execute()), start(graph.execute())
        await pending_when(graph, "waiting for the execution before")
        await asyncio.gather(a.open(key), first, second)


async def test_a_node_that_outlasts_its_cancelled_execution_is_shown(a, key):
    async def linger(worker):
        try:
            await worker.hold(key)
        finally:
            await worker.hold(key)

    async with asyncdag.compile(lambda: a.run.bind(linger)) as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
        await cancel(execution)
        (pending,) = await graph.pending()
        await a.open(key)
    assert pending.state == "over, but these nodes have not ended"


async def test_each_replica_of_a_pool_is_asked(a, b, key):
    both = asyncdag.pool([a, b])
    async with asyncdag.compile(lambda: both.hold.bind(key)) as graph:
        executions = [start(graph.execute()) for _ in range(2)]
        await asyncio.gather(a.until(key, "start"), b.until(key, "start"))
        assert [execution.nodes[0].function for execution in await graph.pending()] == ["hold", "hold"]
        await asyncio.gather(a.open(key), b.open(key), *executions)
