"""References as arguments: `.remote` resolves one that is itself an argument, and nothing else does."""

import asyncio

import numpy as np
import pytest
import ray
from support import Boom, Worker, crash, settle

import asyncdag


class Holder(asyncdag.Actor):
    def __init__(self, *args, **kwargs):
        self.arguments = args, kwargs

    async def given(self):
        return self.arguments

    async def take(self, *args, **kwargs):
        return args, kwargs

    @asyncdag.batch(max_size=3, max_wait=60)
    async def share(self, numbers):
        return [number / sum(numbers) for number in numbers]


@pytest.fixture(scope="module")
def holder(backend):
    return Holder.remote()


async def fetch(reference):
    return "awaited", await reference


async def test_a_remote_call_gets_the_values_of_references_in_their_own_places(a, b, holder):
    assert await b.add.remote(a.add.remote(a.add.remote(1))) == 4
    no, none = a.echo.remote(False), b.echo.remote(None)
    args, kwargs = await holder.take.remote(0, no, 2, none, no, x=1, y=no, z=3)
    assert (args, list(kwargs.items())) == ((0, False, 2, None, False), [("x", 1), ("y", False), ("z", 3)])


async def test_a_resolved_array_is_the_methods_own_writable_copy(a, b):
    def double(array, other):
        array *= 2
        other += 1
        return array.sum(), other.sum()

    ones = a.apply.remote(np.ones, 2**17)
    for _ in range(2):
        assert await b.apply.remote(double, ones, np.zeros(2**17)) == (2**18, 2**17)


async def test_a_resolved_value_may_hold_a_local_class_a_handle_or_a_reference(a, b):
    class Parcel:
        def __init__(self, *contents):
            self.contents = contents

    async def unwrap(parcel):
        handle, reference = parcel.contents
        return await handle.whoami(), await reference

    assert await b.apply.remote(unwrap, a.echo.remote(Parcel(a, a.echo.remote(7)))) == ("a", 7)


async def test_a_list_a_direct_call_a_broadcast_and_a_node_pass_a_reference_as_it_is(a, b):
    reference = a.echo.remote(1)
    assert await b.apply.remote(lambda references: fetch(*references), [reference]) == ("awaited", 1)
    assert await b.apply(fetch, reference) == ("awaited", 1)
    assert await asyncdag.pool([a, b]).apply.broadcast(fetch, reference) == [("awaited", 1)] * 2
    async with asyncdag.compile(lambda x: [b.apply.bind(fetch, y) for y in (x, reference)]) as graph:
        assert await graph.execute(reference) == [("awaited", 1)] * 2


async def test_pools_and_batch_methods_resolve_references(a, b, holder):
    pool = asyncdag.pool([a, b])
    assert await pool.add.options(key="k").remote(pool.add.remote(1), right=pool.echo.remote(5)) == 7
    shares = [holder.share.remote(a.echo.remote(number)) for number in (1, 2, 5)]
    assert await asyncio.gather(*shares) == [1 / 8, 2 / 8, 5 / 8]


async def test_a_node_with_retries_can_chain_remote_calls(a, b, c, key):
    async def chain(x):
        result = await b.add.remote(a.add.remote(x))
        if asyncdag.current().attempt == 0:
            raise Boom
        return result

    async with asyncdag.compile(lambda x: c.apply.bind(chain, x), retries=1, retry_on=Boom) as graph:
        assert await graph.execute(1) == 3


async def test_a_call_that_waits_for_a_reference_holds_up_no_other_call_of_an_async_class(a, key):
    waiting = a.add.options(concurrency_group="compute").remote(a.hold.remote(key, 1))
    assert await a.echo.options(concurrency_group="compute").remote("free") == "free"
    await a.open.remote(key)
    assert await waiting == 2


async def test_a_failed_reference_fails_its_readers_with_its_own_exception_and_they_do_not_run(a, b, key):
    failed = a.fail.remote("at the source")
    for reader in (b.record.remote(key, failed), a.record.remote(key, value=b.echo.remote(failed))):
        with pytest.raises(Boom, match="at the source"):
            await reader
    assert await a.log(key) == await b.log(key) == []


async def test_stopping_an_actor_waits_for_a_call_that_waits_for_a_reference(a, key):
    worker = Worker.remote()
    result = worker.add.remote(a.hold.remote(key, 1))
    stopping = asyncio.ensure_future(asyncdag.stop(worker))
    await settle(worker)
    await a.open(key)
    await stopping
    assert await result == 2


async def test_killing_an_actor_ends_what_waits_for_a_reference(a, b, key):
    pending = a.hold.remote(key)
    started, unstarted = Worker.remote(), Worker.remote(pending)
    await started.echo()
    calls = [started.echo.remote(pending), unstarted.echo.remote()]
    asyncdag.kill(started)
    asyncdag.kill(unstarted)
    for call in calls:
        with pytest.raises((asyncdag.ActorDiedError, ray.exceptions.ActorDiedError)):
            await call
    await a.open(key)


@pytest.mark.ray_only
async def test_cancelling_a_reader_spares_its_source_and_cancelling_a_source_fails_its_reader(a, b, key):
    source = a.hold.remote(key, "value")
    cancelled, reader = b.record.remote(key, source), b.record.remote(key, source)
    await a.until(key, "start")
    ray.cancel(cancelled)
    with pytest.raises(ray.exceptions.TaskCancelledError):
        await cancelled
    assert await a.log(key) == ["start"]
    ray.cancel(source)
    await a.until(key, "cancelled")
    with pytest.raises(ray.exceptions.TaskCancelledError):
        await reader
    assert await b.log(key) == []


@pytest.mark.ray_only
async def test_references_from_put_and_from_tasks_are_resolved(a):
    assert await a.add.remote(ray.put(1), ray.remote(lambda: 2).remote()) == 3


async def test_init_gets_the_values_of_references_once_they_are_ready(a, key):
    ready = a.echo.remote(False)
    holder = Holder.remote(0, a.hold.remote(key, a), [ready], flag=ready)
    await a.until(key, "start")
    await a.open(key)
    (zero, handle, (reference,)), kwargs = await holder.given()
    assert (zero, handle, await reference, kwargs) == (0, a, False, {"flag": False})


async def test_an_actor_restarts_with_the_values_of_references_that_its_maker_has_dropped(a):
    worker = Worker.options(max_restarts=1).remote(a.echo.remote("named"), seed=a.apply.remote(np.ones, 2**17))
    await crash(worker, restart=True)
    assert await worker.run(lambda self: (self.name, self.local.seed.sum())) == ("named", 2**17)


class TwoPartBoom(Exception):
    """Ray cannot unpickle it, as its `args` do not fit its `__init__`."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize("error", [Boom("at the source"), TwoPartBoom("at the", "source")], ids=["plain", "odd"])
async def test_an_actor_that_is_given_a_failed_reference_dies_for_good_and_says_why(a, error):
    holder = Holder.options(max_restarts=-1).remote(a.throw.remote(error))
    with pytest.raises(asyncdag.ActorDiedError, match="Boom: at the source"):
        await holder.given()


@pytest.mark.ray_only
async def test_an_actor_takes_no_resources_until_its_references_are_ready(a, key):
    needs_a_cpu = ray.remote(num_cpus=1)(lambda value: value).remote(a.hold.remote(key, 1))
    holder = Holder.options(num_cpus=ray.cluster_resources()["CPU"]).remote(needs_a_cpu)
    await settle(a)
    await a.open(key)
    assert await holder.given() == ((1,), {})
