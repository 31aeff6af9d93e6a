"""Keys, broadcasts, and replicas that are broken."""

import asyncio
import collections
import contextlib
import math
import uuid

import numpy as np
import pytest
from support import Boom, Flaky, collect, crash, describe, start

import asyncdag
from asyncdag._pool import outliers

from .actors import Model, eventually, in_lanes, states

KEYS = [f"user-{number}" for number in range(40)]


@contextlib.asynccontextmanager
async def caller(form, pool, **options):
    async def awaiting():
        return pool.predict.bind()

    if form == "direct":
        yield pool.predict
    else:
        async with asyncdag.compile(
            awaiting if form == "awaiting" else lambda: pool.predict.bind(), **options
        ) as graph:
            yield graph.execute


@pytest.mark.parametrize("lanes", [1, 32])
@pytest.mark.parametrize("form", ["direct", "fixed", "awaiting"])
async def test_a_broken_replica_gets_a_trickle_and_then_its_share_again(models, form, lanes):
    pool = asyncdag.pool(models[:3])
    await pool.configure.broadcast(seconds=0.005 if lanes > 1 else 0)
    await models[0].configure(broken=True)
    async with caller(form, pool) as call:
        outcomes = await in_lanes(call, 600, lanes)
        assert 0 < sum(isinstance(outcome, Boom) for outcome in outcomes) < 60
        rows = await asyncdag.replicas(pool).statistics()
        assert [(row.state, row.error_rate) for row in rows] == [("failing", 1), ("ready", 0), ("ready", 0)]
        await pool.configure.broadcast()

        async def has_recovered():
            await in_lanes(call, 50, lanes)
            return await states(asyncdag.replicas(pool)) == ["ready"] * 3

        await eventually(has_recovered)

        async def has_its_share():
            return (await in_lanes(call, 300, 1)).count("a") == 100

        await eventually(has_its_share)


@pytest.mark.parametrize("form", ["fixed", "awaiting"])
async def test_with_retries_broken_replicas_fail_no_request(models, form):
    await models[0].configure(broken=True)
    await models[1].configure(broken=True)
    async with caller(form, asyncdag.pool(models[:3]), retries=2, retry_on=Boom) as call:
        assert await in_lanes(call, 600, 32) == ["c"] * 600


async def test_errors_that_hit_all_alike_shut_none_out(models, monkeypatch):
    # On a busy machine some replicas are found to be slow, and rightly get less work, whatever their errors.
    monkeypatch.setattr(outliers, "_SLOW", math.inf)
    pool = asyncdag.pool(models)
    await in_lanes(pool.predict, 100, 4)
    await pool.configure.broadcast(broken=True)
    await in_lanes(pool.predict, 200, 16)
    assert await states(asyncdag.replicas(pool)) == ["ready"] * 4
    assert collections.Counter(map(str, await in_lanes(pool.predict, 40, 1))).most_common(1)[0][1] <= 14


async def test_another_actors_error_is_not_a_replicas_and_its_retry_stays(models, witness, key):
    def once(self):
        if asyncdag.current().attempt == 0:
            raise Flaky

    pool = asyncdag.pool(models)

    def pipeline():
        first = pool.record.bind(key, 1)
        return witness.run.options(after=first).bind(once)

    async with asyncdag.compile(pipeline, retries=1, retry_on=Flaky) as graph:
        await in_lanes(graph.execute, 40, 1)
    assert sum(map(len, await pool.log.broadcast(key))) == 40
    assert [row.error_rate for row in await asyncdag.replicas(pool).statistics()] == [0] * 4


async def test_an_awaiting_retry_stays_on_the_replica_where_earlier_nodes_ran(models, key):
    pool = asyncdag.pool(models[:2])

    def once(self):
        if asyncdag.current().attempt == 0:
            raise Flaky
        return self.name

    async def pipeline():
        first = pool.record.bind(key, "kept")
        home = await pool.whoami.options(after=first).bind()
        return {home, await pool.run.bind(once), await pool.whoami.bind()}, pool.echo.bind(first)

    async with asyncdag.compile(pipeline, retries=1, retry_on=Flaky) as graph:
        names, value = await graph.execute()
    assert (len(names), value) == (1, "kept")
    assert sum(map(len, await pool.log.broadcast(key))) == 1


async def homes(pool):
    return [await pool.whoami.options(key=key)() for key in KEYS]


async def test_a_key_has_one_replica_however_it_is_given(models, witness):
    pool = asyncdag.pool(models)
    expected = await homes(pool)
    assert set(expected) == set("abcd")

    def whoami(key):
        return pool.whoami.options(key=key).bind()

    async def awaits(key):
        node = witness.echo.bind(key)
        await node
        return [whoami(key), whoami(node), whoami(witness.echo.bind({"user": key})["user"])]

    graphs = [
        lambda key: [whoami(key)],
        lambda key: [whoami(witness.echo.bind([key])[0]), witness.echo.bind(whoami(key))],
        awaits,
    ]
    for function in graphs:
        async with asyncdag.compile(function) as graph:
            assert [set(names) async for names in graph.map(KEYS)] == [{name} for name in expected]

    async def all_at_once():
        return [whoami(key) for key in KEYS]

    for function in (all_at_once, lambda: [whoami(key) for key in KEYS]):
        async with asyncdag.compile(function) as graph:
            assert await graph.execute() == expected
    assert [await pool.whoami.options(key=key).remote() for key in KEYS[:5]] == expected[:5]
    assert await witness.apply(homes, pool) == await homes(asyncdag.pool(models[::-1])) == expected
    assert await witness.apply(lambda method: method(), pool.whoami.options(key=KEYS[0])) == expected[0]


async def test_a_fixed_graph_with_a_node_as_a_key_is_a_fixed_graph_in_all_else(models, witness, key):
    pool = asyncdag.pool(models)

    def pipeline(user, fails=False):
        name = pool.predict.options(key=witness.echo.bind(user)).bind({"constant": [user]})
        witness.count.bind(key, 2)
        witness.apply.bind(lambda fails: 1 / (not fails), fails)
        return pool.tokens.options(key=user, after=name).bind(2)

    async with asyncdag.compile(pipeline) as graph:
        assert "Model.tokens (stream)" in str(graph)
        name = await pool.whoami.options(key="ann")()
        assert await collect(graph.stream(user="ann")) == [name] * 2
        assert await witness.log(key) == ["start", "closed"]
        assert [node.calls for node in (await graph.statistics()).nodes.values()] == [1] * 5
        assert await witness.apply(lambda copy: collect(copy.stream("ann")), graph) == [name] * 2
        with pytest.raises(ZeroDivisionError):
            await collect(graph.stream("ann", fails=True))


async def test_equal_keys_agree_and_none_is_no_key(models):
    pool = asyncdag.pool(models)
    for same in ([7, 7.0, np.int64(7)], [True, 1], [("a", 1), ("a", 1.0)], [uuid.UUID(int=5)] * 2):
        assert len({await pool.whoami.options(key=key)() for key in same}) == 1
    assert {await pool.whoami.options(key=None)() for _ in range(4)} == set("abcd")


async def test_a_key_leaves_its_replica_only_when_it_must(models):
    victim = Model.remote("victim")
    pool = asyncdag.pool(models[:2])
    replicas, first = asyncdag.replicas(pool), await homes(pool)
    await replicas.add(victim)
    second = await homes(pool)
    assert "victim" in second
    assert all(now in (before, "victim") for before, now in zip(first, second, strict=True))
    await crash(victim, restart=False)
    assert await homes(pool) == first
    await replicas.remove(models[0])
    assert await homes(pool) == ["b"] * len(KEYS)


async def test_exceptions_never_move_a_key(models):
    pool = asyncdag.pool(models[:3])
    user = KEYS[(await homes(pool)).index("a")]
    await models[0].configure(broken=True)
    predict = pool.predict.options(key=user)
    async with asyncdag.compile(lambda: predict.bind(), retries=1, retry_on=Boom) as graph:
        with pytest.raises(Boom, match="a is broken"):
            await graph.execute()
    before = await homes(pool)
    await in_lanes(pool.predict, 200, 1)
    assert (await states(asyncdag.replicas(pool)))[0] == "failing"
    assert all(isinstance(outcome, Boom) for outcome in await in_lanes(predict, 50, 1))
    assert await homes(pool) == before


async def test_a_key_with_no_stable_form_is_refused(models, witness, key):
    pool = asyncdag.pool(models)

    async def awaits(user):
        return pool.record.options(key=witness.echo.bind(user)).bind(key, 1)

    with pytest.raises(TypeError, match=r"object cannot be a key.*Use a str"):
        pool.whoami.options(key=("a", object()))
    for function in (awaits, lambda user: pool.record.options(key=user).bind(key, 1)):
        async with asyncdag.compile(function) as graph:
            with pytest.raises(TypeError, match="set cannot be a key"):
                await graph.execute({1})
    with pytest.raises(TypeError, match=r"\.bind"):
        pool.whoami.options(key=witness.echo.bind())()
    assert await pool.log.broadcast(key) == [[]] * 4


async def test_a_key_that_fails_fails_its_node(models, witness):
    pool = asyncdag.pool(models)

    async def pipeline():
        with pytest.raises(Boom, match="no user"):
            await pool.whoami.options(key=witness.fail.bind("no user")).bind()
        return "caught"

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute() == "caught"


async def test_a_broadcast_calls_every_replica_that_lives(models, key):
    victim = Model.remote("victim")
    pool = asyncdag.pool([*models[:3], victim])
    assert await pool.whoami.broadcast() == ["a", "b", "c", "victim"]
    await crash(victim, restart=False)
    assert await pool.add.broadcast("x", right="y") == ["xy"] * 3
    assert await models[0].whoami.broadcast() == ["a"]
    with pytest.raises(TypeError, match="stream"):
        await pool.tokens.broadcast(1)


async def test_a_broadcast_that_fails_lets_the_other_calls_end(models, key):
    async def work(self):
        return await self.predict() and await self.hold(key)

    await models[1].configure(broken=True)
    broadcast = start(asyncdag.pool(models[:2]).run.broadcast(work))
    await models[0].until(key, "start")
    await asyncio.wait([broadcast], timeout=0.05)
    await models[0].open(key)
    with pytest.raises(Boom) as caught:
        await broadcast
    assert "failed on 1 of 2 replicas: 1." in describe(caught.value)
    assert await models[0].log(key) == ["start", "end"]


async def test_a_key_that_fails_everywhere_leaves_no_replica_shut_out(models):
    pool = asyncdag.pool(models)
    before = await homes(pool)
    await in_lanes(pool.fail.options(key="bad input"), 60, 1)
    assert await states(asyncdag.replicas(pool)) == ["ready"] * 4
    assert await homes(pool) == before


async def test_equal_pools_share_a_replica_until_one_changes(models):
    first, second = asyncdag.pool(models[:2]), asyncdag.pool(models[:2])
    async with asyncdag.compile(lambda: (first.whoami.bind(), second.whoami.bind())) as graph:
        assert set(await in_lanes(graph.execute, 20, 4)) == {("a", "a"), ("b", "b")}
        await asyncdag.replicas(second).remove(models[0])
        assert {name for _, name in await in_lanes(graph.execute, 20, 4)} == {"b"}


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("form", ["fixed", "awaiting", "held", "held for a node"])
async def test_a_streams_exception_counts_against_its_producer_whoever_raises_it(models, form, retries):
    producers, readers = asyncdag.pool(models[:3]), asyncdag.pool([models[3], Model.remote("e")])
    await readers.whoami.broadcast()
    await models[0].configure(broken=True)

    def fixed():
        return readers.collect.bind(readers.doubled.bind(producers.tokens.bind(1)))

    async def awaiting():
        if form == "awaiting":
            return fixed()
        stream = producers.tokens.bind(1)
        return await (collect(stream) if form == "held" else readers.collect.bind(stream))

    async with asyncdag.compile(fixed if form == "fixed" else awaiting, retries=retries, retry_on=Boom) as graph:
        outcomes = await in_lanes(graph.execute, 300, 4)
    assert sum(isinstance(outcome, Boom) for outcome in outcomes) <= (0 if retries else 30)
    assert await states(asyncdag.replicas(producers)) == ["failing", "ready", "ready"]
    assert [row.error_rate for row in await asyncdag.replicas(readers).statistics()] == [0, 0]


async def test_a_key_may_be_a_tuple_of_inputs_nodes_and_constants(models, witness):
    pool = asyncdag.pool(models)
    expected = [await pool.whoami.options(key=("tenant", (key, 1)))() for key in KEYS]

    def of_inputs(user):
        return pool.whoami.options(key=("tenant", (user, 1))).bind()

    def of_nodes(user):
        return pool.whoami.options(key=(witness.echo.bind("tenant"), (user, witness.echo.bind(1)))).bind()

    async def awaiting(user):
        return of_nodes(user)

    for function in (of_inputs, of_nodes, awaiting):
        async with asyncdag.compile(function) as graph:
            assert await collect(graph.map(KEYS)) == expected
