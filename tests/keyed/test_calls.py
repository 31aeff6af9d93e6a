"""What a key's calls do when nothing dies."""

import asyncio
import contextlib
import contextvars
import copy
import enum
import inspect
import threading
import uuid
import weakref

import pytest
from stores import sql, until
from support import Boom, Counter, cancel, collect, settle, start

import asyncdag

from .actors import Cell, inside_host, key_on

TRACE_ID = contextvars.ContextVar("TRACE_ID")
OWNER, GREETING = contextvars.ContextVar("OWNER"), contextvars.ContextVar("GREETING")


class Colour(enum.Enum):
    RED = 1


async def test_each_key_has_a_state_of_its_own_which_outlives_the_hosts(store):
    keys = ["a", b"a", 1, 1.5, uuid.uuid4(), Colour.RED, ("a", (1, None)), "", "\0\ud800"]
    async with asyncdag.keyed(Cell, store=store, hosts=3) as cells:
        assert await asyncio.gather(*(cells[key].add(repr(key)) for key in keys)) == [1] * len(keys)
        assert await cells[1.0].read() == await cells[True].read() == ["1"]
    async with asyncdag.keyed(Cell, store=store) as cells, asyncdag.keyed(Cell, store=store, name="other") as others:
        assert [await cells[key].read() for key in keys] == [[repr(key)] for key in keys]
        assert set(await collect(cells.keys())) == set(keys)
        assert await others["a"].read() == await collect(others.keys()) == []


async def test_keys_gives_each_key_once_across_pages(cells, monkeypatch):
    monkeypatch.setattr("asyncdag._keyed.tables.PAGE", 4)
    await asyncio.gather(*(cells[key].add(key) for key in range(12)))
    assert sorted(await collect(cells.keys())) == list(range(12))


async def test_the_answer_leaves_only_once_the_state_is_stored(cells, location):
    for count in range(1, 4):
        await cells[count].add("x")
        assert sql(location, "SELECT count(*) FROM asyncdag_states") == [(count,)]


async def test_a_call_that_changes_nothing_writes_nothing(cells, location):
    await cells["a"].add({"x", "y", "z"})
    before = sql(location, "SELECT version FROM asyncdag_states")
    await cells.resize(3)
    for key in ("a", "new", "a"):
        await cells[key].read()
    assert sql(location, "SELECT version FROM asyncdag_states") == before


async def test_a_call_that_raises_changes_nothing(cells):
    await cells["a"].add(1)
    with pytest.raises(Boom):
        await cells["a"].add_and_fail(2)
    assert await cells["a"].add(3) == 2
    assert await cells["a"].read() == [1, 3]


async def test_a_cancelled_call_changes_nothing_and_frees_its_key(quick, worker, key):
    running = start(quick["a"].add_and_hold(1, worker, key))
    await worker.until(key, "start")
    waiting, last = start(quick["a"].add(2)), start(quick["a"].add(3))
    await quick[key_on(quick, 0)].read(), await quick[key_on(quick, 1)].read()
    await cancel(waiting)
    await cancel(running)
    assert await last == 1
    assert await quick["a"].read() == [3]


async def test_a_call_that_is_cancelled_while_it_commits_has_happened_wholly_or_not_at_all(store):
    async with asyncdag.keyed(Cell, store=store) as cells:

        def add_and_cancel(self):
            self.items.append("x")
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

        with pytest.raises(asyncdag.Error, match="CancelledError"):
            await cells["a"].run(add_and_cancel)
        assert await cells["a"].add("y") == 2
    async with asyncdag.keyed(Cell, store=store) as cells:
        assert await cells["a"].read() == ["x", "y"]


async def test_a_key_runs_one_call_at_a_time_and_holds_up_no_other_key(on_file, worker, key):
    async with asyncdag.keyed(Cell, store=on_file) as cells:
        first = start(cells["a"].add_and_hold(1, worker, key))
        await worker.until(key, "start")
        others = [start(cells["a"].add(number)) for number in range(2, 1200)]  # More than the host has slots.
        await asyncio.sleep(0)
        assert await cells["b"].add(1) == 1
        assert not any(other.done() for other in others)
        for other in others[20:]:
            other.cancel()
        assert await cells["b"].add(1) == 2
        await worker.open(key)
        assert await asyncio.gather(first, *others[:20]) == list(range(1, 22))


async def test_delete_forgets_a_key(cells):
    await cells["a"].add(1), await cells["b"].add(1)
    await cells.delete("a"), await cells.delete("never used")
    assert await collect(cells.keys()) == ["b"]
    assert await cells["a"].read() == []
    assert await cells["a"].add(2) == 1


async def test_current_describes_the_keyed_actor(quick, worker):
    info = await quick["a", 1].run(lambda self: asyncdag.current())
    assert (info.key, info.actor, info.node, info.group) == (("a", 1), quick["a", 1], "Cell.run", None)
    assert info.step != await quick["a", 1].run(lambda self: asyncdag.current().step)
    assert await quick["a"].run(lambda self: worker.apply(lambda: asyncdag.current().key)) is None


async def test_handles_can_be_compared_and_passed_on(quick, worker):
    assert quick[1] == quick[1.0] == copy.deepcopy(quick[1]) != quick[2]
    assert len({quick[1], quick[1], quick[2]}) == 2
    assert repr(quick["a"]) == "<keyed actor Cell['a']>"
    assert await worker.apply(lambda cell: cell.add(1), quick["a"]) == 1
    assert await worker.apply(lambda cells: cells["a"].add(2), quick) == 2
    assert await worker.apply(lambda add: add(3), quick["a"].add) == 3
    assert await quick["b"].run(lambda self, other: other.add(4), quick["a"]) == 4
    assert await asyncio.to_thread(asyncio.run, quick["a"].add(5)) == 5
    with pytest.raises(asyncdag.Error, match="a copy that was passed on"):
        await worker.apply(lambda cells: cells.resize(1), quick)


async def test_calls_between_keys_cannot_fill_a_host(on_file):
    class Narrow(Cell, max_concurrency=1):
        pass

    async with asyncdag.keyed(Narrow, store=on_file) as cells:
        calls = [cells[key].run(lambda self: cells["sum"].add(1)) for key in range(5)]
        assert sorted(await asyncio.gather(*calls)) == [1, 2, 3, 4, 5]


async def test_a_call_has_its_callers_variables_and_scope(quick):
    async def add_to_counter(self):
        return await (await asyncdag.current_state().get("n")).add()

    asyncdag.propagate(TRACE_ID).set("t1")
    assert await quick["a"].run(lambda self: TRACE_ID.get()) == "t1"
    async with asyncdag.open_state() as state:
        await state.create("n", Counter, 2)
        assert await quick["a"].run(add_to_counter) == 3


async def test_hosts_are_shared_and_last_while_anyone_has_them_open(store, location):
    def thread(self):
        return threading.get_ident()

    first = await asyncdag.keyed(Cell, store=store, hosts=2)
    threads = [await first[key].run(thread) for key in range(8)]
    async with asyncdag.open_store(location) as again, asyncdag.keyed(Cell, store=again, hosts=5) as second:
        await first.aclose()
        assert [await second[key].run(thread) for key in range(8)] == threads
        assert len(set(threads)) == 2
    assert sql(location, "SELECT * FROM asyncdag_hosts") == []
    with pytest.raises(asyncdag.ActorDiedError, match="no process has the keyed actors Cell open"):
        await second["a"].read()
    with pytest.raises(asyncdag.Error, match="have been closed"):
        await collect(second.keys())


async def test_hosts_exit_once_their_last_user_has_gone_silent(on_file, file, monkeypatch):
    monkeypatch.setattr("asyncdag._keyed.host.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("asyncdag._keyed.host.MISSED_HEARTBEATS", 10**9)
    monkeypatch.setattr("asyncdag._keyed.keeper.HEARTBEAT_SECONDS", 10**6)
    async with asyncdag.keyed(Cell, store=on_file) as cells:
        await cells["a"].add(1)
        monkeypatch.setattr("asyncdag._keyed.host.MISSED_HEARTBEATS", 1)
        await until(lambda: sql(file, "SELECT * FROM asyncdag_hosts") == [])


async def test_a_streams_items_go_out_as_they_come_and_its_state_is_stored_at_its_end(cells, worker, key, location):
    async def items(self):
        self.items.append(1)
        yield "first"
        await worker.hold(key)
        yield "second"

    async with cells["a"].generate(items) as stream:
        assert await anext(stream) == "first"
        later = start(cells["a"].add(2))
        await settle(worker)
        assert not later.done() and sql(location, "SELECT * FROM asyncdag_states") == []
        await worker.open(key)
        assert await collect(stream) == ["second"]
    assert await later == 2
    assert await collect(cells["a"].add_each([3, 4])) == [3, 4]
    assert await cells["a"].read() == [1, 2, 3, 4]


@pytest.mark.parametrize("ending", ["raises", "is closed"])
async def test_a_stream_that_does_not_reach_its_end_changes_nothing(quick, ending):
    async def items(self):
        self.items.append(1)
        yield "first"
        if ending == "raises":
            raise Boom
        await asyncio.Event().wait()

    async with quick["a"].generate(items) as stream:
        assert await anext(stream) == "first"
        if ending == "raises":
            with pytest.raises(Boom):
                await anext(stream)
    assert await quick["a"].read() == []


async def test_answers_are_deleted_once_their_callers_have_ended(cells, worker, location):
    await cells["a"].add(1)
    await cells["b"].run(lambda self: cells["a"].add(2))
    await worker.apply(lambda: cells["a"].add(3))
    await until(lambda: sql(location, "SELECT * FROM asyncdag_answers") == [])
    await until(lambda: not inside_host(cells, "a").server.answers._new)


async def test_a_keys_calls_and_lifespan_see_the_variables_that_its_init_sets(on_file):
    class Owned(Cell):
        def __init__(self):
            OWNER.set(asyncdag.current().key)

    class Greeting(Owned):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            GREETING.set(f"Hello, {OWNER.get()}")
            yield

    for cls, greeting in (Owned, "none"), (Greeting, "Hello, {}"):
        async with asyncdag.keyed(cls, store=on_file) as cells:
            for key in "abab":
                assert await cells[key].run(lambda _: (OWNER.get(), GREETING.get("none"))) == (
                    key,
                    greeting.format(key),
                )


async def test_handles_and_methods_are_ordinary_objects(quick):
    handle = quick["a"]
    method = handle.add
    assert len({method, handle.add, quick["a"].add}) == 1
    assert method not in (handle.read, quick["b"].add)
    assert [weakref.ref(one)() for one in (handle, method)] == [handle, method]
    assert list(inspect.signature(method).parameters) == list(inspect.signature(method.bind).parameters)


async def test_a_call_without_a_key_says_to_give_one(quick):
    with pytest.raises(AttributeError, match=r"no attribute 'add'.*needs a key: actors\[key\]"):
        quick.add(1)
