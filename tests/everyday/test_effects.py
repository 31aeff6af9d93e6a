"""A call to a remote object takes effect once, whatever starts it and whenever it comes."""

import asyncio

import pytest
from support import Counter, Flaky, Worker, collect, start

import asyncdag


@pytest.fixture(scope="module")
def other(backend):
    return Worker.remote("other")


@pytest.fixture
async def counter():
    async with asyncdag.open_state() as state:
        yield await state.create("counter", Counter)


def retrying(function):
    return asyncdag.compile(function, retries=1, retry_on=Flaky)


def fail_once():
    if asyncdag.current().attempt == 0:
        raise Flaky


async def add(counter):
    return await counter.add()


async def add_and_fail_once(counter):
    count = await counter.add()
    fail_once()
    return count


# Starters


async def by_direct_calls(workers, counter):
    return await asyncio.gather(*[workers.apply(add, counter) for _ in range(2)])


async def by_remote_calls(workers, counter):
    return await asyncio.gather(*[workers.apply.remote(add, counter) for _ in range(2)])


async def by_a_broadcast(workers, counter):
    return await workers.apply.broadcast(add, counter)


async def by_a_map(workers, counter):
    async with retrying(lambda counter: workers.apply.bind(add_and_fail_once, counter)) as graph:
        return await collect(graph.map([counter, counter]))


async def by_an_awaiting_function(workers, counter):
    async def function():
        return [await counter.add(), await workers.apply.bind(add, counter)]

    async with asyncdag.compile(function) as graph:
        return await graph.execute()


async def by_threads(workers, counter):
    return await asyncio.gather(*[asyncio.to_thread(asyncio.run, counter.add()) for _ in range(2)])


@pytest.mark.parametrize(
    "starter", [by_direct_calls, by_remote_calls, by_a_broadcast, by_a_map, by_an_awaiting_function, by_threads]
)
async def test_each_kind_of_nested_work_takes_effect_once(worker, other, counter, starter):
    async def node(workers):
        counts = await starter(workers, counter)
        fail_once()
        return sorted(counts)

    async with retrying(lambda workers: worker.apply.bind(node, workers)) as graph:
        workers = asyncdag.pool([worker, other])
        assert [await graph.execute(workers), await graph.execute(workers)] == [[1, 2], [3, 4]]
    assert await counter.read() == 4


class Rank(asyncdag.Actor):
    async def add(self, counter, *after):
        return await counter.add()


@pytest.mark.parametrize("awaits", [False, True])
async def test_each_rank_of_each_mesh_node_takes_effect_once(worker, counter, awaits):
    async def node(mesh):
        def fixed():
            return [mesh.add.bind(counter), mesh.add.bind(counter)]

        async def awaiting():
            return [await mesh.add.bind(counter), await mesh.add.bind(counter)]

        async with asyncdag.compile(awaiting if awaits else fixed) as graph:
            first, second = await graph.execute()
        fail_once()
        return sorted([*first, *second])

    async with asyncdag.mesh(Rank, 2).remote() as mesh, retrying(lambda: worker.apply.bind(node, mesh)) as graph:
        assert await graph.execute() == [1, 2, 3, 4]
    assert await counter.read() == 4


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("ticks", [0, 1])
async def test_a_retry_that_makes_fewer_calls_succeeds(worker, other, counter, nested, ticks):
    def tick():
        return other.apply(add, counter) if nested else add(counter)

    async def node():
        counts = [await tick() for _ in range(ticks if asyncdag.current().attempt else 3)]
        fail_once()
        return counts

    async with retrying(lambda: worker.apply.bind(node)) as graph:
        assert await graph.execute() == [1] * ticks
    assert await counter.read() == 3


# Batches


class Batched(Worker):
    @asyncdag.batch(max_size=2, max_wait=60)
    async def count(self, items, counters, helpers):
        """An item named "flaky" fails in its first batch. Only items with a counter make their batch call it."""
        self.board.note("batches", tuple(items))
        if "held" in items:
            await self.hold("batch")
        for counter, helper in zip(counters, helpers, strict=True):
            if counter is not None:
                await (helper.apply(add, counter) if helper else add(counter))
        is_first = sum("flaky" in batch for batch in self.board.logs["batches"]) == 1
        return [Flaky() if item == "flaky" and is_first else item for item in items]


@pytest.mark.parametrize("nested", [False, True])
async def test_the_retry_of_a_batch_that_called_fails_alone(other, counter, nested):
    helper = other if nested else None
    async with Batched.remote() as actor, retrying(lambda item, it: actor.count.bind(item, it, helper)) as graph:
        flaky = start(graph.execute("flaky", counter))
        rest = [start(graph.execute(item, counter)) for item in "abc"]
        with pytest.raises(asyncdag.RecoveryFailed, match="batch"):
            await flaky
        assert await asyncio.gather(*rest) == ["a", "b", "c"]
    assert await counter.read() == 4


async def test_a_retried_item_whose_new_batch_makes_no_call_succeeds(counter):
    async with Batched.remote() as actor, retrying(lambda item, it: actor.count.bind(item, it, None)) as graph:
        assert await asyncio.gather(graph.execute("flaky", None), graph.execute("a", counter)) == ["flaky", "a"]
    assert await counter.read() == 1


async def test_an_item_whose_earlier_batch_made_no_call_is_retried(counter):
    async with Batched.remote() as actor, retrying(lambda item: actor.count.bind(item, None, None)) as graph:
        assert await asyncio.gather(graph.execute("flaky"), graph.execute("a")) == ["flaky", "a"]
        assert await actor.log("batches") == [("flaky", "a"), ("flaky",)]


async def test_a_batch_that_outlasts_an_items_attempt_serves_its_other_items(worker, counter):
    async def sibling(actor):
        await actor.until("batch", "start")
        fail_once()
        await actor.open("batch")

    async with (
        Batched.remote() as actor,
        retrying(lambda: [actor.count.bind("held", counter, None), worker.apply.bind(sibling, actor)]) as graph,
    ):
        retried, innocent = start(graph.execute()), start(actor.count("a", counter, None))
        with pytest.raises(asyncdag.RecoveryFailed, match="batch"):
            await retried
        assert await innocent == "a"
    assert await counter.read() == 2


# Work that outlives its retrier


async def leave_a_task(self, key, work, first=None, flaky=False):
    """Start `work`, whose outcome `outcome_of` gives, and return once `first` has."""

    async def run():
        try:
            return await work(attempt)
        except Exception as error:
            return error

    attempt = asyncdag.current().attempt
    self.kept[key, attempt] = asyncio.create_task(run())
    if first is not None:
        await first(attempt)
    if flaky:
        fail_once()


async def outcome_of(self, key, attempt=0):
    return await self.kept.pop((key, attempt))


async def add_later(self, key, counter):
    await self.hold(key)
    return [await counter.add(), await counter.add()]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("flaky", [False, True])
async def test_late_work_of_the_last_attempt_goes_through_and_a_stragglers_does_not(
    worker, other, counter, key, nested, flaky
):
    async def work(attempt):
        if nested:
            return await other.run(add_later, key, counter)
        await other.hold(key)
        return [await counter.add(), await counter.add()]

    def started(attempt):
        return other.until(key, "start", attempt + 1)

    async with retrying(lambda: worker.run.bind(leave_a_task, key, work, started, flaky)) as graph:
        await graph.execute()
    await other.open(key)
    assert await worker.run(outcome_of, key, int(flaky)) == [1, 2]
    if flaky:
        error = await worker.run(outcome_of, key)
        assert isinstance(error, asyncdag.RecoveryFailed) and "no telling" in str(error)
    assert await counter.read() == 2


async def test_late_work_is_refused_if_an_earlier_attempt_may_have_done_it(worker, other, counter, key):
    async def work(attempt):
        if attempt:
            await other.hold(key)
        return await counter.add()

    async with retrying(lambda: worker.run.bind(leave_a_task, key, work, lambda _: counter.reach(1), True)) as graph:
        await graph.execute()
    await other.open(key)
    assert "no telling" in str(await worker.run(outcome_of, key, 1))
    assert await counter.read() == 1


@pytest.mark.parametrize("flaky", [False, True])
async def test_a_nested_retrier_keeps_its_answers_after_the_outer_one_has_ended(worker, other, counter, key, flaky):
    async def inner(self):
        count = await counter.add()
        await self.hold(key)
        fail_once()
        return count, await counter.add()

    async def work(attempt):
        async with retrying(lambda: other.run.bind(inner)) as graph:
            return await graph.execute()

    def started(attempt):
        return other.until(key, "start", attempt + 1)

    async with retrying(lambda: worker.run.bind(leave_a_task, key, work, started, flaky)) as graph:
        await graph.execute()
    assert await counter.read() == 1
    await other.open(key)
    assert await worker.run(outcome_of, key, int(flaky)) == (1, 2)
    if flaky:
        await worker.run(outcome_of, key)
    assert await counter.read() == 2


async def test_a_call_that_waits_on_a_guard_outlives_its_retrier(worker, counter, key):
    async def work(attempt):
        return await counter.take(2)

    async def sent(attempt):
        await asyncio.sleep(0)
        await counter.add()

    async with retrying(lambda: worker.run.bind(leave_a_task, key, work, sent)) as graph:
        await graph.execute()
    await counter.add(2)
    assert await worker.run(outcome_of, key) == 1
