import asyncio

import pytest
from support import REQUEST, SEED, Boom, Worker, cancel, settle, start

import asyncdag

NEVER = 3600


class Batcher(Worker):
    @asyncdag.batch(max_size=3, max_wait=NEVER)
    async def triple(self, items):
        return [(item, list(items)) for item in items]

    @asyncdag.batch(max_size=100, max_wait=0.01)
    async def soon(self, items):
        return [item + 1 for item in items]

    @asyncdag.batch(max_size=2, max_wait=NEVER)
    async def by(self, functions):
        """Let the first item decide what the batch does."""
        return await self.run(functions[0])

    @asyncdag.method(concurrency_group="compute")
    @asyncdag.batch(max_size=4, max_wait=0)
    async def limited(self, items):
        return [(asyncdag.current().group, len(items))] * len(items)


@pytest.fixture(scope="module")
def batcher(backend):
    return Batcher.remote()


async def both(batcher, function):
    return await asyncio.gather(batcher.by(function), batcher.by(function), return_exceptions=True)


async def test_a_batch_starts_when_it_is_full(batcher):
    results = await asyncio.gather(*map(batcher.triple, range(6)))
    assert results == [(item, [0, 1, 2] if item < 3 else [3, 4, 5]) for item in range(6)]


async def test_a_batch_that_is_not_full_starts_after_max_wait(batcher):
    assert await batcher.soon(1) == 2
    assert await asyncio.gather(*map(batcher.soon, range(250))) == list(range(1, 251))


async def test_nodes_and_all_ways_to_call_share_a_batch(a, batcher):
    async with asyncdag.compile(lambda x: batcher.triple.bind(a.echo.bind(x))) as graph:
        results = await asyncio.gather(graph.execute(0), batcher.triple(1), batcher.triple.remote(2))
    assert [(item, sorted(batch)) for item, batch in results] == [(item, [0, 1, 2]) for item in range(3)]


async def test_items_gather_until_a_slot_is_free(batcher, key):
    holder = start(batcher.hold.options(concurrency_group="compute")(key))
    await batcher.until(key, "start")
    calls = []
    for item in range(6):
        calls.append(start(batcher.limited(item)))
        await settle(batcher)
    assert not any(call.done() for call in calls)
    # Sent on the items' own link, so it arrives after them all.
    await cancel(holder)
    assert await asyncio.gather(*calls) == [("compute", 4)] * 4 + [("compute", 2)] * 2


async def test_an_exception_in_the_list_fails_that_item_alone(batcher):
    good, bad = await both(batcher, lambda self: ["fine", Boom("this one")])
    assert (good, type(bad), str(bad)) == ("fine", Boom, "this one")


async def test_a_result_that_does_not_pickle_fails_that_item_alone(batcher):
    good, bad = await both(batcher, lambda self: ["fine", (number for number in ())])
    assert good == "fine"
    assert isinstance(bad, asyncdag.Error)


async def test_a_batch_that_raises_fails_every_item(batcher):
    assert [type(error) for error in await both(batcher, lambda self: self.fail())] == [Boom, Boom]


@pytest.mark.parametrize("results", [[], [1], [1, 2, 3], None], ids=str)
async def test_the_wrong_number_of_results_fails_every_item(batcher, results):
    for error in await both(batcher, lambda self: results):
        assert isinstance(error, asyncdag.Error)
        assert "Batcher.by" in str(error)
    assert await both(batcher, lambda self: [1, 2]) == [1, 2]


async def test_a_cancelled_item_is_dropped_while_it_waits(batcher):
    dropped = start(batcher.triple("dropped"))
    await settle(batcher)
    await cancel(dropped)
    await settle(batcher)
    assert await asyncio.gather(*map(batcher.triple, range(3))) == [(item, [0, 1, 2]) for item in range(3)]


async def test_a_running_batch_goes_on_while_one_item_is_wanted(batcher, key):
    first, second = (start(batcher.by(lambda self: self.hold(key, [1, 2]))) for _ in range(2))
    await batcher.until(key, "start")
    await cancel(first)
    await settle(batcher)
    await batcher.open(key)
    assert await second == 2


async def test_a_running_batch_is_cancelled_when_all_its_items_are(batcher, key):
    calls = [start(batcher.by(lambda self: self.hold(key))) for _ in range(2)]
    await batcher.until(key, "start")
    for call in calls:
        await cancel(call)
    await batcher.until(key, "cancelled")
    assert await batcher.log(key) == ["start", "cancelled"]


async def test_a_batch_has_no_request_layer_but_lists_its_items_contexts(batcher):
    def read(self):
        return [(SEED.get(), REQUEST.get(), context[REQUEST]) for context in asyncdag.current().batch]

    async def request(name):
        REQUEST.set(name)
        return await batcher.by(read)

    asyncdag.propagate(REQUEST)
    assert await asyncio.gather(request("r1"), request("r2")) == [(42, None, "r1"), (42, None, "r2")]


async def test_a_batch_has_no_state_scope(batcher):
    async with asyncdag.open_state():
        errors = await both(batcher, lambda self: asyncdag.current_state())
    assert all(isinstance(error, RuntimeError) for error in errors)


async def test_a_batched_method_takes_exactly_one_item(batcher):
    for args in ((), (1, 2)):
        with pytest.raises(TypeError):
            batcher.triple(*args)


async def test_a_sequential_graph_refuses_a_batch(batcher):
    with pytest.raises(asyncdag.CompileError, match="sequential"):
        await asyncdag.compile(lambda x: batcher.soon.bind(x), sequential=True)


@pytest.mark.parametrize(("name", "value"), [("max_size", 0), ("max_wait", -1)])
def test_a_bad_batch_option_is_refused_by_name(name, value):
    async def method(self, items): ...

    with pytest.raises(ValueError, match=name):
        asyncdag.batch(**{"max_size": 1, "max_wait": 0, name: value})(method)
