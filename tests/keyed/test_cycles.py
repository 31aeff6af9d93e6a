"""Cycles of waits between keys, and waits that only look like one."""

import asyncio
import contextlib

import pytest
from stores import until
from support import collect, start

import asyncdag

from .actors import Cell, key_on

CYCLE = "would wait for ever"


@pytest.fixture
def searches(monkeypatch):
    """Make waiters search often, and list the searches that have found nothing."""
    from asyncdag._keyed import cycles

    found, search = [], cycles._search

    async def listed(*args):
        found.append(cycle := await search(*args))
        return cycle

    monkeypatch.setattr(cycles, "_search", listed)
    monkeypatch.setattr(cycles, "_FIRST_SECONDS", 0.001)
    return found


@pytest.mark.parametrize(
    "way",
    [
        *["await", "gather", "shield", "wait", "as_completed", "as_completed twice", "task group", "stream", "key"],
        *["actor", "remote", "graph", "batch"],
    ],
)
async def test_a_call_that_waits_for_its_own_key_fails_and_changes_nothing(quick, worker, way):
    class Batcher(asyncdag.Actor):
        @asyncdag.batch(max_size=1, max_wait=0)
        async def add(self, cells):
            return [await cell.add(2) for cell in cells]

    async def wait_for_itself(self):
        self.items.append(1)
        itself = asyncdag.current().actor
        if way == "await":
            await itself.add(2)
        elif way == "gather":
            await asyncio.gather(itself.add(2), asyncio.sleep(0))
        elif way == "shield":
            await asyncio.shield(itself.add(2))
        elif way == "wait":
            await asyncio.wait([task := start(itself.add(2))])
            task.result()
        elif way.startswith("as_completed"):
            tasks = [start(itself.read() if "twice" in way else quick["b"].read()), start(itself.add(2))]
            for each in asyncio.as_completed(tasks):
                with contextlib.suppress(asyncdag.Error):
                    await each
            await tasks[1]
        elif way == "task group":
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(itself.add(2))
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
        elif way == "stream":
            await collect(itself.add_each([2]))
        elif way == "key":
            await quick["b"].run(lambda self: itself.add(2))
        elif way == "actor":
            await worker.apply(lambda: itself.add(2))
        elif way == "remote":
            await worker.apply.remote(lambda: itself.add(2))
        elif way == "graph":
            async with asyncdag.compile(lambda: itself.add.bind(2)) as graph:
                await graph.execute()
        else:
            async with Batcher.remote() as batcher:
                await batcher.add(itself)

    with pytest.raises(asyncdag.Error, match=rf"Cell\['a'\].add.* {CYCLE}.*Cell\['a'\] -> "):
        await quick["a"].run(wait_for_itself)
    assert await quick["a"].read() == []


@pytest.mark.parametrize("size", [2, 3])
async def test_a_cycle_across_calls_hosts_and_names_fails_one_call(quick, on_file, worker, key, size):
    async def visit(self, other):
        self.items.append("own")
        await worker.hold(key)
        await other.add("visit")

    async with asyncdag.keyed(Cell, store=on_file, name="others") as others:
        ring = [quick[key_on(quick, 0)], quick[key_on(quick, 1)], others["c"]][:size]
        calls = [start(cell.run(visit, ring[index - 1])) for index, cell in enumerate(ring)]
        await worker.until(key, "start", size)
        await worker.open(key)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        (loser,) = [index for index, outcome in enumerate(outcomes) if outcome is not None]
        assert CYCLE in str(outcomes[loser]) and str(outcomes[loser]).count(" -> ") == size
        assert await ring[loser].read() == ["visit"]
        assert await ring[loser - 1].read() == ["own"]


async def test_a_lifespan_that_calls_its_own_key_fails(on_file):
    errors = []

    class Vain(Cell):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            if asyncdag.current().key == "enter":
                await asyncdag.current().actor.read()
            yield
            try:
                await asyncdag.current().actor.read()
            except asyncdag.Error as error:
                errors.append(str(error))
            if len(errors) == 1:
                type(self).lifespan = asyncdag.Actor.lifespan

    async with asyncdag.keyed(Vain, store=on_file) as cells:
        with pytest.raises(asyncdag.Error, match=CYCLE):
            await cells["enter"].read()
        await cells["leave"].read()
        await cells.delete("leave")
        await cells["leave"].read()
    assert CYCLE in errors[0]


async def test_a_call_to_its_own_key_that_the_holder_does_not_await_only_waits(quick, worker, key, searches):
    async def tell_itself(self):
        told = start(asyncdag.current().actor.add("later"))
        self.items.append("first")
        await worker.hold(key)
        assert not told.done()

    first = start(quick["a"].run(tell_itself))
    await until(lambda: len(searches) > 2 or first.done())
    await worker.open(key)
    await first
    assert await quick["a"].read() == ["first", "later"]


async def test_a_chain_of_waits_that_is_no_cycle_only_waits(quick, worker, key, searches):
    holder = start(quick["c"].add_and_hold(1, worker, key))
    await worker.until(key, "start")
    chain = start(quick["a"].run(lambda self: quick["b"].run(lambda self: quick["c"].add(2))))
    await until(lambda: len(searches) > 2 or chain.done())
    await worker.open(key)
    assert await asyncio.gather(holder, chain) == [1, 2]


async def test_a_snapshot_shows_hosts_keys_and_who_waits_behind_whom(quick, worker, key):
    holder = start(quick["ann"].add_and_hold(1, worker, key))
    await worker.until(key, "start")
    outer = start(quick["bob"].run(lambda self: quick["ann"].add(2)))

    async def waiter():
        snapshot = await asyncdag.snapshot()
        return any(call.state == "waiting for its key" for call in snapshot.calls)

    await until(waiter)
    snapshot = await asyncdag.snapshot()
    calls = {call.method: call for call in snapshot.calls}
    assert [calls[f"Cell.{name}"].key for name in ("add_and_hold", "add", "run")] == ["'ann'", "'ann'", "'bob'"]
    assert calls["Cell.add"].behind == calls["Cell.add_and_hold"].id
    assert calls["Cell.run"].waits_for == (calls["Cell.add"].id,)
    assert calls["Cell.add_and_hold"].source == "await worker.hold(gate)"
    assert "Cell.add for key 'ann' on Cell 'Cell host " in str(snapshot)
    assert sum(actor.keys for actor in snapshot.actors if actor.class_name == "Cell") == 2
    await worker.open(key)
    await asyncio.gather(holder, outer)
