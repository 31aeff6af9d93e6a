"""Adding, removing and replacing replicas."""

import asyncio
import itertools
import os
import signal

import pytest
from support import Boom, Worker, cancel, collect, crash, settle, start

import asyncdag
from asyncdag._wire import values as codec

from .actors import Gated, Model, eventually, states


async def names(pool):
    return {await pool.whoami() for _ in range(8)}


async def test_calls_and_compiled_graphs_follow_every_change(models, witness, key):
    async def find(self, *handles):
        self.kept[key] = handles
        await asyncio.gather(*(handle.whoami() for handle in handles))

    a, b, c, _ = models
    await witness.run(find, a, b, c)  # or its copy would pass over a new member while it looks for that
    pool = asyncdag.pool([a])
    replicas, before = asyncdag.replicas(pool), hash(pool)

    async def awaiting():
        return witness.echo.bind(pool.whoami.bind())

    async with asyncdag.compile(lambda: witness.echo.bind(pool.whoami.bind())) as fixed:
        graphs = fixed, await asyncdag.compile(awaiting)
        changes = [
            (replicas.add, b, "ab"),
            (replicas.add, c, "abc"),
            (replicas.remove, a, "bc"),
            (replicas.add, a, "bca"),
        ]
        for change, handle, expected in changes:
            await change(handle)
            assert [await replica.whoami() for replica in replicas] == list(expected)
            assert len(replicas) == len(expected)
            assert await names(pool) == await witness.apply(names, pool) == set(expected)
            for graph in graphs:
                assert {await graph.execute() for _ in range(12)} == set(expected)
            assert f"pool of {len(expected)}" in str(fixed)
    assert hash(pool) == before
    assert pool == await witness.echo(pool) != asyncdag.pool([a])


@pytest.mark.parametrize("where", ["here", "elsewhere"])
@pytest.mark.parametrize("form", ["fixed", "awaiting", "held"])
async def test_remove_waits_for_the_executions_that_have_chosen_the_replica(models, witness, key, form, where):
    a, b, runner, _ = models
    pool = asyncdag.pool([a])
    replicas = asyncdag.replicas(pool)

    async def awaiting():
        await pool.whoami.bind()
        await witness.hold.bind(key)
        return pool.whoami.bind()

    async def held():
        name = pool.whoami.options(spread=True).bind()
        await name
        await witness.hold.bind(key)
        return witness.echo.bind(name)

    function = {"fixed": lambda: pool.whoami.bind(witness.hold.bind(key)), "awaiting": awaiting, "held": held}[form]
    async with asyncdag.compile(function) as graph:
        execution = start(graph.execute() if where == "here" else runner.apply(lambda copy: copy.execute(), graph))
        await witness.until(key, "start")
        await replicas.add(b)
        removal = start(replicas.remove(a))
        await settle(witness, runner)
        assert await names(pool) == {"b"}
        assert not removal.done()
        if where == "here":
            assert await states(replicas) == ["draining", "ready"]
        await witness.open(key)
        assert await execution == "a"
        await removal
    assert list(replicas) == [b]
    assert await a.whoami() == "a"


async def test_a_removal_whose_wait_is_cancelled_goes_on(models, key):
    pool = asyncdag.pool(models[:2])
    replicas, call = asyncdag.replicas(pool), start(pool.hold(key))
    await models[0].until(key, "start")
    removal = start(replicas.remove(models[0]))
    await asyncio.sleep(0)
    await cancel(removal)
    await models[0].open(key)
    await call
    await eventually(lambda: list(replicas) == [models[1]])


async def test_statistics_answer_while_a_loop_is_blocked_and_count_all_callers(models, witness, key):
    a, b, *_ = models
    victim = Model.remote("victim")
    await crash(victim, restart=False)
    pool = asyncdag.pool([a, b, victim])
    calls = [start(a.block(key)), *[start(witness.apply(lambda: b.hold(key))) for _ in range(3)]]
    await a.until.options(concurrency_group="wide")(key, "start")
    await b.until(key, "start", 3)

    async def rows():
        return [(row.handle, row.state, row.in_flight) for row in await asyncdag.replicas(pool).statistics()]

    assert await rows() == [(a, "ready", 1), (b, "ready", 3), (victim, "dead", 0)]
    await asyncio.gather(a.open.options(concurrency_group="wide")(key), b.open(key), *calls)


async def test_add_returns_once_the_replica_has_started_and_until_then_it_gets_no_work(models, witness, key):
    pool = asyncdag.pool(models[:1])
    replicas, slow = asyncdag.replicas(pool), Gated.remote("slow", witness, key)
    for ending in ("cancelled", "started"):
        adding = start(replicas.add(slow))
        await witness.until(key, "start")
        assert await states(replicas) == ["ready", "starting"]
        assert {await pool.whoami.options(key=number)() for number in range(10)} == {"a"}
        if ending == "cancelled":
            await cancel(adding)
            assert len(replicas) == 1
    await witness.open(key)
    await adding
    assert await names(pool) == {"a", "slow"}


async def test_a_roll_replaces_and_stops_each_replica_and_the_block_stops_the_last_ones():
    old = [Model.remote("v1") for _ in range(2)]
    async with asyncdag.pool(old) as pool:
        replicas = asyncdag.replicas(pool)
        await replicas.replace(lambda: Model.remote("v2"))
        assert await pool.whoami.broadcast() == ["v2", "v2"]
    for replica in (*old, *replicas):
        with pytest.raises(asyncdag.ActorDiedError, match="stopped"):
            await replica.whoami()


async def test_a_roll_to_a_version_that_cannot_start_leaves_the_pool_serving(models):
    pool = asyncdag.pool(models[:2])
    replicas = asyncdag.replicas(pool)
    for change in (
        lambda: replicas.replace(lambda: Model.remote("v2", starts=False)),
        lambda: replicas.add(Model.remote("v2", starts=False)),
    ):
        with pytest.raises(asyncdag.ActorDiedError, match="v2 cannot start") as caught:
            await change()
        assert isinstance(caught.value.__cause__, Boom)
        assert list(replicas) == models[:2]
        assert await names(pool) == {"a", "b"}


async def test_mistakes_are_refused_and_change_nothing(models, witness):
    a, b, c, _ = models
    pool, lone = asyncdag.pool([a, b]), asyncdag.pool([a])
    replicas = asyncdag.replicas(pool)
    mistakes = [
        (ValueError, "last replica", lambda: asyncdag.replicas(lone).remove(a)),
        (ValueError, "not in the pool", lambda: replicas.remove(c)),
        (ValueError, "in the pool already", lambda: replicas.add(b)),
        (ValueError, "differ in configure, predict, tokens", lambda: replicas.add(witness)),
        (TypeError, "is a pool", lambda: replicas.add(lone)),
        (TypeError, "handles", lambda: replicas.add("c")),
        (TypeError, "factory", lambda: replicas.replace(c)),
        (TypeError, "handles", lambda: replicas.replace(lambda: None)),
        (
            asyncdag.Error,
            "only the process that made",
            lambda: witness.apply(lambda p: asyncdag.replicas(p).add(c), pool),
        ),
        (
            asyncdag.Error,
            "only the process that made",
            lambda: witness.apply(lambda p: asyncdag.replicas(p).remove(a), pool),
        ),
    ]
    for kind, message, mistake in mistakes:
        with pytest.raises(kind, match=message):
            await mistake()
    with pytest.raises(TypeError, match="is one actor"):
        asyncdag.replicas(a)
    for name, value in [("minimum", -1), ("maximum", 1), ("target_in_flight", 0)]:
        with pytest.raises(ValueError, match=name):
            replicas.autoscale(lambda: c, **{"minimum": 2, "maximum": 3, "target_in_flight": 1, name: value})
    assert (list(replicas), list(asyncdag.replicas(lone))) == ([a, b], [a])
    assert await names(pool) == {"a", "b"}


class Client(asyncdag.Actor, max_restarts=1):
    """Keeps a pool under load, with no retries."""

    def __init__(self, pool, witness):
        self.load = Load(pool, witness)

    async def run(self):
        return await self.load.run()

    async def finish(self):
        self.load.finished = True

    async def names(self):
        return await names(self.load.pool)

    async def pid(self):
        return os.getpid()


class Load:
    def __init__(self, pool, witness):
        self.pool, self.witness, self.finished = pool, witness, False

    async def run(self):
        """Return the names of the replicas that answered. A request that fails ends it."""
        pool, seen = self.pool, set()

        def fixed():
            first = pool.predict.bind()
            return first, pool.predict.bind(self.witness.echo.bind(first))

        async def awaiting():
            first = pool.predict.bind()
            await first
            spread = [pool.echo.options(spread=True).bind(first) for _ in range(3)]
            await asyncdag.resolve(spread)
            return [pool.predict.bind(spread), *spread]

        async def lane(request):
            while not self.finished:
                (name,) = set(await request())
                seen.add(name)
                await asyncio.sleep(0.02)

        async with asyncdag.compile(fixed) as one, asyncdag.compile(awaiting) as two:
            keyed = itertools.count()
            streams = [lambda: collect(pool.tokens(30)), lambda: collect(pool.tokens.options(key=next(keyed))(10))]
            await asyncio.gather(*map(lane, [one.execute, two.execute, *streams]))
        return seen


@pytest.mark.timeout(420)
async def test_under_load_from_two_processes_rolls_and_resizes_fail_no_request(witness):
    numbers = itertools.count()

    def new():
        return Model.remote(next(numbers))

    pool = asyncdag.pool([new()])
    replicas, client, own = asyncdag.replicas(pool), Client.remote(pool, witness), Load(pool, witness)
    await client.names()
    loads = asyncio.gather(client.run(), own.run())
    for _ in range(10):
        await replicas.replace(new)
        await replicas.add(new())
        await replicas.replace(new)
        await replicas.remove(leaving := next(iter(replicas)))
        await asyncdag.stop(leaving)
        assert not loads.done(), loads.result()
    own.finished = True
    await client.finish()
    assert all(len(seen) > 10 for seen in await loads)


async def test_a_copy_from_before_a_roll_finds_the_new_replicas(witness):
    pool = asyncdag.pool([Model.remote("v1")])
    client = Client.remote(pool, witness)
    assert await client.names() == {"v1"}
    await asyncdag.replicas(pool).replace(lambda: Model.remote("v2"))
    asyncdag.kill(client, restart=True)  # so that it gets the pool as it was pickled
    assert await client.names() == {"v2"}


async def test_copies_follow_through_a_restart_of_the_directory(on_ray, models, witness):
    pool = asyncdag.pool(models[:1])
    client, replicas = Client.remote(pool, witness), asyncdag.replicas(pool)
    await client.names()
    await replicas.add(models[1])
    pool._target.subscriber.directory.kill(restart=True)
    await replicas.remove(models[0])
    assert await client.names() == {"b"}


async def test_remove_does_not_wait_for_a_silent_caller(on_ray, models, witness, key):
    pool = asyncdag.pool(models[:1])  # of two, a new copy would choose the one that it finds first
    frozen = Worker.remote()
    pid, call = await frozen.apply(os.getpid), start(frozen.apply(lambda copy: copy.hold(key), pool))
    await models[0].until(key, "start")
    await asyncdag.replicas(pool).add(models[1])
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncdag.replicas(pool).remove(models[0])
    finally:
        os.kill(pid, signal.SIGCONT)
    await models[0].open(key)
    await call


async def test_a_copy_keeps_the_last_members_when_the_maker_goes(on_ray, models):
    async def make(self, *handles):
        pool = self.kept["pool"] = asyncdag.pool(handles[:1])
        return pool

    maker = Worker.remote()
    copy = await maker.run(make, *models)
    assert await names(copy) == {"a"}
    await maker.run(lambda self: asyncdag.replicas(self.kept["pool"]).add(models[1]))
    assert await names(copy) == {"a", "b"}
    await crash(maker, restart=False)
    await eventually(copy._target.subscriber.directory.has_ended)
    assert await names(copy) == {"a", "b"}


async def test_a_replica_that_is_joining_holds_up_no_compile_and_does_not_outlive_the_pool(witness, key):
    async with asyncdag.pool([Model.remote("old")]) as pool:
        roll = start(asyncdag.replicas(pool).replace(lambda: Gated.remote("slow", witness, key)))
        await witness.until(key, "start")
        async with asyncdag.compile(lambda: pool.whoami.bind()) as graph:
            assert await graph.execute() == "old"
        assert await pool.whoami.broadcast() == ["old"]
        await witness.open(key)
    (outcome,) = await asyncio.gather(roll, return_exceptions=True)
    assert outcome is None or isinstance(outcome, asyncdag.Error)
    assert set(await states(asyncdag.replicas(pool))) <= {"dead"}
    with pytest.raises(asyncdag.Error, match="has been stopped"):
        await asyncdag.replicas(pool).replace(lambda: Model.remote("late"))


async def test_a_roll_does_not_stop_a_replica_that_is_removed_meanwhile(models, witness, key):
    pool = asyncdag.pool([models[0], Model.remote("old")])
    replicas = asyncdag.replicas(pool)
    roll = start(replicas.replace(lambda: Gated.remote("new", witness, key)))
    await witness.until(key, "start")
    await replicas.remove(models[0])
    await witness.open(key)
    await roll
    assert (await models[0].whoami(), await names(pool)) == ("a", {"new"})


async def test_a_roll_cancels_what_an_autoscaler_is_starting(witness, key):
    pool, version = asyncdag.pool([Model.remote("v1")]), ["v1"]
    replicas = asyncdag.replicas(pool)

    async def factory():
        name = version[0]
        if name == "v1":
            await witness.hold(key)
        return Model.remote(name)

    async with replicas.autoscale(factory, minimum=2, maximum=2, target_in_flight=1):
        await witness.until(key, "start")
        version[0] = "v2"
        await replicas.replace(factory)
        await witness.until(key, "cancelled")
        assert set(await pool.whoami.broadcast()) == {"v2"}


class Latecomer(asyncdag.Actor):
    """It unpickles its pool only when it is used."""

    def __init__(self, pickled):
        self.pickled = pickled

    async def use(self, how):
        pool = codec.restore(self.pickled)
        if how == "remote":
            return await pool.whoami.remote()
        call = start(pool.whoami())
        await asyncdag.stop(pool)
        return await call


@pytest.mark.parametrize("how", ["remote", "stop"])
async def test_a_stale_copy_catches_up_first(on_ray, how):
    pool = asyncdag.pool([Model.remote("v1")])
    latecomer = Latecomer.remote(codec.capture(pool))
    await asyncdag.replicas(pool).replace(lambda: Model.remote("v2"))
    assert await latecomer.use(how) == "v2"


async def test_a_replica_that_is_added_back_while_a_roll_drains_it_is_not_stopped(models, key):
    pool = asyncdag.pool(models[:1])
    replicas, call = asyncdag.replicas(pool), start(pool.hold(key))
    await models[0].until(key, "start")
    roll = start(replicas.replace(lambda: models[1]))

    async def is_draining():
        return await states(replicas) == ["draining", "ready"]

    await eventually(is_draining)
    await replicas.add(models[0])
    await models[0].open(key)
    await asyncio.gather(call, roll)
    assert await names(pool) == {"a", "b"}
