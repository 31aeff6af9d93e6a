"""Remote objects and their scopes."""

import asyncio
import pickle

import pytest
from support import Boom, Counter, cancel, collect, start

import asyncdag


class Mailbox:
    def __init__(self):
        self.letters = asyncio.Queue()

    async def put(self, letter):
        await self.letters.put(letter)

    async def get(self):
        return await self.letters.get()


class Shelf:
    def __init__(self, items):
        self.items = items

    def contents(self):
        return self.items

    def unpicklable(self):
        return (item for item in self.items)


async def bump(*after):
    counter = await asyncdag.current_state().create("counter", Counter, exist_ok=True)
    return await counter.add()


async def waiting(call, counter):
    """Start a call, and check that some round trips later it has not been answered."""
    task = start(call)
    for _ in range(5):
        await counter.read()
    assert not task.done()
    return task


async def test_an_object_is_created_found_and_destroyed():
    async with asyncdag.open_state() as state:
        made = await state.create("tally", Counter, 10)
        found = await asyncdag.current_state().get("tally")
        assert [await made.add(amount=2), await found.add()] == [12, 13]
        await state.destroy("tally")
        for call in (made.read, lambda: state.get("tally"), lambda: state.destroy("tally")):
            with pytest.raises(KeyError, match="tally"):
                await call()
        assert await (await state.create("tally", Counter, value=5)).read() == 5


async def test_a_taken_name_is_an_error_unless_exist_ok():
    async with asyncdag.open_state() as state:
        await state.create("tally", Counter, 1)
        with pytest.raises(ValueError, match="tally"):
            await state.create("tally", Counter, 2)
        assert await (await state.create("tally", Counter, 3, exist_ok=True)).read() == 1


async def test_a_constructor_that_raises_leaves_the_name_free():
    async with asyncdag.open_state() as state:
        with pytest.raises(TypeError):
            await state.create("tally", Counter, 1, 2, 3)
        assert await (await state.create("tally", Counter)).read() == 0


async def test_errors_reach_their_caller_alone():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        waiter = await waiting(counter.reach(1), counter)
        with pytest.raises(Boom, match="in a remote object"):
            await counter.fail()
        with pytest.raises(ZeroDivisionError):
            await counter.divide(0)
        with pytest.raises(AttributeError, match="subtract"):
            await counter.subtract(1)
        with pytest.raises(TypeError):
            await counter.add(1, 2)
        with pytest.raises(asyncdag.Error):
            await (await state.create("shelf", Shelf, [])).unpicklable()
        assert await counter.add() == await waiter == 1


async def test_an_object_shares_no_memory_with_its_callers():
    items = [1]
    async with asyncdag.open_state() as state:
        shelf = await state.create("shelf", Shelf, items)
        items.append(2)
        (await shelf.contents()).append(3)
        assert await shelf.contents() == [1]


async def test_a_proxy_can_be_pickled_and_passed(a):
    async def add(counter):
        return await counter.add()

    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        assert await a.apply(add, counter) == 1
        assert await (await a.echo(counter)).add() == 2
        assert await pickle.loads(pickle.dumps(counter)).add() == 3


async def test_current_state_raises_outside_any_scope():
    async with asyncdag.open_state():
        pass
    with pytest.raises(RuntimeError, match="open_state"):
        asyncdag.current_state()


async def test_each_execution_has_a_scope_of_its_own(a, b):
    async with asyncdag.compile(lambda: b.apply.bind(bump, a.apply.bind(bump))) as graph:
        assert await asyncio.gather(*(graph.execute() for _ in range(20))) == [2] * 20
    assert [await a.apply(bump), await a.apply(bump)] == [1, 1]


async def test_racing_executions_in_a_block_share_one_object_whose_methods_are_atomic(a, b, c):
    async with asyncdag.compile(lambda: [w.apply.bind(bump) for w in (a, b, c)]) as graph, asyncdag.open_state():
        results = await asyncio.gather(*(graph.execute() for _ in range(30)))
        assert sorted(count for result in results for count in result) == list(range(1, 91))
        assert [await a.apply(bump), await bump()] == [91, 92]


async def test_blocks_are_scopes_of_their_own():
    async with asyncdag.open_state():
        assert await bump() == 1
        async with asyncdag.open_state():
            assert await bump() == 1
        assert await bump() == 2


async def test_a_nodes_own_calls_share_its_scope(a, b):
    async def outer(other):
        return await bump(), await other.apply(bump), await bump()

    assert await a.apply(outer, b) == (1, 2, 3)


async def test_one_map_is_one_scope_unless_one_is_open(a):
    async with asyncdag.compile(lambda x: a.apply.bind(bump, x)) as graph:
        for _ in range(2):
            assert sorted(await collect(graph.map(range(5)))) == [1, 2, 3, 4, 5]
        with pytest.raises(RuntimeError):
            asyncdag.current_state()
        async with asyncdag.open_state():
            await collect(graph.map(range(5)))
            assert await collect(graph.map([0])) == [6]


@pytest.mark.parametrize("ending", ["success", "failure", "cancellation"])
async def test_an_executions_scope_is_freed_at_its_end(a, key, ending):
    async def leak(self):
        self.kept[key] = await asyncdag.current_state().create("counter", Counter)
        await self.hold(key)
        if ending == "failure":
            raise Boom

    async def straggle(self):
        return await self.kept.pop(key).reach(1)

    execution = start(a.run(leak))
    await a.until(key, "start")
    if ending == "cancellation":
        execution.cancel()
    else:
        await a.open(key)
    await asyncio.gather(execution, return_exceptions=True)
    with pytest.raises(KeyError) as caught:
        await a.run(straggle)
    assert isinstance(caught.value, asyncdag.Error)


async def test_a_closed_scope_wakes_its_waiters_and_stays_closed():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        waiter = await waiting(counter.reach(1), counter)
    for call in (lambda: waiter, counter.read, lambda: state.get("counter"), lambda: state.create("new", Counter)):
        with pytest.raises(KeyError) as caught:
            await call()
        assert isinstance(caught.value, asyncdag.Error)


async def test_a_scope_that_closed_unused_cannot_be_opened_by_a_straggler(a, key):
    async def straggle(self):
        await self.hold(key)
        return await bump()

    async with asyncdag.open_state():
        straggler = start(a.run(straggle))
        await a.until(key, "start")
    await a.open(key)
    with pytest.raises(KeyError) as caught:
        await straggler
    assert isinstance(caught.value, asyncdag.Error)


async def test_a_guarded_call_waits_until_its_guard_holds():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        two, one = await waiting(counter.reach(2), counter), await waiting(counter.reach(1), counter)
        await counter.add()
        assert await one == 1
        assert not two.done()
        await counter.add()
        assert await two == 2


async def test_a_guard_is_checked_again_for_each_waiter():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        takers = [await waiting(counter.take(1), counter) for _ in range(3)]
        for _ in range(3):
            await counter.add()
        assert await asyncio.gather(*takers) == [0, 0, 0]


async def test_a_waiting_call_can_be_cancelled():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        await cancel(await waiting(counter.take(1), counter))
        await counter.read()
        await counter.add()
        assert await counter.read() == 1


async def test_destroying_an_object_wakes_its_waiters():
    async with asyncdag.open_state() as state:
        counter = await state.create("tally", Counter)
        waiter = await waiting(counter.reach(1), counter)
        await state.destroy("tally")
        with pytest.raises(KeyError, match="tally"):
            await waiter


async def test_nodes_that_wait_on_a_guard_hold_no_slot(a):
    async def meet():
        await bump()
        return await (await asyncdag.current_state().get("counter")).reach(5)

    async with asyncdag.open_state():
        calls = [a.apply.options(concurrency_group="compute")(meet) for _ in range(5)]
        assert await asyncio.gather(*calls) == [5] * 5


async def test_async_methods_may_wait():
    async with asyncdag.open_state() as state:
        mailbox, counter = await state.create("mailbox", Mailbox), await state.create("counter", Counter)
        reader = await waiting(mailbox.get(), counter)
        await mailbox.put("letter")
        assert await reader == "letter"
        reader = await waiting(mailbox.get(), counter)
        await state.destroy("mailbox")
        with pytest.raises(KeyError):
            await reader


@pytest.mark.parametrize("ending", ["failure", "cancellation"])
async def test_an_execution_that_does_not_succeed_breaks_barriers_only(a, key, ending):
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        barrier, guard = await waiting(counter.meet(1), counter), await waiting(counter.reach(1), counter)
        async with asyncdag.compile(lambda: a.fail.bind("boom", a.hold.bind(key))) as graph:
            execution = start(graph.execute())
            await a.until(key, "start")
            if ending == "cancellation":
                await cancel(execution)
            else:
                await a.open(key)
                with pytest.raises(Boom):
                    await execution
        for call in (lambda: barrier, lambda: counter.meet(1)):
            with pytest.raises(asyncdag.BrokenStateError):
                await call()
        await counter.add()
        assert await guard == await counter.meet(1) == 1


async def test_neither_return_nor_another_scopes_failure_breaks_a_barrier(a):
    def leave():
        raise asyncdag.Return("early")

    async with asyncdag.open_state() as state, asyncdag.compile(lambda: a.apply.bind(leave)) as graph:
        counter = await state.create("counter", Counter)
        barrier = await waiting(counter.meet(1), counter)
        assert await graph.execute() == "early"
        async with asyncdag.open_state():
            await bump()
            with pytest.raises(Boom):
                await a.fail()
        late = await waiting(counter.meet(1), counter)
        await counter.add()
        assert await barrier == await late == 1
