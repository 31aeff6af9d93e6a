import asyncio
import collections
import contextlib
import dataclasses
import logging
import os
import threading

import pytest
from support import Counter, Worker, cancel, start

import asyncdag
from asyncdag._interfaces import Backend
from asyncdag._parts import parts
from asyncdag._snapshot import report_builder
from asyncdag._snapshot.traffic import Traffic
from asyncdag._transport import service
from asyncdag._worker import full_loops

GATE = threading.Semaphore(0)


async def forever(*_):
    await asyncio.Event().wait()


class Peer(asyncdag.Actor):
    async def run(self, function, *args):
        return await function(*args)

    async def nothing(self):
        pass

    async def hang(self, *_):
        await forever()

    async def trickle(self):
        yield await forever()

    @asyncdag.batch(max_size=1, max_wait=0)
    async def batched(self, works):
        return [await work() for work in works]

    async def batch_on_self(self):
        await self.batched(forever)


@contextlib.asynccontextmanager
async def hanging(*awaitables):
    tasks = [start(awaitable) for awaitable in awaitables]
    try:
        yield
    finally:
        for task in tasks:
            await cancel(task)


async def snapshot_with(*texts):
    """Return the first snapshot whose printed form has all of these texts."""
    while True:
        snapshot = await asyncdag.snapshot(timeout=60)
        if all(text in str(snapshot) for text in texts):
            return snapshot


def chain(snapshot, method):
    """Return the calls from the oldest of a method down to the last one that it waits for."""
    by_id, found = {call.id: call for call in snapshot.calls}, []
    call = next(call for call in snapshot.calls if call.method == method)
    while call is not None and call not in found:
        found.append(call)
        call = by_id.get(next(iter(call.waits_for), call.behind))
    return found


async def execute(function, **options):
    async with asyncdag.compile(function, **options) as graph:
        await graph.execute()


async def directly(peer):
    await peer.hang()


async def in_gather(peer):
    await asyncio.gather(peer.hang(), asyncio.sleep(0))


async def in_task_group(peer):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(directly(peer))


async def with_wait_for(peer):
    await asyncio.wait_for(peer.hang(), 600)


async def through_a_pool(peer):
    await asyncdag.pool([peer]).hang()


async def in_a_graph_with_retries(peer):
    await execute(lambda: peer.hang.bind(), retries=2)


async def in_a_sequential_graph(peer):
    await execute(lambda: peer.hang.bind(), sequential=True)


async def in_a_function_that_awaits(peer):
    async def function():
        await peer.hang.bind()

    await execute(function)


async def after_a_function_has_returned(peer):
    async def function():
        peer.hang.bind()

    await execute(function)


async def for_an_item(peer):
    await anext(peer.trickle())


async def for_an_item_in_a_function(peer):
    async def function():
        async for _ in peer.trickle.bind():
            pass

    await execute(function)


async def for_an_item_of_a_stream_that_was_sent_earlier(peer):
    async def function():
        items = peer.trickle.bind()
        await peer.nothing()
        async for _ in items:
            pass

    await execute(function)


async def for_a_batch(peer):
    await peer.batched(forever)


async def for_a_batch_on_self(peer):
    await peer.batch_on_self()


@pytest.mark.parametrize(
    "wait",
    [
        directly,
        in_gather,
        in_task_group,
        with_wait_for,
        through_a_pool,
        in_a_graph_with_retries,
        in_a_sequential_graph,
        in_a_function_that_awaits,
        after_a_function_has_returned,
        for_an_item,
        for_an_item_in_a_function,
        for_an_item_of_a_stream_that_was_sent_earlier,
        for_a_batch,
        for_a_batch_on_self,
    ],
)
async def test_each_way_of_waiting_leads_to_the_line_that_holds_it_up(wait):
    async with hanging(Peer.remote().run(wait, Peer.remote())):
        while True:  # The actors are asked one after another, so a single snapshot may have only the end of the chain.
            calls = chain(await snapshot_with("in forever", "Peer.run"), "Peer.run")
            if calls[-1].function == "forever":
                break
    assert calls[0].actor != calls[-1].actor
    assert calls[-1].source == "await asyncio.Event().wait()"
    assert not any(call.deadlocked for call in calls)


async def call(peer, *args):
    await peer.run(*args)


async def call_in_function(peer, *args):
    async def function():
        await peer.run.bind(*args)

    await execute(function)


async def call_in_batch(peer, *args):
    await peer.batched(lambda: args[0](*args[1:]))


async def call_remotely(peer, *args):
    await peer.run.remote(*args)


async def gather_remotely(peer, *args):
    await asyncio.gather(peer.run.remote(*args))


@pytest.mark.parametrize("back", [call, call_in_function, call_in_batch, call_remotely, gather_remotely])
async def test_a_cycle_through_a_full_loop_is_marked_and_those_queued_outside_it_are_not(back):
    full, roomy = Peer.options(max_concurrency=1).remote(), Peer.remote()
    async with hanging(full.run(call, roomy, back, full, forever)):
        await snapshot_with("DEADLOCK")
        async with hanging(full.hang()):
            snapshot = await snapshot_with("Peer.hang", "\n  waiting for a slot")
    asyncdag.kill(full)  # A `.remote()` call goes on when its caller is cancelled.
    outside, *cycle = chain(snapshot, "Peer.hang")
    assert [call.deadlocked for call in (outside, *cycle)] == [False, True, True, True]


async def shielded(*args):
    async with hanging(task := start(call(*args))):
        await asyncio.shield(task)


def waited(*others, **options):
    """Return a function like `call`, which gives its call to `asyncio.wait` along with what `others` make of it."""

    async def wait(*args):
        tasks = [start(call(*args)), *[start(other(*args)) for other in others]]
        async with hanging(*tasks):
            await asyncio.wait(tasks, **options)

    return wait


@pytest.mark.parametrize(
    "through",
    [shielded, waited(), waited(call), waited(shielded), waited(return_when=asyncio.FIRST_COMPLETED)],
    ids=["shield", "wait", "wait for two", "wait for a shield", "the first of one"],
)
async def test_a_cycle_through_shield_or_wait_is_marked(through):
    full = Peer.options(max_concurrency=1).remote()
    async with hanging(full.run(through, Peer.remote(), call, full, forever)):
        await snapshot_with("DEADLOCK: waiting for a slot")


@pytest.mark.parametrize(
    "through",
    [
        waited(timeout=600),
        waited(lambda peer, *_: peer.hang(), return_when=asyncio.FIRST_COMPLETED),
        waited(forever),
        waited(lambda *_: asyncio.Future()),
    ],
    ids=["a timeout", "the first of two", "another task", "a plain future"],
)
async def test_a_cycle_is_no_deadlock_through_a_wait_that_needs_more_or_less_than_its_calls(through):
    full = Peer.options(max_concurrency=1).remote()
    async with hanging(full.run(through, Peer.remote(), call, full, forever)):
        await snapshot_with("waiting for a slot", "shown above")
        assert "DEADLOCK" not in str(await snapshot_with("waiting for a slot", "shown above"))


async def test_a_cycle_is_no_deadlock_while_another_holder_of_a_slot_may_end(key):
    full, roomy, witness = Peer.options(max_concurrency=2).remote(), Peer.remote(), Worker.remote()
    other = start(full.run(lambda: witness.hold(key)))
    await witness.until(key, "start")
    cycle = start(full.run(call, roomy, call, full, asyncio.sleep, 0))
    assert "DEADLOCK" not in str(await snapshot_with("waiting for a slot"))
    await asyncio.gather(witness.open(key), other, cycle)


async def test_a_cycle_is_no_deadlock_if_a_call_only_started_the_next_one():
    async def in_the_background(*args):
        async with hanging(call(*args)):
            await forever()

    full = Peer.options(max_concurrency=1).remote()
    async with hanging(full.run(in_the_background, Peer.remote(), call, full, forever)):
        assert "DEADLOCK" not in str(await snapshot_with("waiting for a slot", "in forever"))


@pytest.mark.parametrize("other", [lambda _: asyncio.Future(), lambda peer: peer.hang.remote()])
async def test_a_cycle_is_no_deadlock_if_a_call_awaits_something_other_than_its_remote_call(other):
    async def send_and_wait(peer, *args):
        peer.run.remote(*args)
        await other(peer)

    full, roomy = Peer.options(max_concurrency=1).remote(), Peer.remote()
    async with hanging(full.run(send_and_wait, roomy, call, full, forever)):
        await snapshot_with("waiting for a slot", "shown above")
        assert "DEADLOCK" not in str(await snapshot_with("waiting for a slot", "shown above"))
    asyncdag.kill(roomy)


async def test_a_remote_call_is_shown_beneath_the_batch_that_made_it():
    back = Peer.remote()
    async with hanging(Peer.remote().batched(lambda: asyncio.wait_for(back.hang.remote(), 600))):
        await snapshot_with("└─ Peer.hang")
    asyncdag.kill(back)


async def test_a_cycle_through_a_mesh_is_marked():
    mesh = asyncdag.mesh(Peer, 2).remote()
    async with hanging(mesh.run(call, Peer.remote(), call, mesh, forever)):
        await snapshot_with("DEADLOCK: waiting for its ranks", "DEADLOCK: waiting for a slot")
    asyncdag.kill(mesh)


async def pending_with(graph, text):
    while text not in str(pending := await graph.pending()):
        pass
    return pending


async def test_pending_shows_the_chain_beneath_a_node():
    a, b, c = Peer.remote(), Peer.remote(), Peer.remote()
    async with asyncdag.compile(lambda: a.run.bind(call, b, directly, c)) as graph, hanging(graph.execute()):
        (execution,) = await pending_with(graph, "in forever")
    (first,) = execution.nodes
    (second,) = first.waits_for
    (third,) = second.waits_for
    assert [node.function for node in (first, second, third)] == ["call", "directly", "forever"]
    assert str(execution).splitlines()[-1].startswith("      Peer.hang (Peer (pid ")


async def test_pending_gives_the_chain_beneath_a_call_once_however_many_wait_for_it():
    full = Peer.options(max_concurrency=1).remote()
    async with asyncdag.compile(lambda: full.nothing.bind()) as graph, hanging(full.run(directly, Peer.remote())):
        await snapshot_with("in forever")
        async with hanging(graph.execute(), graph.execute()):
            await snapshot_with("2 calls of Peer.nothing", "waiting for a slot")
            holders = [execution.nodes[0].waits_for[0] for execution in await pending_with(graph, "in forever")]
    assert [(holder.function, len(holder.waits_for)) for holder in holders] == [("directly", 1), ("directly", 0)]


async def test_pending_does_not_ask_an_actor_that_its_nodes_do_not_wait_for(monkeypatch):
    a, b, unrelated, asked = Peer.remote(), Peer.remote(), Worker.remote(), set()
    await unrelated.echo()
    async with asyncdag.compile(lambda: a.run.bind(call_remotely, b, forever)) as graph, hanging(graph.execute()):
        while "holding" in str(await snapshot_with("in forever", "in call_remotely")):
            pass
        make = report_builder._ReportBuilder
        monkeypatch.setattr(
            report_builder, "_ReportBuilder", lambda process: asked.add(process.spec.name) or make(process)
        )
        assert "in forever" in str(await graph.pending())
    asyncdag.kill(b)
    assert asked == {"Peer"}


async def test_pending_marks_a_deadlock():
    a, b = Peer.options(max_concurrency=1).remote(), Peer.remote()
    async with asyncdag.compile(lambda: a.run.bind(call, b, directly, a)) as graph, hanging(graph.execute()):
        (execution,) = await pending_with(graph, "DEADLOCK, waiting for a slot")
    assert execution.nodes[0].deadlocked


async def test_a_chain_that_is_longer_than_the_recursion_limit_is_printed():
    async def descend(peer, levels):
        if levels:
            await peer.run(descend, peer, levels - 1)
        GATE.release()
        await forever()

    peer = Peer.options(max_concurrency=2000).remote()
    async with asyncdag.compile(lambda: peer.run.bind(descend, peer, 1100)) as graph, hanging(graph.execute()):
        await asyncio.to_thread(GATE.acquire)
        assert len((await snapshot_with("in forever")).calls) == 1101
        assert "in descend" in str(await graph.pending())


async def test_a_call_that_awaits_on_a_blocked_loop_is_behind_what_blocks_it_even_a_background_task():
    class Blocker(Peer):
        async def block_soon(self):
            async def block():
                GATE.acquire()

            self.task = asyncio.create_task(block())
            await asyncio.sleep(0.01)

    running = start(Blocker.remote().block_soon())
    snapshot = await snapshot_with("a task of Blocker")
    GATE.release()
    await running
    assert str(snapshot).splitlines()[-1].startswith("A script may have made more, which Blocker (pid")
    assert [call.function for call in chain(snapshot, "Blocker.block_soon")] == ["block_soon", "block"]


async def test_an_actor_that_hangs_as_it_starts_is_shown_there_and_so_are_the_calls_that_wait_for_it():
    class Slow(Peer):
        def __init__(self):
            GATE.acquire()

        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            await asyncio.to_thread(GATE.acquire)
            yield

    async with hanging(Peer.remote().run(directly, Slow.remote())):
        snapshot = await snapshot_with("in __init__: GATE.acquire()", "waiting for its actor, which is starting")
        assert [(actor.class_name, actor.state) for actor in snapshot.actors] == [
            ("Peer", "running"),
            ("Slow", "starting"),
        ]
        GATE.release()
        await snapshot_with("Slow.lifespan", "in lifespan: await asyncio.to_thread(GATE.acquire)")
        GATE.release()
        await snapshot_with("Slow.hang", "in forever")


async def test_a_remote_call_that_its_actor_has_not_begun_leads_to_the_reason():
    class Slow(Peer):
        def __init__(self):
            GATE.acquire()

        def block(self):
            GATE.acquire()

    async def ask(peer):
        await peer.nothing.remote()

    front, slow = Peer.remote(), Slow.remote()
    asking = start(front.run(ask, slow))
    await snapshot_with("└─ Slow.", "waiting for its actor, which is starting")
    GATE.release()
    await asking
    blocking = start(slow.block())
    await snapshot_with("in block")
    asking = start(front.run(ask, slow))
    snapshot = await snapshot_with("└─ Slow.nothing", "└─ Slow.block")
    GATE.release()
    await asyncio.gather(asking, blocking)
    assert [call.method for call in chain(snapshot, "Peer.run")] == ["Peer.run", "Slow.nothing", "Slow.block"]


async def test_an_execution_that_waits_at_a_barrier_in_its_function_is_shown():
    async def function():
        await (await asyncdag.current_state().create("counter", Counter)).meet(2)

    async with asyncdag.compile(function) as graph, hanging(graph.execute()):
        (waiting,) = (await snapshot_with("waiting at a barrier")).calls
    assert (waiting.method, "barrier=True" in waiting.source) == ("counter.meet", True)


async def test_the_records_are_frozen_and_follow_restarts_and_deaths():
    kept, lost = Worker.options(name="kept", max_restarts=1).remote(), Worker.remote()
    await asyncio.gather(kept.echo(), lost.echo())
    asyncdag.kill(kept, restart=True)
    asyncdag.kill(lost)
    await kept.echo()
    (actor,) = (await asyncdag.snapshot(timeout=60)).actors
    assert (actor.name, actor.restarts, actor.state) == ("kept", 1, "running")
    assert {loop.group: loop.limit for loop in actor.loops} == {None: 1000, "compute": 1, "pair": 2, "wide": 100}
    with pytest.raises(dataclasses.FrozenInstanceError):
        actor.restarts = 0


async def test_an_actor_that_cannot_describe_itself_is_named_and_goes_on_serving(monkeypatch):
    worker = Worker.remote()
    await worker.echo()
    monkeypatch.setattr(report_builder, "WaitFinder", None)
    assert "is not answering: it could not describe itself: TypeError" in str(await asyncdag.snapshot(timeout=60))
    assert await Peer.remote().run(lambda: worker.echo(1)) == 1


async def test_an_answer_that_holds_anything_but_records_is_refused_and_runs_nothing(monkeypatch, tmp_path):
    class Odd:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    worker = Worker.remote()
    await worker.echo()
    monkeypatch.setattr(report_builder, "ActorReport", lambda *_: Odd())
    assert "is not answering: its answer could not be read" in str(await asyncdag.snapshot(timeout=60))
    assert not (tmp_path / "made").exists()


async def test_replicas_and_their_ranks_show_their_pools_as_those_change():
    async def until_members(*expected):
        while True:
            members = collections.defaultdict(list)
            for actor in (await asyncdag.snapshot(timeout=60)).actors:
                for pool in actor.pools:
                    members[pool].append(actor.name or f"rank {actor.rank}")
            if sorted(map(sorted, members.values())) == [*expected]:
                return
            await asyncio.sleep(0.05)

    a, b, c = [Peer.options(name=name).remote() for name in "abc"]
    pools = [asyncdag.pool([a, b]), asyncdag.pool([b]), asyncdag.pool([asyncdag.mesh(Peer, 2).remote()])]
    await until_members(["a", "b"], ["b"], ["rank 0", "rank 1"])
    await asyncdag.replicas(pools[0]).add(c)
    await asyncdag.replicas(pools[0]).remove(a)
    del pools[1:]
    await until_members(["b", "c"])


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
async def test_a_timeout_must_be_above_zero(timeout):
    with pytest.raises(ValueError, match="above 0"):
        await asyncdag.snapshot(timeout=timeout)


async def test_traffic_counts_an_intervals_calls_by_method_over_graphs_replicas_and_meshes():
    pool, mesh = asyncdag.pool([Worker.remote(), Worker.remote()]), asyncdag.mesh(Peer, 2).remote()
    traffic = Traffic(parts[Backend], 60)

    async def look():
        # A call is counted just after it has sent its result, so let each loop go past that.
        await asyncio.gather(pool.whoami.broadcast(), mesh.nothing())
        return {one.method: (one.calls, one.errors) for one in (await traffic.look()).methods}

    async with asyncdag.compile(lambda: pool.echo.bind(pool.echo.bind())) as graph:
        await graph.execute()
        await look()
        await asyncio.gather(
            graph.execute(), pool.echo(), pool.fail(), mesh.run(asyncio.sleep, 0), return_exceptions=True
        )
        found = await look()
    assert [found[method] for method in ("Worker.echo", "Worker.fail", "Peer.run")] == [(3, 0), (1, 1), (1, 0)]


async def test_a_full_loop_is_logged_once_and_only_when_no_call_has_ended_for_long(monkeypatch, caplog, key):
    now, worker = [0.0], Worker.remote()
    monkeypatch.setattr(full_loops, "monotonic", lambda: now[0])

    async def warnings_after(seconds):
        for step in (0, seconds):
            now[0] += step
            await service.wait(service.spawn(tick()))
        return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]

    async def tick():
        for ticker in list(service.tickers()):
            if isinstance(ticker, full_loops.FullLoopMonitor):
                ticker()

    hold = worker.hold.options(concurrency_group="compute")
    first = start(hold(key))
    await worker.until(key, "start")
    async with hanging(hold("for ever")):
        assert await warnings_after(9) == []
        await asyncio.gather(worker.open(key), first, worker.until("for ever", "start"))
        assert await warnings_after(9) == []
        (warning,) = await warnings_after(2)
        assert await warnings_after(100) == [warning]
    assert "limit of 1 call on concurrency group 'compute' for 10 s" in warning and "asyncdag.snapshot()" in warning
