"""The decisions are simulated in ../test_router_and_scaler.py. These tests show that they are acted on."""

import asyncio
import contextlib
import copy
import functools
import itertools
import logging

import pytest
from support import Boom, cancel, collect, crash, start

import asyncdag
from asyncdag._api import autoscaler, health
from asyncdag._pool import demand, loads, scaler

from .actors import Gated, Model, eventually, in_lanes, states


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    for name, value in [("_QUIET_SECONDS", 1.5), ("_STEP_SECONDS", 0.3), ("_STARTS", 0)]:
        monkeypatch.setattr(scaler, name, value)
    monkeypatch.setattr(scaler, "_MAX_QUIET_SECONDS", 1.5)
    monkeypatch.setattr(demand, "_WINDOW_SECONDS", 0.5)
    monkeypatch.setattr(health, "_CHECK_SECONDS", 0.05)


@pytest.fixture
def local_only(backend):
    if backend != "local":
        pytest.skip("involves only the maker's process")


async def test_the_size_follows_the_load_of_all_callers_up_and_down(witness, key):
    pool = asyncdag.pool([Model.remote("first")])
    replicas, sizes = asyncdag.replicas(pool), []

    async def work(self, gate):
        await witness.hold((key, gate))

    async def has_size(size):
        found = await states(replicas)
        sizes.append(len(replicas))  # after the wait, in which it may change
        return found == ["ready"] * size

    async with replicas.autoscale(lambda: Model.remote("more"), minimum=1, maximum=3, target_in_flight=4):
        lasting = start(witness.apply(in_lanes, functools.partial(pool.run, work, "long"), 7, 7))
        await eventually(lambda: has_size(2))
        burst = asyncio.gather(*[pool.run(work, "short") for _ in range(30)])
        await eventually(lambda: has_size(3))
        await witness.open((key, "short"))
        await burst
        await eventually(lambda: has_size(2))
        await witness.open((key, "long"))
        await lasting
        await eventually(lambda: has_size(1))
    assert [size for size, _ in itertools.groupby([1, *sizes])] == [1, 2, 3, 2, 1]


async def test_a_replica_whose_restart_failed_is_replaced(tmp_path):
    marker = tmp_path / "broken"
    victim = Model.options(max_restarts=1).remote("victim", marker=str(marker))
    pool = asyncdag.pool([victim])
    replicas = asyncdag.replicas(pool)
    async with replicas.autoscale(lambda: Model.remote("new"), minimum=1, maximum=2, target_in_flight=4):
        assert await pool.whoami() == "victim"
        marker.touch()
        await crash(victim, restart=True)
        await eventually(lambda: victim not in list(replicas))
        assert await pool.whoami.broadcast() == ["new"]


async def test_a_factory_that_fails_is_logged_and_tried_again(models, caplog):
    tries = iter([lambda: 1 / 0, lambda: Model.remote("second")])
    replicas = asyncdag.replicas(asyncdag.pool(models[:1]))
    scale = replicas.autoscale
    with caplog.at_level(logging.ERROR, "asyncdag"):
        async with scale(lambda: next(tries)(), minimum=2, maximum=2, target_in_flight=1):
            with pytest.raises(RuntimeError, match="autoscaler already"):
                await scale(lambda: None, maximum=2, target_in_flight=1).__aenter__()

            async def has_two():
                return await states(replicas) == ["ready"] * 2

            await eventually(has_two)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
    assert len(replicas) == 2


def named(prefix):
    """Return a factory that numbers its replicas."""
    numbers = itertools.count(1)
    return lambda: Model.remote(f"{prefix}{next(numbers)}")


@pytest.mark.parametrize("held_back", ["waiting", "shed"])
@pytest.mark.parametrize("place", ["here", "in another process"])
async def test_the_executions_that_a_graph_holds_back_count_as_load(models, witness, key, held_back, place):
    pool = asyncdag.pool(models[:1])
    replicas = asyncdag.replicas(pool)

    async def overload(pool):
        async def function():
            return await pool.hold.bind(key)

        async def user():
            while True:
                with contextlib.suppress(asyncdag.OverloadedError):
                    return await graph.execute()
                await asyncio.sleep(0.05)

        limits = {"max_in_flight": 1, "max_waiting": 0 if held_back == "shed" else None}
        async with asyncdag.compile(
            function if held_back == "shed" else lambda: pool.hold.bind(key), **limits
        ) as graph:
            await asyncio.gather(*[user() for _ in range(10)])

    async with replicas.autoscale(lambda: copy.copy(models[1]), maximum=2, target_in_flight=4):
        load = start(overload(pool) if place == "here" else witness.apply(overload, pool))
        await eventually(lambda: len(replicas) == 2)
    await cancel(load)


async def test_an_idle_pool_holds_no_actor_and_any_kind_of_call_starts_one(witness, key):
    made = [Model.remote("first")]
    pool = asyncdag.pool(made)
    replicas = asyncdag.replicas(pool)
    await witness.run(lambda self, pool: self.kept.update({key: pool}), pool)

    def factory():
        made.append(Model.remote(f"new{len(made)}"))
        return made[-1]

    def is_empty():
        return len(replicas) == 0 and all(one._target.death for one in made)

    async def awaiting():
        return await pool.whoami.bind()

    async with replicas.autoscale(factory, minimum=0, maximum=1, target_in_flight=4):
        assert await pool.configure.options(sticky=True).broadcast(broken=True) == ["first"]
        await eventually(is_empty)
        async with asyncdag.compile(lambda: pool.whoami.bind()) as fixed, asyncdag.compile(awaiting) as dynamic:
            assert len(replicas) == 0
            calls = [pool.whoami(), pool.whoami.options(key=1)(), fixed.execute(), dynamic.execute()]
            assert await asyncio.gather(*calls) == ["new1"] * 4
            with pytest.raises(Boom, match="new1 is broken"):
                await collect(pool.tokens(1))
            await eventually(is_empty)
            assert await witness.run(lambda self: self.kept.pop(key).whoami()) == "new2"
            await eventually(is_empty)
            assert await pool.whoami.remote() == "new3"
            await eventually(is_empty)
    with pytest.raises(asyncdag.ActorDiedError, match="has no replica, and no autoscaler"):
        await pool.whoami()


async def test_a_replica_that_a_sticky_broadcast_waits_for_is_not_taken_for_idle(local_only, witness, key, monkeypatch):
    monkeypatch.setattr(scaler, "_QUIET_SECONDS", 0.1)
    decisions, decide = [], scaler.Scaler.decide
    monkeypatch.setattr(scaler.Scaler, "decide", lambda *args: decisions.append(decide(*args)) or decisions[-1])
    pool = asyncdag.pool([Gated.remote("first", witness, key)])
    broadcast = start(pool.whoami.options(sticky=True).broadcast())
    await witness.until(key, "start")
    async with asyncdag.replicas(pool).autoscale(named("new"), minimum=0, maximum=1, target_in_flight=4):
        await eventually(lambda: len(decisions) >= 8)
        await witness.open(key)
        assert await broadcast == ["first"]


async def test_a_sticky_broadcast_to_an_empty_pool_is_tried_unless_no_replica_can_start(local_only, monkeypatch):
    monkeypatch.setattr(autoscaler, "_FIRST_PAUSE_SECONDS", 0.05)
    pool, files = asyncdag.pool([Model.remote("first")]), {"v1", "v2"}
    broadcast, find = pool.run.options(sticky=True).broadcast, staticmethod(lambda: files)

    class Shelf:  # A class reaches a local actor as itself, so the actors see the changes to `files`.
        found = find

    def load(self, name):
        self.name = {one: one for one in Shelf.found()}[name]

    async with asyncdag.replicas(pool).autoscale(named("new"), minimum=0, maximum=1, target_in_flight=4):
        await broadcast(load, "v1")
        asyncdag.kill(pool)
        with pytest.raises(KeyError, match="missing"):
            await broadcast(load, "missing")
        assert await pool.whoami() == "v1"
        files.remove("v1")
        asyncdag.kill(pool)
        assert await broadcast(load, "v2") == []
        await eventually(lambda: not pool._target.start_failure)
        assert await pool.whoami() == "v2"


async def test_remote_calls_to_an_empty_pool_keep_their_order():
    class Ledger(asyncdag.Actor):
        def __init__(self):
            self.entries = []

        def add(self, entry):
            self.entries.append(entry)
            return list(self.entries)

    pool = asyncdag.pool([Ledger.remote()])
    replicas = asyncdag.replicas(pool)
    async with replicas.autoscale(Ledger.remote, maximum=1, target_in_flight=100):
        asyncdag.kill(pool)
        references = [pool.add.remote(number) for number in range(10)]
        await eventually(lambda: not pool._target.is_vacant)
        references += [pool.add.remote(number) for number in range(10, 20)]
        assert (await asyncio.gather(*references))[-1] == list(range(20))


async def test_a_pool_with_short_calls_now_and_then_keeps_its_replica_and_an_idle_one_with_checks_does_not(local_only):
    busy, idle = asyncdag.pool([Model.remote("busy")]), asyncdag.pool([Model.remote("idle")])
    options = {"minimum": 0, "maximum": 1, "target_in_flight": 4}

    def slow_check(replica):
        return replica.apply(asyncio.sleep, 0.3)

    async with (
        asyncdag.replicas(busy).autoscale(named("new"), **options),
        asyncdag.replicas(idle).autoscale(named("new"), check=slow_check, **options),
    ):
        while len(asyncdag.replicas(idle)):
            assert await busy.whoami() == "busy"
            await asyncio.sleep(0.05)
        assert await busy.whoami() == "busy"


async def test_a_job_outlives_its_only_replica(key):
    first = Model.remote("first")
    pool = asyncdag.pool([first])

    async def work(self, number):
        if self.name == "first" and number == 10:
            await self.hold(key)
        return number

    async with (
        asyncdag.compile(lambda number: pool.run.bind(work, number), retries=1) as graph,
        asyncdag.replicas(pool).autoscale(named("new"), maximum=1, target_in_flight=4),
    ):
        job = start(collect(graph.map(range(50), concurrency=4)))
        await first.until(key, "start")
        asyncdag.kill(first)
        assert await pool.whoami() == "new1"
        assert await job == list(range(50))


@pytest.mark.parametrize("ending", ["cancel", "close", "leave", "stop", "failed starts"])
async def test_the_wait_for_a_replacement_can_end(local_only, monkeypatch, ending):
    monkeypatch.setattr(autoscaler, "_FIRST_PAUSE_SECONDS", 0.05)
    pool, asked = asyncdag.pool([Model.remote("first")]), asyncio.Event()
    graph = await asyncdag.compile(lambda: pool.whoami.bind())

    async def factory():
        asked.set()
        return Model.remote("bad", starts=False) if ending == "failed starts" else await asyncio.Future()

    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(asyncdag.replicas(pool).autoscale(factory, maximum=1, target_in_flight=4))
        asyncdag.kill(pool)
        execution = start(graph.execute())
        await asked.wait()
        if ending != "failed starts":
            assert "waiting for a pool to have a replica" in str(await graph.pending())
        if ending == "cancel":
            await cancel(execution)
        elif ending == "close":
            await graph.aclose()
            with pytest.raises(asyncdag.GraphClosedError):
                await execution
        else:
            await {"leave": stack.aclose, "stop": lambda: asyncdag.stop(pool)}.get(ending, asked.wait)()
            with pytest.raises(asyncdag.ActorDiedError, match="bad cannot start" if "starts" in ending else "killed"):
                await execution
        assert not pool._target.stalls.attempts() and not graph._executor.stalls.attempts()


async def test_the_maximum_counts_a_replica_that_is_draining(local_only, key):
    old, other = Model.remote("old"), Model.remote("other")
    pool, made = asyncdag.pool([old, other]), []
    replicas = asyncdag.replicas(pool)
    held = [start(pool.hold(key)) for _ in range(20)]
    await old.until(key, "start", 10)
    removal = start(replicas.remove(old))

    def factory():
        made.append([member.state for member in pool._target.members])
        return Model.remote("new")

    async with replicas.autoscale(factory, maximum=2, target_in_flight=1):
        await eventually(lambda: pool._target.autoscaler._owed)
        await old.open(key)
        await removal
        await eventually(lambda: made)
    assert made == [["ready"]]
    await other.open(key)
    await asyncio.gather(*held)


async def test_a_replica_that_was_removed_for_idleness_is_taken_back_if_an_execution_still_holds_it(local_only):
    pool = asyncdag.pool([Model.remote("first")])
    replicas = asyncdag.replicas(pool)

    async def function():
        await pool.whoami.bind()
        scaling = pool._target.autoscaler  # Act as if it had decided this just before the execution began.
        scaling._spare.append(member := pool._target.members[0])
        scaling._remove(member)
        return await pool.whoami()

    async with replicas.autoscale(named("new"), minimum=0, maximum=1, target_in_flight=4):
        assert await (await asyncdag.compile(function)).execute() == "first"


async def test_a_replica_whose_check_raises_three_times_running_is_replaced_even_if_it_hangs(monkeypatch, key, caplog):
    monkeypatch.setattr(autoscaler, "_GRACE_SECONDS", 0.2)
    first = Model.remote("first")
    pool, outcomes, checked = asyncdag.pool([first]), iter("xx.xx.xxx"), []
    hung = start(pool.hold(key))
    await first.until(key, "start")

    async def check(replica):
        checked.append(name := await replica.whoami())
        if name == "first" and next(outcomes) == "x":
            raise Boom("unwell")

    async with asyncdag.replicas(pool).autoscale(named("new"), maximum=1, target_in_flight=4, check=check):
        with pytest.raises(asyncdag.ActorDiedError):
            await hung
        assert await pool.whoami() == "new1"
        await eventually(lambda: "new1" in checked)
    assert checked.count("first") == 9 and "(3 of 3), and is replaced" in caplog.text


async def test_calls_that_had_not_started_on_an_unhealthy_replica_wait_for_its_replacement(monkeypatch, key):
    class Narrow(Model, max_concurrency=1):
        pass

    monkeypatch.setattr(autoscaler, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(autoscaler, "_LAST_WORD_SECONDS", 60)
    first = Narrow.remote("first")
    pool = asyncdag.pool([first])
    replicas, hung = asyncdag.replicas(pool), start(pool.hold(key))
    await first.until.options(concurrency_group="wide")(key, "start")
    queued = asyncio.gather(pool.whoami(), pool.whoami())

    async def have_arrived():
        return await first._target.ref.ask(loads._count_calls) == 3

    def check(replica):
        assert replica != first

    await eventually(have_arrived)
    async with replicas.autoscale(lambda: Narrow.remote("new"), maximum=1, target_in_flight=4, check=check):
        with pytest.raises(asyncdag.ActorDiedError):
            await hung
        assert await queued == ["new", "new"]


async def test_a_pool_whose_replicas_all_die_during_a_rollout_is_refilled(local_only, key):
    old, factory = Model.remote("old"), named("new")
    pool = asyncdag.pool([old])
    replicas = asyncdag.replicas(pool)

    async def work(self):
        return await self.hold(key) if self.name == "old" else self.name

    graph = await asyncdag.compile(lambda: pool.run.bind(work), retries=1)
    async with replicas.autoscale(factory, maximum=1, target_in_flight=4):
        execution = start(graph.execute())
        await old.until(key, "start")
        rollout = start(replicas.replace(factory))
        await eventually(lambda: pool._target.members[0].draining)
        asyncdag.kill(pool)
        assert await execution == "new2"
        await rollout


async def test_compile_does_not_wait_for_a_replica_that_has_no_room(on_ray, models):
    homeless = Model.options(resources={"unobtainium": 1}).remote("homeless")
    pool = asyncdag.pool([homeless, models[0]])
    async with asyncdag.compile(lambda: pool.whoami.bind()) as graph:
        assert await asyncio.gather(*[graph.execute() for _ in range(4)]) == ["a"] * 4
    assert await pool.whoami.options(sticky=True).broadcast() == ["a"]
    asyncdag.kill(homeless)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"minimum": -1}, ValueError), ({"minimum": 0, "maximum": 0}, ValueError), ({"check": "health"}, TypeError)],
)
async def test_bad_options_are_refused(local_only, models, options, error):
    with pytest.raises(error, match=list(options)[-1]):
        asyncdag.replicas(asyncdag.pool(models)).autoscale(
            named("x"), **{"maximum": 2, "target_in_flight": 1, **options}
        )
