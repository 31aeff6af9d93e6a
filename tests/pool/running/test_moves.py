"""Work that has not started moves to a replica that is added or falls idle, unless something ties it down."""

import asyncio
import collections
import contextlib
import random

import numpy as np
import pytest
from support import REQUEST, Board, Boom, Counter, cancel, collect, start

import asyncdag
from asyncdag._engine.moves import MoveCandidate

from .actors import eventually


class Desk(asyncdag.Actor, max_concurrency=1, concurrency_groups={"side": 100}):
    """Runs one call at a time. Its methods in the group "side" answer meanwhile."""

    def __init__(self, name):
        self.name, self.board = name, Board()

    async def serve(self, key, *values):
        self.board.note(key, "served")
        return self.name

    async def echo(self, value):
        return self.name, value, REQUEST.get(), asyncdag.current().attempt

    async def nap(self, key, number, seconds):
        self.board.note(key, number)
        await asyncio.sleep(seconds)
        return number

    async def fail(self):
        raise Boom(self.name)

    async def spell(self, key):
        yield self.name
        yield self.name

    @asyncdag.batch(max_size=2, max_wait=0)
    async def pairs(self, keys):
        return [self.name] * len(keys)

    @asyncdag.batch(max_size=1000, max_wait=0, size=len)
    async def sized(self, texts):
        return [self.name] * len(texts)

    async def run(self, function, *args):
        return await function(self, *args)

    async def hold(self, key):
        self.board.note(key, "start")
        await asyncio.wrap_future(self.board.gate(key))

    def block(self, key):
        self.board.note(key, "start")
        self.board.gate(key).result(timeout=60)

    @asyncdag.method(concurrency_group="side")
    async def open(self, key):
        self.board.note(("gate", key), "open")

    @asyncdag.method(concurrency_group="side")
    async def until(self, key, event):
        await asyncio.wrap_future(self.board.signal(key, event))

    @asyncdag.method(concurrency_group="side")
    async def log(self, key):
        return list(self.board.logs[key])


@pytest.fixture(scope="module")
def _desks(backend):
    return [Desk.remote(name) for name in "ab"]


@pytest.fixture
async def desks(_desks):
    await asyncio.gather(*[desk.serve(None) for desk in _desks])
    return _desks


class Jam:
    """A pool of desk a, which a call from outside the pool keeps busy. `relieve` adds desk b."""

    def __init__(self, desks, key):
        self.a, self.b = desks
        self.pool, self._key, self._held = asyncdag.pool([self.a]), ("jam", key), None

    async def begin(self, how="hold"):
        self._held = start(getattr(self.a, how)(self._key))
        await self.a.until(self._key, "start")

    async def relieve(self, *work):
        """Start some work, let it reach desk a, and add desk b."""
        tasks = [start(one) for one in work]
        await eventually(lambda: self.a._target.busy >= len(tasks))
        await asyncdag.replicas(self.pool).add(self.b)
        return tasks

    async def end(self):
        if self._held is not None:
            await self.a.open(self._key)
            await self._held
            self._held = None

    async def let_others_pass(self):
        """Wait until work that was sent later has moved, so that earlier work has had its chance."""
        async with asyncdag.compile(lambda: self.pool.serve.bind(None)) as graph:
            assert set(await asyncio.gather(*[graph.execute() for _ in range(20)])) == {"b"}


@pytest.fixture
async def jam(desks, key):
    jam = Jam(desks, key)
    yield jam
    await jam.end()
    await eventually(lambda: not any(desk._target.busy for desk in desks))
    assert [member.leases for member in jam.pool._target.members] == [0] * len(jam.pool._target.members)


@pytest.mark.parametrize("how", ["hold", "block"])
async def test_a_backlog_moves_to_a_new_replica_and_each_call_runs_once(jam, key, how):
    await jam.pool.serve(None)
    await jam.begin(how)
    assert await asyncio.gather(*await jam.relieve(*[jam.pool.serve(key) for _ in range(30)])) == ["b"] * 30
    await jam.end()
    await jam.a.serve(None)
    assert (await jam.a.log(key), await jam.b.log(key)) == ([], ["served"] * 30)


@pytest.mark.interpreted
async def test_an_error_in_the_middle_of_a_move_fails_only_that_call(jam, key, monkeypatch):
    def move_and_raise(work, replica, inputs):
        if move_sent(work, replica, []):
            monkeypatch.undo()
            raise Boom("in a signal handler")
        return False

    move_sent = MoveCandidate.move_sent
    monkeypatch.setattr(MoveCandidate, "move_sent", move_and_raise)
    await jam.pool.serve(None)
    await jam.begin()
    tasks = await jam.relieve(*[jam.pool.serve(key) for _ in range(10)])
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await jam.end()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert collections.Counter(map(type, results)) == {Boom: 1, str: 9}
    assert await jam.a.log(key) + await jam.b.log(key) == ["served"] * 9


async def test_calls_move_to_a_replica_that_falls_idle(jam, key):
    await asyncdag.replicas(jam.pool).add(jam.b)
    await jam.begin()
    assert await asyncio.gather(*[jam.pool.serve(key) for _ in range(20)]) == ["b"] * 20


async def test_a_moved_call_has_its_arguments_as_they_were_sent_and_its_context(jam):
    array = np.arange(1 << 17)
    asyncdag.propagate(REQUEST)
    REQUEST.set("request")
    await jam.pool.echo(0)
    await jam.begin()
    tasks = [start(jam.pool.echo(array)), start(jam.pool.echo({"small": 1}))]

    async def have_arrived():
        return (await asyncdag.replicas(jam.pool).statistics())[0].in_flight == 3

    await eventually(have_arrived)
    array[:] = 0
    await asyncdag.replicas(jam.pool).add(jam.b)
    (name, copy, *context), small = await asyncio.gather(*tasks)
    assert (name, context, small) == ("b", ["request", 0], ("b", {"small": 1}, "request", 0))
    assert (copy == np.arange(1 << 17)).all() and copy.flags.writeable


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("kind", ["fixed", "awaiting", "awaiting, with the nodes kept"])
async def test_a_node_in_the_middle_of_a_graph_moves_without_repeating_the_earlier_ones(
    jam, witness, key, kind, retries
):
    pool = jam.pool

    def fixed(number):
        first = pool.echo.bind(witness.record.bind(key, number))
        return witness.echo.bind([first[0], first[1], pool.serve.bind(key, first, number), first[3]])

    async def awaiting(number):
        return await pool.echo.bind(witness.record.bind(key, number))

    def attempt_and(self, value):
        return asyncdag.current().attempt, value

    async def kept(number):
        recorded = witness.record.bind(key, number)
        echoed = pool.echo.bind(recorded)
        served = pool.serve.bind(key, echoed)
        last = witness.run.bind(attempt_and, served)
        attempt, name = await last
        return [(await echoed)[0], await recorded, name, attempt + (await echoed)[3]]

    function = {"fixed": fixed, "awaiting": awaiting}.get(kind, kept)
    async with asyncdag.compile(function, retries=retries) as graph:
        await jam.begin()
        results = await asyncio.gather(*await jam.relieve(*map(graph.execute, range(10))))
    assert [(result[0], result[1], result[3]) for result in results] == [("b", number, 0) for number in range(10)]
    assert kind == "awaiting" or {result[2] for result in results} == {"b"}
    assert sorted(await witness.log(key)) == list(range(10))


@pytest.mark.parametrize("kind", ["fixed", "gathered", "returned"])
async def test_the_nodes_of_a_spread_fan_out_move_one_by_one(jam, key, kind):
    await asyncdag.replicas(jam.pool).add(jam.b)

    def fixed():
        return [jam.pool.serve.options(spread=True).bind(key) for _ in range(8)]

    async def gathered():
        return await asyncio.gather(*fixed())

    async def returned():
        return fixed()

    async with asyncdag.compile({"fixed": fixed, "gathered": gathered, "returned": returned}[kind]) as graph:
        await jam.begin()
        assert await graph.execute() == ["b"] * 8


async def test_streams_and_the_items_of_batches_move(jam, key):
    await jam.begin()
    pairs, sized = [jam.pool.pairs(key) for _ in range(12)], [jam.pool.sized("x" * 500) for _ in range(12)]
    stream, *items = await jam.relieve(collect(jam.pool.spell(key)), *pairs, *sized)
    assert await stream == ["b", "b"]
    await eventually(lambda: sum(item.done() for item in items) == 20)  # Each method has gathered one batch on desk a.
    await jam.end()
    assert collections.Counter(await asyncio.gather(*items)) == {"a": 4, "b": 20}


async def test_a_key_keeps_its_calls_where_they_are(jam, key):
    await jam.begin()
    keyed = await jam.relieve(*[jam.pool.serve.options(key=number)(key) for number in range(10)])
    await jam.let_others_pass()
    await jam.end()
    assert await asyncio.gather(*keyed) == ["a"] * 10


async def test_an_earlier_node_on_the_replica_keeps_the_later_ones_there(jam, witness, key):
    def fixed():
        first = jam.pool.serve.bind(key)
        return first, jam.pool.serve.bind(key, witness.hold.bind(key, first))

    async def awaiting():
        first = await jam.pool.serve.bind(key)
        await witness.hold.bind(key)
        return first, await jam.pool.serve.bind(key)

    async with asyncdag.compile(fixed) as one, asyncdag.compile(awaiting) as other:
        tasks = [start(graph.execute()) for graph in (one, other) * 3]
        await witness.until(key, "start", 6)
        await jam.begin()
        await witness.open(key)
        await jam.relieve()
        await jam.let_others_pass()
        await jam.end()
        assert await asyncio.gather(*tasks) == [("a", "a")] * 6


async def test_a_wait_for_a_running_node_stays_where_the_value_will_be(jam, key):
    async def function():
        node = jam.pool.block.bind(key)
        await jam.a.until(key, "start")
        return await node, await jam.pool.serve.bind(key)

    async with asyncdag.compile(function) as graph:
        (execution,) = await jam.relieve(graph.execute())
        await jam.a.until(key, "start")
        await asyncio.sleep(0.2)  # Give what must not happen its chance to.
        await jam.a.open(key)
        assert await execution == (None, "a")


async def test_a_moved_call_can_fail_or_be_cancelled(jam, key):
    await jam.begin()
    failing, held = await jam.relieve(jam.pool.fail(), jam.pool.hold(key))
    await jam.b.until(key, "start")
    await cancel(held)
    with pytest.raises(Boom, match="b"):
        await failing
    assert await jam.b.serve(None) == "b"


async def test_a_moved_node_does_not_need_the_actor_that_made_its_input(jam, key):
    source = Desk.remote("source")

    async def finish(self, value):
        await self.hold(key)
        return value

    async with asyncdag.compile(lambda: jam.pool.run.bind(finish, source.serve.bind(key))) as graph:
        await jam.begin()
        (execution,) = await jam.relieve(graph.execute())
        await jam.b.until(key, "start")
        held = start(source.hold(key))
        await source.until(key, "start")
        asyncdag.kill(source)
        await asyncio.gather(held, return_exceptions=True)
        await jam.b.open(key)
        assert await execution == "source"


async def test_the_backlog_of_a_removed_replica_moves(jam, key):
    await jam.begin()
    tasks = [start(jam.pool.serve(key)) for _ in range(10)]
    await eventually(lambda: jam.a._target.busy == 10)
    replicas = asyncdag.replicas(jam.pool)
    await replicas.add(jam.b)
    await replicas.remove(jam.a)
    assert await asyncio.gather(*tasks) == ["b"] * 10


async def test_a_backlog_still_moves_after_another_replica_has_died(jam, key):
    victim = Desk.remote("victim")
    await asyncdag.replicas(jam.pool).add(victim)
    held = start(victim.hold(key))
    await victim.until(key, "start")
    await jam.begin()
    async with asyncdag.compile(lambda: jam.pool.serve.bind(key), retries=1) as graph:
        tasks = [start(graph.execute()) for _ in range(10)]
        await eventually(lambda: jam.a._target.busy == 5)
        asyncdag.kill(victim)
        await jam.relieve()
        assert await asyncio.gather(*tasks) == ["b"] * 10
    await asyncio.gather(held, return_exceptions=True)


async def test_a_replica_that_is_still_starting_holds_no_call_back(desks, witness, key):
    class Slow(Desk):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            await witness.hold(key)
            yield

    slow, late = Slow.remote("slow"), Desk.remote("late")
    pool = asyncdag.pool([slow, late])
    try:
        assert await asyncio.gather(*[pool.serve(key) for _ in range(6)]) == ["late"] * 6
    finally:
        await witness.open(key)


async def test_more_calls_than_slots_can_still_meet_at_a_barrier(desks):
    async def meet(self):
        counter = await asyncdag.current_state().get("arrived")
        await counter.add()
        return await counter.meet(12)

    pool = asyncdag.pool(desks)
    async with asyncdag.open_state() as state:
        await state.create("arrived", Counter)
        assert await asyncio.gather(*[pool.run(meet) for _ in range(12)]) == [12] * 12


async def test_a_call_to_a_mesh_moves_to_another_mesh(backend, key):
    class Rank(asyncdag.Actor):
        def __init__(self, name):
            self.name = name

        async def serve(self, desk=None):
            if desk is not None:
                await desk.hold(key)
            return self.name

    desk = Desk.remote("gate")
    first, second = (asyncdag.mesh(Rank, 1).remote(name) for name in "ab")
    pool = asyncdag.pool([first])
    held = start(pool.serve(desk))
    await desk.until(key, "start")
    tasks = [start(pool.serve()) for _ in range(4)]
    await asyncdag.replicas(pool).add(second)
    assert await asyncio.gather(*tasks) == [["b"]] * 4
    await desk.open(key)
    assert await held == ["a"]


@pytest.mark.parametrize("seed", range(2))
async def test_under_moves_and_cancellations_no_call_runs_twice_or_is_lost(desks, key, seed):
    pool, chance = asyncdag.pool(desks), random.Random(seed)

    async def awaiting(number, seconds):
        node = pool.nap.bind(key, number, seconds)
        await node
        return await pool.echo.bind(node)

    async def call(number):
        seconds, cancel_after = chance.choice([0, 0.001, 0.001, 0.03]), chance.choice([None, None, 0.003, 0.02])
        try:
            async with asyncio.timeout(cancel_after):
                if number % 2:
                    return await pool.nap(key, number, seconds)
                return (await graph.execute(number, seconds))[1]
        except TimeoutError:
            return None

    async def caller(first):
        return {number: await call(number) for number in range(first, 300, 10)}

    async with asyncdag.compile(awaiting) as graph:
        results = {
            number: result for some in await asyncio.gather(*map(caller, range(10))) for number, result in some.items()
        }
    runs = collections.Counter([*await desks[0].log(key), *await desks[1].log(key)])
    assert set(runs.values()) == {1}
    assert all(result is None or (result == number and number in runs) for number, result in results.items())
    await eventually(lambda: not any(member.leases or member.endpoint.busy for member in pool._target.members))
