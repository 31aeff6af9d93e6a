"""How objects are made, stored, loaded and evicted."""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import threading
import uuid

import pytest
from stores import sql, until
from support import Boom, cancel, collect, start

import asyncdag

from .actors import Cell, inside_host

EVENTS = collections.defaultdict(list)
CONNECTION = contextvars.ContextVar("CONNECTION")


class Logged(Cell):
    def __init__(self):
        super().__init__()
        self.owner = asyncdag.current().key

    def __getstate__(self):
        return {"items": self.items}

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        key = asyncdag.current().key
        EVENTS[key].append(("enter", list(self.items)))
        CONNECTION.set(key)
        self.lock = threading.Lock()
        async with asyncio.TaskGroup() as self.tasks:
            yield
            await asyncio.sleep(0)
        EVENTS[key].append("leave")


@dataclasses.dataclass
class Child:
    parent: object


async def test_an_idle_object_leaves_its_lifespan_and_is_loaded_again(on_file, key, monkeypatch):
    monkeypatch.setattr("asyncdag._keyed.host.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("asyncdag._keyed.host.MISSED_HEARTBEATS", 10**9)
    async with asyncdag.keyed(Logged, store=on_file, idle=0) as cells:
        await cells[key].add(1)
        await until(lambda: "leave" in EVENTS[key])
        assert await cells[key].run(lambda self: (self.items, self.owner, CONNECTION.get())) == ([1], key, key)
    assert EVENTS[key] == [("enter", []), "leave", ("enter", [1]), "leave"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_OBJECTS", 3), ("MAX_BYTES", 3500)])
async def test_a_host_with_too_many_objects_evicts_the_least_recently_used(on_file, monkeypatch, limit, value):
    monkeypatch.setattr(f"asyncdag._keyed.residents.{limit}", value)
    async with asyncdag.keyed(Cell, store=on_file) as cells:
        for key in "abacadae":
            await cells[key].run(lambda self: setattr(self, "data", bytes(1000)))
        residents = inside_host(cells, "a").server.residents
        assert [one.form for one in residents._unheld] == [b"sd", b"sa", b"se"] and len(residents.by_form) == 3
        assert await cells["b"].run(lambda self: len(self.data)) == 1000


async def test_an_object_whose_call_has_failed_leaves_before_the_next_is_made(on_file, key):
    async with asyncdag.keyed(Logged, store=on_file) as cells:
        await cells[key].add(1)
        with pytest.raises(ZeroDivisionError):
            await cells[key].run(lambda self: 1 / 0)
        with pytest.raises(Boom):
            await cells[key].add_and_fail(2)
        assert await cells[key].add(3) == 2
        assert EVENTS[key] == [("enter", []), "leave", ("enter", [1]), "leave", ("enter", [1])]


async def test_an_object_whose_call_raises_return_stays(on_file, key):
    def finish(self):
        self.items.append(1)
        raise asyncdag.Return("done")

    async with asyncdag.keyed(Logged, store=on_file) as cells:
        async with asyncdag.compile(lambda: cells[key].run.bind(finish)) as graph:
            assert await graph.execute() == "done"
        assert await cells[key].read() == [1]
        assert EVENTS[key] == [("enter", [])]


async def test_an_object_whose_background_task_fails_is_made_again(on_file, key, caplog):
    async def fail():
        raise Boom

    async with asyncdag.keyed(Logged, store=on_file) as cells:
        await cells[key].run(lambda self: self.tasks.create_task(fail()) and None)
        await until(lambda: not inside_host(cells, key).server.residents.by_form)
        assert await cells[key].add(1) == 1
    assert "The lifespan of Logged" in caplog.text


async def test_a_failure_or_a_cancellation_while_an_object_starts_affects_only_that_call(on_file, worker, key):
    class Picky(Cell):
        def __init__(self):
            super().__init__()
            if asyncdag.current().key == "init":
                raise Boom(asyncdag.current().node)

        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            if asyncdag.current().key == "lifespan":
                raise Boom(asyncdag.current().node)
            await worker.hold(key)
            yield

    async with asyncdag.keyed(Picky, store=on_file) as cells:
        for where, node in [("init", "Picky.__init__"), ("lifespan", "Picky.lifespan")] * 2:
            with pytest.raises(Boom, match=node):
                await cells[where].add(1)
        first = start(cells["a"].add(1))
        await worker.until(key, "start")
        await cancel(first)
        await worker.until(key, "cancelled")
        await worker.open(key)
        assert await cells["a"].add(2) == 1


async def test_a_new_attribute_gets_its_default(store):
    class Later(Cell):
        def __init__(self):
            super().__init__()
            self.discount = 5

    async with asyncdag.keyed(Cell, store=store) as cells:
        await cells["a"].add(1)
    async with asyncdag.keyed(Later, store=store, name="Cell") as cells:
        assert await cells["a"].run(vars) == {"items": [1], "discount": 5}


async def test_a_default_that_differs_each_time_is_stored_before_it_is_shown(on_file):
    class Session(Cell):
        def __init__(self):
            self.token = uuid.uuid4()

    tokens = set()
    for _ in range(2):
        async with asyncdag.keyed(Session, store=on_file) as sessions:
            tokens.add(await sessions["a"].run(lambda self: self.token))
    assert len(tokens) == 1


async def test_slots_setstate_and_references_to_the_object_itself_survive(on_file):
    @dataclasses.dataclass(slots=True)
    class Slotted(Cell):
        child: object = None

    class Packed(Cell):
        def __getstate__(self):
            return [self.child] if hasattr(self, "child") else None

        def __setstate__(self, state):
            (self.child,) = state

    for cls in (Cell, Slotted, Packed):
        async with asyncdag.keyed(cls, store=on_file) as cells:
            await cells["a"].run(lambda self: setattr(self, "child", Child(self)))
        async with asyncdag.keyed(cls, store=on_file) as cells:
            assert await cells["a"].run(lambda self: self.child.parent is self)


async def test_state_that_does_not_load_raises_and_is_kept_until_it_is_deleted(store, location, monkeypatch):
    async with asyncdag.keyed(Cell, store=store) as cells:
        await cells["a"].add(Child(1))
    before = sql(location, "SELECT * FROM asyncdag_states")
    monkeypatch.delitem(globals(), "Child")
    async with asyncdag.keyed(Cell, store=store) as cells:
        with pytest.raises(asyncdag.Error, match=r"The state of Cell\['a'\] no longer loads.*delete the key"):
            await cells["a"].add(2)
        assert sql(location, "SELECT * FROM asyncdag_states") == before
        await cells.delete("a")
        assert await cells["a"].add(2) == 1


async def test_what_cannot_be_stored_raises_and_changes_nothing(quick, worker, file):
    await quick["a"].add(1)
    before = sql(file, "SELECT * FROM asyncdag_states")
    for change, message in [
        (lambda self: self.items.append(threading.Lock()), r"The state of Cell\['a'\] cannot be stored"),
        (lambda self: self.items.append(worker), "belongs to a process"),
        (lambda self: self.items.append(quick["b"]), "belongs to a process"),
        (lambda self: self.items.append(bytes(65 << 20)), "the limit is 64 MiB"),
        (
            lambda self: self.items.append(2) or worker,
            r"The result of Cell\['a'\].run, which changed the state, cannot",
        ),
    ]:
        with pytest.raises(asyncdag.Error, match=message):
            await quick["a"].run(change)
        assert await quick["a"].read() == [1]
    assert sql(file, "SELECT * FROM asyncdag_states") == before


async def test_state_that_could_not_be_loaded_is_not_stored(on_file):
    class Odd(Cell):
        def __getstate__(self):
            return self.items

    async with asyncdag.keyed(Odd, store=on_file) as cells:
        with pytest.raises(asyncdag.Error, match="__getstate__ gave a list"):
            await cells["a"].add(1)
        assert await collect(cells.keys()) == []
