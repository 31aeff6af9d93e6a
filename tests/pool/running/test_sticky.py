"""Sticky broadcasts: a replica that is added or restarted has had them before it gets any work."""

import asyncio
import contextlib
import functools
import gc
import logging

import numpy as np
import pytest
from support import REQUEST, Boom, Worker, cancel, causes, collect, crash, start

import asyncdag
from asyncdag._interfaces import Gone
from asyncdag._pool import loads

from .actors import eventually, states


class Learner(Worker, max_restarts=-1):
    """Records its broadcasts. After a restart, each one first waits at the witness's gate, if one is given."""

    def __init__(self, name, refuses=False):
        super().__init__(name)
        self.history, self.refuses, self.restarts = [], refuses, asyncdag.current().restarts

    async def load(self, weights, witness=None, key=None, *, fragile=False):
        if witness is not None and (self.restarts or self.name == "slow"):
            await witness.hold(key)
        if self.refuses or (fragile and self.restarts):
            raise Boom(f"{self.name} cannot load")
        self.history.append(weights)
        return self.name

    async def tune(self, setting):
        self.history.append((setting, REQUEST.get()))

    async def seen(self):
        return list(self.history)

    async def seen_stream(self):
        yield list(self.history)


async def knows_it_is_up(actor):
    """Return whether Ray has told this process of a restart. Until then, Ray refuses `.remote()` calls."""
    with contextlib.suppress(Gone):
        return await actor._target.ref.ask(loads._count_calls) is not None


def sticky(method):
    return method.options(sticky=True).broadcast


async def ways_to_look(pool):
    """Return what the pool's replica has been given, as found by each way of calling it."""

    async def awaiting():
        return await pool.seen.bind()

    async def by_graph(function):
        async with asyncdag.compile(function) as graph:
            return await graph.execute()

    async def first(awaitable):
        return (await awaitable)[0]

    calls = [pool.seen(), pool.seen.remote(), pool.seen.options(key=1)(), first(pool.seen.broadcast())]
    calls += [first(collect(pool.seen_stream())), by_graph(lambda: pool.seen.bind()), by_graph(awaiting)]
    return await asyncio.gather(*calls)


@pytest.fixture(scope="module")
def _learners(backend):
    return [Learner.remote(name) for name in ("a", "b", "slow")]


@pytest.fixture
async def learners(_learners):
    for learner in _learners:
        await learner.run(lambda self: self.history.clear())
    return _learners


async def test_a_new_replica_gets_the_latest_broadcast_of_each_method_in_order(learners):
    a, b, _ = learners
    pool, weights = asyncdag.pool([a]), [1]
    asyncdag.propagate(REQUEST).set("then")
    assert await sticky(pool.load)("old") == ["a"]
    await sticky(pool.tune)("hot")
    await sticky(pool.load)(weights)
    await pool.load.broadcast("not sticky")
    with pytest.raises(TypeError):
        await sticky(pool.tune)()
    weights.append(2)
    REQUEST.set("now")
    await asyncdag.replicas(pool).add(b)
    assert await b.seen() == [("hot", "then"), [1]]
    assert await a.seen() == ["old", ("hot", "then"), [1], "not sticky"]


async def test_a_broadcast_that_fails_is_not_remembered(learners):
    a, b, _ = learners
    pool = asyncdag.pool([a])
    await sticky(pool.run)(lambda self: self.history.append("good"))
    with pytest.raises(ZeroDivisionError):
        await sticky(pool.run)(lambda self: 1 / 0)
    await asyncdag.replicas(pool).add(b)
    assert await b.seen() == ["good"]


async def test_a_restarted_replica_gets_no_work_from_any_process_until_it_has_had_them(witness, key):
    learner, weights = Learner.remote("only"), np.arange(1 << 16)
    pool = asyncdag.pool([learner])
    await witness.run(lambda self, pool: self.kept.update({key: pool}), pool)
    await sticky(pool.load)(weights, witness, key)
    await crash(learner, restart=True)
    await witness.until(key, "start")  # The broadcast is repeated although nobody has called the pool.
    await eventually(lambda: witness.apply(knows_it_is_up, learner))
    await eventually(lambda: knows_it_is_up(learner))
    looks = [start(ways_to_look(pool)), start(witness.run(lambda self: ways_to_look(self.kept.pop(key))))]
    assert await states(asyncdag.replicas(pool)) == ["starting"]
    await witness.open(key)
    for found in await asyncio.gather(*looks):
        assert [len(history) for history in found] == [1] * 7
        assert all((history[0] == weights).all() for history in found)


async def test_a_broadcast_that_is_made_while_a_replica_joins_is_not_missed(learners, witness, key):
    a, _, slow = learners
    pool = asyncdag.pool([a])
    await sticky(pool.load)("first", witness, key)
    adding = start(asyncdag.replicas(pool).add(slow))
    await witness.until(key, "start")
    assert await sticky(pool.load)("second") == ["a"]
    await witness.open(key)
    await adding
    assert await slow.seen() == ["first", "second"]


async def test_a_replica_that_restarts_during_a_broadcast_ends_up_with_it(learners, witness, key):
    early, late, slow = Learner.remote("early"), Learner.remote("late"), learners[2]
    pool = asyncdag.pool([early, late, slow])

    async def load(self):
        if self.name != "early" and not self.restarts:
            await witness.hold(key)
        self.history.append("weights")
        return self.name

    broadcast = start(sticky(pool.run)(load))
    await witness.until(key, "start", 2)
    await eventually(early.seen)
    await crash(early, restart=True)
    await crash(late, restart=True)
    await asyncio.gather(early.echo(), late.echo())
    await witness.open(key)
    assert await broadcast == ["early", "slow"]
    assert await pool.seen.broadcast() == [["weights"]] * 3


async def test_concurrent_broadcasts_leave_all_replicas_alike(learners):
    pool = asyncdag.pool(learners[:2])
    tasks = [start(sticky(pool.load)(number)) for number in range(20)]
    await cancel(tasks.pop(7))
    await asyncio.gather(*tasks, asyncdag.replicas(pool).add(learners[2]))
    first, second, added = await pool.seen.broadcast()
    assert first == second == [number for number in range(20) if number != 7]
    assert added == sorted(set(added)) and added[-1] == 19


async def test_a_replica_on_which_the_broadcast_raises_is_not_added_or_counts_as_dead(learners, caplog):
    fragile, refuser = Learner.remote("fragile"), Learner.remote("refuser", refuses=True)
    pool = asyncdag.pool([learners[0], fragile])
    replicas = asyncdag.replicas(pool)
    await sticky(pool.run)(lambda self: self.load("weights", fragile=self.name == "fragile"))
    with pytest.raises(asyncdag.ActorDiedError, match=r"sticky broadcast of Learner\.run") as caught:
        await replicas.add(refuser)
    assert any(isinstance(cause, Boom) for cause in causes(caught.value))
    assert len(replicas) == 2 and await refuser.whoami() == "refuser"

    async def has_died():
        return await states(replicas) == ["ready", "dead"]

    with caplog.at_level(logging.ERROR, "asyncdag"):
        await crash(fragile, restart=True)
        await eventually(has_died)
    assert "fragile cannot load" in caplog.text
    assert set(await asyncio.gather(*[pool.whoami() for _ in range(10)])) == {"a"}


async def test_a_pool_that_its_maker_has_dropped_still_serves_its_copies(on_ray, witness, key):
    learner = Learner.remote("only")
    pool = asyncdag.pool([learner])
    await witness.run(lambda self, pool: self.kept.update({key: pool}) or pool.echo(), pool)
    await sticky(pool.load)("weights")
    del pool
    gc.collect()
    await crash(learner, restart=True)
    assert await witness.run(lambda self: self.kept.pop(key).seen()) == ["weights"]


async def test_a_replica_that_restarts_after_the_maker_has_gone_counts_as_dead(on_ray):
    learner, maker = Learner.remote("only"), Worker.remote()

    async def make(self, learner):
        self.pool = asyncdag.pool([learner])
        await sticky(self.pool.load)("weights")
        return self.pool

    pool = await maker.run(make, learner)
    assert await pool.seen() == ["weights"]
    await crash(maker, restart=False)
    await crash(learner, restart=True)
    await eventually(lambda: knows_it_is_up(learner))
    for call in (pool.seen.remote, pool.seen):
        with pytest.raises(asyncdag.ActorDiedError, match="maker has gone"):
            await call()


async def test_a_mesh_in_a_pool_gets_the_broadcasts_again_on_every_rank():
    class Rank(asyncdag.Actor, max_restarts=1):
        def __init__(self):
            self.weights, self.restarts = None, asyncdag.current().restarts

        def load(self, weights):
            self.weights = weights

        def seen(self):
            return self.weights, self.restarts

    mesh = asyncdag.mesh(Rank, 2).remote()
    pool = asyncdag.pool([mesh])
    await sticky(pool.load)(asyncdag.scatter(["x", "y"]))
    asyncdag.kill(mesh, restart=True)
    assert await pool.seen() == [("x", 1), ("y", 1)]


async def test_sticky_is_refused_where_it_has_no_meaning(learners, witness):
    pool = asyncdag.pool(learners[:1])
    method = pool.load.options(sticky=True)
    for use in (method, method.remote):
        with pytest.raises(TypeError, match=r"\.broadcast"):
            use(1)

    async def awaiting():
        return method.bind(1)

    for function in (lambda: method.bind(1), awaiting):
        with pytest.raises(asyncdag.CompileError, match=r"\.broadcast"):
            await (await asyncdag.compile(function)).execute()
    with pytest.raises(TypeError, match="is for a pool"):
        learners[0].load.options(sticky=True)
    with pytest.raises(asyncdag.Error, match="cannot be pickled"):
        await method.broadcast(number for number in ())
    for attempt in (functools.partial(lambda pool: sticky(pool.load)(1), pool), functools.partial(method.broadcast, 1)):
        with pytest.raises(asyncdag.Error, match="only the process that made a pool can make a sticky broadcast"):
            await witness.apply(attempt)
    assert await pool.seen() == []
