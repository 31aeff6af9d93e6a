import asyncio
import contextvars
import pickle
import sys
import threading

import numpy as np
import pytest
import ray
from shared_memory import filled, home
from support import Boom, Counter, Worker, cancel, describe, settle, start

import asyncdag
from asyncdag import scatter

from .actors import Rank, Traveller, rank

REQUEST = contextvars.ContextVar("REQUEST", default=None)


async def test_a_call_runs_on_every_rank_and_gives_a_list_by_rank(three):
    results = await three.whoami()
    assert results == [("three", 0), ("three", 1), ("three", 2)]
    assert type(results) is list
    assert await three[Rank.whoami]() == await three.whoami.remote() == results
    assert await three.echo(value={"a": 1}) == [{"a": 1}] * 3


async def test_a_rank_knows_itself_in_init(three):
    assert [(info.rank, info.size) for info in await three.attribute("at_init")] == [(0, 3), (1, 3), (2, 3)]


async def test_a_mesh_may_have_one_rank():
    async with asyncdag.mesh(Rank, 1).remote() as one:
        assert [await one.echo(5), await one.echo(scatter([[6]]))] == [[5], [[6]]]


@pytest.mark.parametrize("values", [[1, "b", None], (1, 2, 3), range(3), {0: "a", 1: "b", 2: "c"}], ids=repr)
async def test_scatter_gives_each_rank_its_own(three, values):
    assert await three.echo(scatter(values)) == [values[number] for number in range(3)]


async def test_scatter_may_be_a_keyword_or_inside_an_argument(three):
    assert await three.echo(scatter([scatter("abc"), 1, 2])) == ["a", 1, 2]
    results = await three.apply(dict, {"a": scatter([1, 2, 3])}, b=scatter("xyz"), c=0)
    assert results == [{"a": a, "b": b, "c": 0} for a, b in zip([1, 2, 3], "xyz", strict=True)]


async def test_a_shard_is_unpickled_only_by_its_rank_and_a_result_only_by_the_caller(three):
    results = await three.echo(scatter([Traveller(number) for number in range(3)]))
    assert [one.stops for one in results] == [(number, "elsewhere") for number in range(3)]


@pytest.mark.parametrize("size", [10, 2**18])
async def test_each_rank_owns_the_arrays_that_it_gets(three, size):
    def add(shared, own):
        shared += rank()
        own += shared
        return own

    shared, shards = np.ones(size), np.arange(3.0)[:, None] * np.ones(size)
    shared.flags.writeable = shards.flags.writeable = False
    for given in (shards, list(shards)):
        results = await three.apply(add, shared, scatter(given))
        assert [(set(result), result.flags.writeable) for result in results] == [({1}, True), ({3}, True), ({5}, True)]


async def test_large_bytes_and_handles_come_back(three, witness):
    assert await three.echo(b"x" * 2**20) == [b"x" * 2**20] * 3
    assert await three.echo(scatter([witness, [witness], None])) == [witness, [witness], None]


async def test_all_ranks_take_the_calls_of_several_callers_in_one_order_and_one_at_a_time(three, witness, key):
    async def call(name):
        await asyncio.gather(*[three.record(key, (name, number)) for number in range(100)])

    async with Worker.remote() as second:
        await asyncio.gather(call("here"), witness.apply(call, "first"), second.apply(call, "second"))
    first, *others = await three.log(key)
    assert len(set(first)) == 300
    assert others == [first, first]


async def test_a_call_waits_until_every_rank_has_left_the_one_before(three, witness, key):
    first = start(three.apply(lambda: witness.hold(key) if rank() == 2 else None))
    await witness.until(key, "start")
    second = start(three.apply(lambda: witness.record(key, "second")))
    await settle(witness)
    await witness.open(key)
    await asyncio.gather(first, second)
    assert await witness.log(key) == ["start", "end", "second", "second", "second"]


async def test_cancelling_a_running_call_only_abandons_it_and_a_waiting_one_runs_nowhere(three, witness, key):
    running = start(three.apply(lambda: witness.hold(key)))
    await witness.until(key, "start", 3)
    waiting = start(three.record(key, "waiting"))
    await settle(witness)
    await cancel(running)
    await cancel(waiting)
    await settle(witness)
    await witness.open(key)
    assert await three.log(key) == [[], [], []]
    assert await witness.log(key) == ["start"] * 3 + ["end"] * 3


async def test_a_call_runs_to_its_end_on_every_rank_when_its_graph_closes(three, witness, key):
    async with asyncdag.compile(lambda: three.apply.bind(lambda: witness.hold(key))) as graph:
        running = start(graph.execute())
        await witness.until(key, "start", 3)
    with pytest.raises(asyncdag.GraphClosedError):
        await running
    await settle(witness)
    await witness.open(key)
    await three.echo()
    assert await witness.log(key) == ["start"] * 3 + ["end"] * 3


class Unwelcome:
    def __reduce__(self):
        return _refuse_rank_2, ()


def _refuse_rank_2():
    if rank() == 2:
        raise pickle.UnpicklingError("not here")


@pytest.mark.parametrize("scattered", [False, True])
async def test_no_rank_runs_if_one_cannot_unpickle_its_arguments(three, key, scattered):
    with pytest.raises(asyncdag.Error, match=r"cannot be unpickled.*not here") as caught:
        await three.record(key, scatter([1, 2, Unwelcome()]) if scattered else Unwelcome())
    assert "rank 2" in describe(caught.value)
    assert await three.log(key) == [[], [], []]


async def test_no_rank_runs_if_one_cannot_unpickle_a_propagated_variable(three, key):
    token = asyncdag.propagate(REQUEST).set(Unwelcome())
    with pytest.raises(asyncdag.Error, match="not here"):
        await three.record(key, 1)
    REQUEST.reset(token)
    assert await three.log(key) == [[], [], []]


async def test_a_thread_of_a_rank_knows_its_rank(on_ray, three):
    assert await three.apply(lambda: asyncio.get_running_loop().run_in_executor(None, rank)) == [0, 1, 2]


@pytest.mark.parametrize("culprit", [0, 2])
async def test_an_exception_arrives_at_once_and_the_next_call_waits_for_the_others(three, witness, key, culprit):
    async def step():
        if rank() == culprit:
            raise Boom("on one rank")
        await witness.hold(key)

    incarnations = await three.attribute("incarnation")
    with pytest.raises(Boom, match="on one rank") as caught:
        await three.apply(step)
    assert f"rank {culprit}" in describe(caught.value)
    following = start(three.apply(lambda: witness.record(key, "next")))
    await witness.until(key, "start", 2)
    await settle(witness)
    await witness.open(key)
    await following
    assert await witness.log(key) == ["start"] * 2 + ["end"] * 2 + ["next"] * 3
    assert await three.attribute("incarnation") == incarnations


async def test_a_large_exception_arrives_while_rank_0_blocks(three, tmp_path):
    def step():
        if rank() == 1:
            raise Boom("x" * 2**20)
        while not (tmp_path / "heard").exists():
            threading.Event().wait(0.01)

    with pytest.raises(Boom) as caught:
        await three.apply(step)
    (tmp_path / "heard").touch()
    assert len(str(caught.value)) == 2**20
    assert await three.echo(1) == [1, 1, 1]


async def test_an_exception_that_holds_a_handle_is_heard_of_while_rank_0_blocks(three, witness, tmp_path):
    def step():
        if rank() == 1:
            raise Boom(witness)
        while not (tmp_path / "heard").exists():
            threading.Event().wait(0.01)

    with pytest.raises(asyncdag.Error, match=r"rank 1 raised .*Boom"):
        await three.apply(step)
    (tmp_path / "heard").touch()
    assert await three.echo(1) == [1, 1, 1]


async def test_ranks_share_the_callers_execution_scope_and_variables(three):
    async def look():
        await (await asyncdag.current_state().get("counter")).add()
        return asyncdag.current().execution, asyncdag.current().actor, REQUEST.get()

    asyncdag.propagate(REQUEST).set("r1")
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        first, *others = await three.apply(look)
        assert await counter.read() == 3
    assert others == [first, first]
    assert first[1:] == (three, "r1")


async def test_a_mesh_can_be_named_and_passed_on(witness, key):
    async with asyncdag.mesh(Rank.options(name=key), 2).remote("named") as mesh:
        assert await witness.apply(lambda it: it.whoami(), mesh) == [("named", 0), ("named", 1)]
        assert await asyncdag.get_actor(key).echo(1) == [1, 1]
        again = asyncdag.mesh(Rank, 2).options(name=key, get_if_exists=True).remote("another")
        assert await again.attribute("name") == ["named"] * 2


@pytest.mark.parametrize(("existing", "asked"), [(2, 3), (0, 1), (1, 0)])
async def test_get_if_exists_refuses_another_size(backend, key, existing, asked):
    class Echo(asyncdag.Actor, name=key, get_if_exists=True):
        def echo(self, value):
            return value

    def start(size):
        return (asyncdag.mesh(Echo, size) if size else Echo).remote()

    def groups():
        table = ray.util.placement_group_table() if backend == "ray" else {}
        return {name for name, group in table.items() if group["state"] != "REMOVED"}

    async with start(existing) as first:
        before = groups()
        with pytest.raises(ValueError, match=f"a mesh of {existing} Echo" if existing else "one actor of class Echo"):
            start(asked)
        assert groups() <= before
        assert await first.echo(1) == ([1] * existing or 1)


async def test_stopping_follows_earlier_calls_and_all_ranks_leave_their_lifespans_together(witness, key):
    async def slowly(value):
        await settle(witness)
        return value

    mesh = asyncdag.mesh(Rank, 3).remote(on_leaving=lambda: witness.hold(key))
    earlier = [start(mesh.apply(slowly, scatter([number] * 3))) for number in range(5)]
    stopping = start(asyncdag.stop(mesh))
    await witness.until(key, "start", 3)
    await witness.open(key)
    await stopping
    assert await witness.log(key) == ["start"] * 3 + ["end"] * 3
    assert await asyncio.gather(*earlier) == [[number] * 3 for number in range(5)]
    with pytest.raises(asyncdag.ActorDiedError, match="stopped"):
        await mesh.echo()


async def test_a_mesh_with_no_process_group_imports_no_torch(on_ray, three):
    assert await three.apply(lambda: "torch" in sys.modules) == [False] * 3


async def test_a_pool_of_two_meshes_rolls_to_a_new_version_with_no_failed_request():
    def version(name):
        return asyncdag.mesh(Rank, 2).remote(name)

    async def call(once):
        while not rolled.done():
            (name, _), (same, _) = await once()
            assert name == same
            seen.add(name)

    seen = set()
    async with asyncdag.pool([version("v1"), version("v1")]) as pool, asyncdag.compile(lambda: pool.whoami.bind()) as g:
        assert await pool.echo.broadcast(scatter("ab")) == [["a", "b"]] * 2
        rolled = start(asyncdag.replicas(pool).replace(lambda: version("v2")))
        await asyncio.gather(rolled, *[call(once) for once in (pool.whoami, g.execute) * 2])
        assert await pool.attribute.broadcast("name") == [["v2", "v2"]] * 2
    assert seen == {"v1", "v2"}


@pytest.mark.parametrize("way", ["node", "direct", "remote", "broadcast", "sticky broadcast"])
async def test_read_only_ranks_share_one_copy_of_an_argument_in_any_kind_of_call(three, on_ray, way):
    async def homes(readonly):
        handle = asyncdag.pool([three]) if "broadcast" in way else three
        method = handle.apply.options(readonly=readonly, sticky=way == "sticky broadcast")
        if way == "node":
            async with asyncdag.compile(lambda array: method.bind(home, array)) as graph:
                return await graph.execute(filled(1))
        if "broadcast" in way:
            return (await method.broadcast(home, filled(1)))[0]
        return await (method.remote if way == "remote" else method)(home, filled(1))

    shared, own = await homes(True), await homes(False)
    assert shared[1] == shared[2] is not None and own[1] != own[2]
