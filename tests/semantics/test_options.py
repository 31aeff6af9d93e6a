"""Each option of a method, with each way of calling it: the option is honoured, or is refused with a clear error."""

import pickle

import pytest
from support import collect

import asyncdag

from .helpers import run


async def group_items(self):
    yield asyncdag.current().group


async def name_items(self):
    yield self.name


async def call(handle, way, generator, **options):
    """Return the first item of an async generator that runs as a method, in one of the ways that make no node."""

    async def first(self):
        return (await collect(generator(self)))[0]

    if way == "stream":
        return (await collect(handle.generate.options(**options)(generator)))[0]
    method = handle.run.options(**options)
    if way == "broadcast":
        return (await method.broadcast(first))[0]
    return await (method.remote if way == "remote" else method)(first)


WAYS = ["direct", "remote", "stream", "broadcast"]


@pytest.mark.parametrize("way", WAYS)
async def test_the_concurrency_group_is_honoured(a, b, way):
    for handle in (a, asyncdag.pool([a, b])):
        assert await call(handle, way, group_items, concurrency_group="pair") == "pair"


@pytest.mark.parametrize("way", ["direct", "remote", "stream"])
@pytest.mark.parametrize("spread", [False, True])
async def test_a_key_chooses_the_replica_that_it_chooses_for_a_node(a, b, form, way, spread):
    pool, keys = asyncdag.pool([a, b]), range(8)
    expected = [await pool.whoami.options(key=key)() for key in keys]
    assert await run(form(lambda: [pool.whoami.options(key=key, spread=spread).bind() for key in keys])) == expected
    assert [await call(pool, way, name_items, key=key, spread=spread) for key in keys] == expected


@pytest.mark.parametrize("sticky", [False, True])
@pytest.mark.parametrize("routing_key", ["user", 0])
async def test_a_pools_broadcast_refuses_a_key_and_calls_no_replica(a, b, key, sticky, routing_key):
    record = asyncdag.pool([a, b]).record.options(key=routing_key, sticky=sticky)
    with pytest.raises(TypeError, match=r"key= chooses one replica.*Worker\.record.*key=None"):
        await record.broadcast(key, "called")
    assert await a.log(key) == await b.log(key) == []
    assert await record.options(key=None, sticky=False).broadcast(key, "called") == ["called"] * 2


@pytest.mark.parametrize("way", WAYS)
async def test_a_key_on_one_actor_chooses_that_actor(a, way):
    assert await call(a, way, name_items, key="user") == "a"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("option", ["after", "key"])
async def test_an_option_that_holds_a_node_is_refused(a, b, way, option):
    async def function():
        node = a.echo.bind(1)
        for handle in (a, asyncdag.pool([a, b])):
            with pytest.raises(TypeError, match=r"must be used with \.bind"):
                await call(handle, way, name_items, **{option: node})

    await run(function)


async def test_a_method_with_after_cannot_be_sent_away_from_its_graph(a, b):
    async def function():
        ordered = a.echo.options(after=b.echo.bind())
        with pytest.raises(TypeError, match="after= orders the nodes of a graph"):
            pickle.dumps(ordered)
        with pytest.raises(asyncdag.Error, match="after= orders the nodes of a graph"):
            await b.apply(ordered)

    await run(function)


@pytest.mark.parametrize("way", ["direct", "remote", "stream"])
async def test_sticky_is_refused_by_all_but_a_broadcast(a, b, way):
    with pytest.raises(TypeError, match=r"must be used with \.broadcast"):
        await call(asyncdag.pool([a, b]), way, name_items, sticky=True)


@pytest.mark.parametrize("way", WAYS)
async def test_a_method_with_the_options_of_a_node_can_still_be_called_from_another_loop(a, b, way):
    options = {"copy": False, "readonly": True, "spread": True}
    for handle in (a, asyncdag.pool([a])):
        assert await call(handle, way, name_items, **options) == "a"
    assert await b.apply(lambda: call(a, way, name_items, **options)) == "a"
    assert await a.apply(lambda: call(a, way, name_items, concurrency_group="pair", **options)) == "a"


@pytest.mark.parametrize("way", WAYS)
async def test_copy_false_is_refused_where_a_caller_on_the_same_loop_would_expect_the_object_itself(a, way):
    with pytest.raises(TypeError, match="always gives its caller a copy"):
        await a.apply(lambda: call(a, way, name_items, copy=False))
    assert await a.apply(lambda: call(a, way, name_items)) == "a"


async def test_each_direct_call_picks_its_own_replica_as_spread_asks(a, b, key):
    pool = asyncdag.pool([a, b])

    async def function():
        pinned = await pool.whoami.bind()
        held, busy = pool.hold.bind(key), a if pinned == "a" else b
        await busy.until(key, "start")
        other = await pool.whoami.options(spread=True)()
        await busy.open(key)
        await held
        return {pinned, other}

    await a.echo(), await b.echo()
    assert await run(function) == {"a", "b"}
