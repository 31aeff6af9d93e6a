"""One caller's `.remote` calls to a class of plain `def` methods run in the order in which they were made."""

import asyncio
import collections
import contextlib
import functools
import threading

import pytest
import ray
from support import Boom, settle

import asyncdag


class Ledger(asyncdag.Actor, concurrency_groups={"side": 1}):
    def __init__(self, on_start=None):
        self.entries = collections.defaultdict(list)
        self.on_start = on_start
        self.unblocked = threading.Event()
        self.gate = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        if self.on_start is not None:
            await self.on_start()
        yield

    def write(self, key, entry, ballast=None):
        self.entries[key].append(entry)

    def also_write(self, key, entry, result_bytes=0):
        self.entries[key].append(entry)
        return bytes(result_bytes)

    def refuse(self):
        raise Boom

    @asyncdag.batch(max_size=3, max_wait=0.2)
    def write_together(self, keys, entries):
        self.entries[keys[0]].append(entries)
        return entries

    def read(self, key):
        return self.entries[key]

    def block(self):
        self.unblocked.wait(60)
        self.unblocked.clear()

    @asyncdag.method(concurrency_group="side")
    def unblock(self):
        self.unblocked.set()

    def pass_gate(self):
        return self.gate.wait()

    def open_gate(self):
        self.gate.set()


@pytest.fixture(scope="module")
def ledger(backend):
    return Ledger.remote()


def write_many(ledger, key, count):
    for number in range(count):
        if number % 3:
            ledger.write.remote(key, number, bytes(2**20) if number % 50 == 1 else None)
        else:
            ledger.also_write.remote(key, number)
    return ledger.read.remote(key)


async def test_calls_keep_their_order_across_methods_and_large_arguments(ledger, key):
    assert await write_many(ledger, key, 500) == list(range(500))


async def test_calls_keep_their_order_while_the_actor_starts(a, key):
    starting = Ledger.remote(functools.partial(a.hold, key))
    entries = write_many(starting, key, 100)
    await a.until(key, "start")
    await a.open(key)
    assert await entries == list(range(100))


async def test_calls_wait_behind_one_whose_reference_is_not_ready(a, ledger, key):
    ledger.write.remote(key, "before")
    ledger.write.remote(key, a.hold.remote(key, "resolved"))
    ledger.write.remote(key, "after")
    entries = ledger.read.remote(key)
    while not await ledger.read(key):
        pass
    await settle(a)
    assert await ledger.read(key) == ["before"]
    await a.open(key)
    assert await entries == ["before", "resolved", "after"]


async def test_another_caller_and_another_loop_do_not_wait_for_that_reference(a, ledger, key):
    async def write_first():
        await ledger.write.remote(key, "other caller")
        return "resolved"

    async def after_the_gate(self):
        await self.hold(key)
        return await write_first()

    ledger.write.remote(key, a.run.remote(after_the_gate))
    await ledger.write.options(concurrency_group="side").remote(key, "other loop")
    await a.open(key)
    assert await ledger.read.remote(key) == ["other loop", "other caller", "resolved"]


async def test_each_of_several_callers_keeps_its_own_order(a, b, ledger, key):
    async def write(name):
        return await write_many(ledger, (key, name), 100)

    assert await asyncio.gather(a.apply(write, "a"), b.apply(write, "b"), write("own")) == [list(range(100))] * 3


async def test_calls_that_fail_hold_up_no_later_call_and_let_none_overtake(a, ledger, key):
    ledger.write.remote(key, a.hold.remote(key, "first"))
    failures = [ledger.write.remote(key, failed := a.fail.remote()), ledger.refuse.remote()]
    with pytest.raises(asyncdag.Error, match="cannot be pickled"):
        ledger.write.remote(key, threading.Lock())
    ledger.write.remote(key, "last")
    with pytest.raises(Boom):
        await failed
    await settle(a)
    await a.open(key)
    assert await ledger.read.remote(key) == ["first", "last"]
    for failure in failures:
        with pytest.raises(Boom):
            await failure


@pytest.mark.ray_only
async def test_cancelled_calls_hold_up_no_later_call_and_let_none_overtake(a, ledger, key):
    ledger.write.remote(key, a.hold.remote(key, "first"))
    unsent, arrived = ledger.write.remote(key, a.hold.remote(f"{key} never")), ledger.write.remote(key, "cancelled")
    ledger.write.remote(key, "last")
    await ledger.read.options(concurrency_group="side").remote(key)
    for call in (unsent, arrived):
        ray.cancel(call)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            await call
    await a.open(key)
    assert await ledger.read.remote(key) == ["first", "last"]
    await a.open(f"{key} never")


async def test_large_results_let_no_call_overtake(ledger, key):
    await write_many(ledger, f"{key} installed", 2)  # A blocked loop could not install the methods' plans.
    ledger.block.remote()
    results = [ledger.also_write.remote(key, number, 65 * 2**20 if number < 2 else 0) for number in range(3)]
    ledger.write.remote(key, 3)
    entries = ledger.read.remote(key)
    for _ in range(20):
        await ledger.read.options(concurrency_group="side").remote(key)
    await ledger.unblock.remote()
    assert await entries == [0, 1, 2, 3]
    del results


async def test_consecutive_items_share_a_batch_and_other_calls_wait_for_it(ledger, key):
    ledger.write.remote(key, "before")
    ledger.write_together.remote(key, "alone")
    ledger.write.remote(key, "between")
    for number in range(300):
        ledger.write_together.remote(key, number)
    before, alone, between, *batches = await ledger.read.remote(key)
    assert (before, alone, between) == ("before", ["alone"], "between")
    assert [number for batch in batches for number in batch] == list(range(300))
    assert max(map(len, batches)) == 3


async def test_a_def_method_that_returns_an_awaitable_holds_up_no_later_call(ledger):
    await asyncio.gather(ledger.pass_gate.remote(), ledger.open_gate.remote())


async def test_each_replica_of_a_pool_gets_its_calls_in_order(ledger, key):
    pool = asyncdag.pool([ledger, other := Ledger.remote()])
    for number in range(100):
        pool.write.remote(key, number)
    first, second = await ledger.read.remote(key), await other.read.remote(key)
    assert (first, second, sorted(first + second)) == (sorted(first), sorted(second), list(range(100)))


async def test_the_order_goes_on_in_a_restarted_actor(a, key):
    ledger = Ledger.options(max_restarts=1, max_task_retries=-1).remote()
    first = ledger.write.remote(key, "old life")
    ledger.write.remote(key, a.hold.remote(key, "resolved"))
    await first
    await asyncio.sleep(0.6)  # Nothing shows when the old life has been told that the first call is over.
    asyncdag.kill(ledger, restart=True)
    while True:
        with contextlib.suppress(asyncdag.ActorDiedError):
            if await ledger.read(key) == []:
                break
    ledger.write.remote(key, "new life")
    await a.open(key)
    assert await ledger.read.remote(key) == ["resolved", "new life"]


async def test_dropping_the_handle_loses_no_call_that_is_still_waiting(a, key):
    ledger = Ledger.remote()
    ledger.write.remote(key, a.hold.remote(key, "resolved"))
    entries = ledger.read.remote(key)
    del ledger
    await settle(a)
    await a.open(key)
    assert await entries == ["resolved"]
