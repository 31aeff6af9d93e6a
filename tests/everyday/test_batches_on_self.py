"""`self.method(item)` on a batch method joins a batch, as any other call does."""

import asyncio
import contextlib
import dataclasses
import inspect
import itertools
import threading
from unittest import mock

import numpy as np
import pytest
from support import LAYER, REQUEST, SEED, Boom, Counter, Flaky, Worker, cancel, collect, settle, start

import asyncdag

NEVER = 3600
pairs = asyncdag.batch(max_size=2, max_wait=NEVER)
at_once = asyncdag.batch(max_size=2, max_wait=0)
on_compute = asyncdag.method(concurrency_group="compute")


class Model(Worker, max_concurrency=1):
    """Its default loop and its group "compute" are full with one call."""

    @pairs
    async def pair(self, items, factors=1):
        return [(item * factor, sorted(items)) for item, factor in zip(items, factors, strict=True)]

    @on_compute
    @pairs
    def _group(self, items):
        return [(item, len(items), asyncdag.current().group) for item in items]

    @at_once
    async def each(self, functions):
        return [await self.run(function) for function in functions]

    @on_compute
    @at_once
    async def each_on_compute(self, functions):
        return await Model.each(self, functions)

    @pairs
    async def spell(self, words):
        for at in range(max(map(len, words))):
            yield [word[at] if at < len(word) else StopAsyncIteration for word in words]

    @at_once
    async def endless(self, keys):
        async with contextlib.aclosing(self.count(keys[0])) as numbers:
            async for number in numbers:
                yield [number] * len(keys)

    @at_once
    async def one_then_hold(self, keys):
        yield ["first"]
        yield [await self.hold(keys[0], "second")]

    async def call(self, name, *args, **kwargs):
        return await getattr(self, name)(*args, **kwargs)

    async def relay(self, name, *args):
        async with getattr(self, name)(*args) as items:
            async for item in items:
                yield item


@pytest.fixture(scope="module")
def model(backend):
    return Model.remote()


@pytest.fixture(params=[None, "compute"], ids=["from the default loop", "from a group"])
def group(request):
    return request.param


def on(handle, name, group="wide"):
    return getattr(handle, name).options(concurrency_group=group)


async def test_calls_on_a_full_loop_share_a_batch_with_each_other_and_with_other_callers(model, group):
    call = on(model, "call", group)
    assert await asyncio.gather(call("pair", 1), call("pair", factors=10, items=2)) == [(1, [1, 2]), (20, [1, 2])]
    assert await asyncio.gather(call("pair", 3), model.pair(4)) == [(3, [3, 4]), (4, [3, 4])]
    results = await asyncio.gather(*[call("pair", number) for number in range(200)])
    assert [item for item, _ in results] == list(range(200))


async def test_a_private_plain_method_runs_in_its_own_group(model, group):
    call = on(model, "call", group)
    assert await asyncio.gather(call("_group", "a"), call("_group", "b")) == [("a", 2, "compute"), ("b", 2, "compute")]


async def test_batches_on_full_loops_may_call_themselves_and_each_other(model):
    def descend(names):
        return lambda self: getattr(self, names[0])(descend(names[1:])) if names else asyncdag.current().group

    assert await model.run(descend(["each", "each", "each_on_compute", "each", "each_on_compute"])) == "compute"


async def test_a_thread_of_a_call_on_the_full_loop_may_call(model):
    async def in_a_thread(self):
        return await asyncio.to_thread(lambda: asyncio.run(self.each(lambda self: "ran")))

    assert await model.run(in_a_thread) == "ran"


@pytest.mark.parametrize("error", [Boom, TimeoutError, SystemExit])
async def test_the_caller_catches_its_items_exception(model, group, error):
    async def catch(self):
        caught = []
        for function in (lambda self: error("returned"), lambda self: self.throw(error("raised"))):
            try:
                await self.each(function)
            except error as raised:
                caught.append(str(raised))
        return caught

    assert await on(model, "run", group)(catch) == ["returned", "raised"]


async def test_wrong_arguments_raise_at_once(model):
    with pytest.raises(TypeError, match=r"Model\.pair\(items, factors\)"):
        await model.call("pair")


async def test_data_in_a_result_is_copied_and_other_objects_are_shared(model):
    async def refill(self):
        buffer, lock = np.zeros(2), threading.Lock()

        def fill(self):
            buffer[:] += 1
            return {"rows": [(buffer[:1], lock)]}

        results = [(await self.each(fill))["rows"][0] for _ in range(2)]
        return [(float(row[0]), held is lock) for row, held in results]

    assert await model.run(refill) == await Model().run(refill) == [(1, True), (2, True)]


async def test_changing_a_result_leaves_the_methods_data_alone_in_an_actor_and_in_a_plain_object():
    class Cache(asyncdag.Actor):
        def __init__(self):
            self.rows = []

        @at_once
        def look_up(self, keys):
            return [self.rows] * len(keys)

        @at_once
        def follow(self, keys):
            yield [self.rows] * len(keys)

        async def change(self):
            (await self.look_up("key")).append("called")
            async for rows in self.follow("key"):
                rows.append("streamed")
            return self.rows

    async with Cache.remote() as cache:
        assert await cache.change() == await Cache().change() == []


async def test_the_batch_has_its_loops_context_and_lists_the_callers(model, group):
    asyncdag.propagate(REQUEST)
    REQUEST.set("mine")

    def read(self):
        return SEED.get(), REQUEST.get(), [context[REQUEST] for context in asyncdag.current().batch]

    assert await on(model, "call", group)("each", read) == (42, None, ["mine"])


async def test_cancelling_the_caller_drops_its_waiting_item_and_cancels_its_running_batch(model, group, key):
    async def give_up(self):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.01):
                await self.pair(0)

    call = on(model, "call", group)
    await on(model, "run", group)(give_up)
    assert await asyncio.gather(call("pair", 1), call("pair", 2)) == [(1, [1, 2]), (2, [1, 2])]
    running = start(call("each", lambda self: self.hold(key)))
    await on(model, "until")(key, "start")
    await cancel(running)
    await model.until(key, "cancelled")


async def test_streams_share_a_batch(model, group):
    streams = [collect(on(model, "relay", group)("spell", "ab")), collect(model.spell("cde"))]
    assert await asyncio.gather(*streams) == [["a", "b"], ["c", "d", "e"]]


async def test_short_streams_of_one_batch_may_be_read_one_after_the_other(model, group):
    async def read(self):
        streams = self.spell("abcdef"), self.spell("uvwxyz")
        await asyncio.gather(*map(anext, streams))
        return ["".join(await collect(stream)) for stream in streams]

    assert await on(model, "run", group)(read) == ["bcdef", "vwxyz"]


async def test_a_streams_item_arrives_while_the_batch_goes_on_and_leaving_cancels_the_batch(model, group, key):
    async with on(model, "relay", group)("one_then_hold", key) as items:
        assert await anext(items) == "first"
        await on(model, "until")(key, "start")
    await model.until(key, "cancelled")


async def test_a_stream_is_paced_by_its_reader_and_closed_when_that_leaves(model, group, key):
    async def read_one(self):
        async with self.endless(key) as numbers:
            await anext(numbers)
            await asyncio.sleep(0.05)
            return self.kept[key]

    assert await on(model, "run", group)(read_one) < 70
    await on(model, "until")(key, "closed")


async def test_a_retry_does_not_repeat_what_a_batch_did_to_a_remote_object(model, group, key):
    async def add_twice(self, total):
        for _ in range(2):
            await self.each(lambda self: total and total.add())
        if not self.board.counts[key, bool(total)]:
            self.board.note(key, bool(total))
            raise Flaky
        return "done"

    run = on(model, "run", group)
    compiling = asyncdag.compile(lambda total: run.bind(add_twice, total), retries=3, retry_on=Flaky)
    async with asyncdag.open_state() as state, compiling as graph:
        assert await graph.execute(0) == "done"
        total = await state.create("counter", Counter)
        with pytest.raises(asyncdag.RecoveryFailed):
            await graph.execute(total)
        assert await total.read() == 2


# Inheritance, decorators and plain objects


class Shouting:
    """A mixin, which is no actor."""

    @at_once
    async def shout(self, texts):
        return [text.upper() for text in texts]

    async def handle(self, text):
        return await self.shout(text)


class Base(Shouting, asyncdag.Actor):
    pass


class Louder(Base):
    @at_once
    async def shout(self, texts):
        return [f"{text}!" for text in await super().shout(texts)]

    async def quietly(self, text):
        return await super().shout(text)


@dataclasses.dataclass(slots=True)
class Stripping(Louder):
    async def shout(self, text):
        return await super(Stripping, self).shout(text.strip())  # The dataclass is a copy of this class.


class Rebound(Base):
    def __init__(self):
        inner = self.shout
        self.shout = lambda *args: inner(*args)


@pytest.mark.parametrize("make", [lambda cls: cls.remote(), lambda cls: cls()], ids=["actor", "plain object"])
async def test_super_takes_lists_only_in_an_overriding_batch_method(make):
    base, louder, stripping, rebound = map(make, [Base, Louder, Stripping, Rebound])
    assert await base.handle("hey") == await base.shout("hey") == await louder.quietly("hey") == "HEY"
    assert await louder.handle("hey") == await louder.shout("hey") == "HEY!"
    assert await stripping.handle(" hey ") == await stripping.shout(" hey ") == "HEY!"
    assert await rebound.handle("hey") == await rebound.shout("hey") == "HEY"


async def test_a_method_that_is_set_on_the_class_later_takes_one_item_too():
    class Late(Base):
        pass

    Late.shout = at_once(lambda self, texts: [text * 2 for text in texts])
    assert await Late.remote().handle("ab") == "abab"


async def test_a_plain_object_runs_a_batch_of_one_and_the_class_takes_lists(on_local):
    model = Model()
    assert await model.pair(2, factors=3) == (6, [2])
    assert await collect(model.spell("ab")) == ["a", "b"]
    assert await Model.pair(model, [1, 2], [1, 1]) == [(1, [1, 2]), (2, [1, 2])]
    assert await Shouting().shout(["a"]) == ["A"]
    assert inspect.iscoroutinefunction(Model.pair)
    with pytest.raises(Boom):
        await model.each(lambda self: Boom())
    with mock.patch.object(Model, "pair", return_value="mocked"):
        assert await model.call("pair", 1) == "mocked"
    assert await model.call("pair", 1) == (1, [1])


async def test_a_rank_runs_a_batch_of_one():
    async with asyncdag.mesh(Louder.options(num_cpus=0), 2).remote() as ranks:
        assert await ranks.handle("hey") == ["HEY!", "HEY!"]


# Starting and stopping


class WithLifespan(Worker):
    def __init__(self, witness, key):
        super().__init__()
        self.witness, self.key, self.loaded = witness, key, set()

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        await asyncio.sleep(0.05)  # Calls that did not wait for the lifespan would come before this ends.
        LAYER.set(f"loop {group}")
        self.loaded.add(group)
        async with self.around(group):
            yield
        self.loaded.remove(group)
        await self.witness.record(self.key, f"left {group}")

    def around(self, group):
        return contextlib.nullcontext()

    @at_once
    def here(self, items):
        return [(None in self.loaded, LAYER.get())] * len(items)

    @on_compute
    @at_once
    def there(self, items):
        return [("compute" in self.loaded, LAYER.get())] * len(items)

    async def both(self):
        return await asyncio.gather(self.here(0), self.there(0))


LOADED = [(True, "loop None"), (True, "loop compute")]


async def test_every_lifespan_may_call_before_it_yields_and_after(worker, key):
    class Warming(WithLifespan):
        @contextlib.asynccontextmanager
        async def around(self, group):
            await self.witness.record(key, tuple(await self.both()))
            yield
            assert len(await self.both()) == 2

    async with Warming.remote(worker, key) as warming:
        await warming.echo()
        assert await worker.log(key) == [tuple(LOADED)] * 4


async def test_a_task_from_init_waits_for_the_lifespans(worker, key):
    class Early(WithLifespan):
        def __init__(self, *args):
            super().__init__(*args)
            self.task = asyncio.ensure_future(self.both())

        async def outcome(self):
            return await self.task

    async with Early.remote(worker, key) as early:
        assert await early.outcome() == LOADED


async def test_a_lifespan_that_awaits_such_a_task_gets_an_error():
    class Stuck(Base):
        def __init__(self):
            self.task = asyncio.ensure_future(self.shout("hey"))

        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            await self.task
            yield

    with pytest.raises(asyncdag.ActorDiedError) as raised:
        await Stuck.remote().handle("hey")
    assert "awaits a task that has called a batch method on self" in str(raised.value.__cause__)


async def test_a_call_that_a_stop_waits_for_finds_the_batches_loops_still_in_their_lifespans(worker, key):
    async def later(self):
        await self.witness.hold(key)
        return await self.both()

    actor = WithLifespan.remote(worker, key)
    call = start(on(actor, "run")(later))
    await worker.until(key, "start")
    stopping = start(asyncdag.stop(actor))
    await worker.until(key, "left pair")
    await settle(worker)
    await worker.open(key)
    assert await call == LOADED
    await stopping


async def test_background_tasks_with_items_do_not_hold_up_a_stop(worker, key):
    class Busy(Model):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            if group is not None:
                yield
                return
            tasks = [start(self.pair(1)), start(collect(self.endless(key))), start(self.again()), start(self.again())]
            yield
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

        async def again(self):
            for number in itertools.count():
                await self.each(lambda self, number=number: self.board.note(key, number))

    async with Busy.remote() as busy:
        await on(busy, "until")(key, 10)
        await on(busy, "until")(key, "start")


def test_a_batch_method_has_a_name_and_compares_as_a_bound_method_does():
    class Shouter(asyncdag.Actor):
        @asyncdag.batch(max_size=2, max_wait=0)
        def shout(self, texts):
            return texts

    one, other = Shouter(), Shouter()
    assert (one.shout.__name__, one.shout.__qualname__) == ("shout", Shouter.shout.__qualname__)
    assert one.shout in {one.shout}
    assert one.shout != other.shout


@pytest.mark.parametrize("batches", ["compute", None])
async def test_a_lifespan_may_flush_through_a_batch_method_of_another_loop(batches):
    class Writer(asyncdag.Actor, concurrency_groups={"compute": 1}):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            if group == batches:
                self.is_open = True
            yield
            if group == batches:
                self.is_open = False
            elif not await self.write("last"):
                raise ConnectionError("The batch ran after its loop's lifespan had ended.")

        @asyncdag.method(concurrency_group=batches)
        @asyncdag.batch(max_size=2, max_wait=0.05)
        def write(self, rows):
            return [self.is_open] * len(rows)

    writer = Writer.remote()
    assert await writer.write("first")
    await asyncdag.stop(writer)
