"""A state is stored whole and loads as it was, or else the class or the call is refused."""

import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import enum
import fractions
import logging
import random
import threading
import time
import types
from typing import ClassVar

import numpy as np
import pytest
from stores import sql
from support import Boom, cancel, collect, start

import asyncdag

from .actors import Cell

STATES = "SELECT * FROM asyncdag_states"


class Person:
    def __init__(self, name):
        self.name, self.friends = name, set()

    def __hash__(self):
        return hash(self.name)


class Wrapper:
    def __init__(self):
        self.inner = {}

    def __getattr__(self, name):
        if name.startswith("__get"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class Token:
    def __init__(self, number):
        self.number = number


class Tier(enum.Enum):
    GOLD = 1


@pytest.mark.parametrize("ending", ["raises", "is cancelled"])
async def test_a_task_that_outlives_a_failed_call_changes_nothing(quick, worker, key, ending):
    async def straggle(self):
        await worker.hold(key)
        self.items.append("late")
        await worker.open(f"{key} done")

    async def fail(self):
        task = asyncio.create_task(straggle(self))
        await worker.until(key, "start")
        if ending == "raises":
            raise Boom
        await asyncio.shield(task)

    call = start(quick["a"].run(fail))
    await worker.until(key, "start")
    if ending == "raises":
        with pytest.raises(Boom):
            await call
    else:
        await cancel(call)
    assert await quick["a"].read() == []
    await worker.open(key)
    await worker.hold(f"{key} done")
    assert await quick["a"].read() == []
    assert await collect(quick.keys()) == []


async def test_a_state_that_pickles_but_would_not_load_is_refused(quick, file):
    def befriend(self):
        self.me, other = Person("a"), Person("b")
        self.me.friends.add(other)
        other.friends.add(self.me)

    await quick["a"].add(Person("alone"))
    before = sql(file, STATES)
    for change, reason in [
        (befriend, "AttributeError"),
        (lambda self: self.items.append(Wrapper()), "RecursionError"),
        (lambda self: self.items.append(self) or befriend(self), "AttributeError"),
    ]:
        with pytest.raises(asyncdag.Error, match=rf"cannot be stored, as it could not be loaded again \({reason}"):
            await quick["a"].run(change)
    assert sql(file, STATES) == before
    assert await quick["a"].add(2) == 2


async def test_a_state_that_the_actors_own_setstate_refuses_is_not_stored(on_file, file):
    class Renamed(Cell):
        def __setstate__(self, state):
            self.items = state["old_name"]

    async with asyncdag.keyed(Renamed, store=on_file) as cells:
        with pytest.raises(asyncdag.Error, match=r"could not be loaded again \(KeyError: 'old_name'"):
            await cells["a"].add(1)
    assert sql(file, STATES) == []


async def test_a_getstate_that_needs_the_lifespan_is_told_of_the_order(on_file):
    class Connected(Cell):
        def __getstate__(self):
            del (state := dict(vars(self)))["connection"]
            return state

    async with asyncdag.keyed(Connected, store=on_file) as cells:
        with pytest.raises(KeyError, match="before lifespan has set anything"):
            await cells["a"].read()


async def test_plain_data_is_not_loaded_on_trial(quick, monkeypatch):
    monkeypatch.setattr("asyncdag._store.values.load", None)
    assert await quick["a"].add([{1}, datetime.date.min, Token(1), np.zeros(2)]) == 1


async def test_the_error_for_a_state_that_cannot_be_stored_names_the_attribute(quick):
    with pytest.raises(asyncdag.Error, match=r"If self\.lock need not be stored, leave it out in __getstate__"):
        await quick["a"].run(lambda self: setattr(self, "lock", threading.Lock()))


async def test_a_state_of_none_replaces_the_default_or_is_refused(on_file):
    class Plan(Cell):
        def __getstate__(self):
            return self.items

        def __setstate__(self, state):
            self.items = state

    class Strict(Plan):
        def __setstate__(self, state):
            self.items = list(state)

    async with asyncdag.keyed(Plan, store=on_file) as plans:
        await plans["a"].run(lambda self: setattr(self, "items", None))
    async with asyncdag.keyed(Plan, store=on_file) as plans:
        assert await plans["a"].read() is None
    async with asyncdag.keyed(Strict, store=on_file) as plans:
        with pytest.raises(asyncdag.Error, match="could not be loaded again"):
            await plans["a"].run(lambda self: setattr(self, "items", None))
        assert await plans["a"].read() == []


async def test_a_read_writes_nothing_although_a_set_loads_in_another_order(on_file, file):
    class Later(Cell):
        def __init__(self):
            super().__init__()
            self.discount = 5

    async with asyncdag.keyed(Cell, store=on_file) as cells:
        await cells["a"].add({Token(number) for number in range(50)})
    before = sql(file, STATES)
    for cls in (Cell, Later):
        async with asyncdag.keyed(cls, store=on_file, name="Cell") as cells:
            assert await cells["a"].run(lambda self: len(self.items[0])) == 50
    assert sql(file, STATES) == before


@pytest.mark.parametrize(
    ("default", "stored"),
    [
        (lambda: time.time() > 0, ["a", "b"]),
        (lambda: datetime.date.today().year, ["a", "b"]),
        (lambda: datetime.datetime.now().year, ["a", "b"]),
        (lambda: random.choice("AA"), ["a", "b"]),
        (lambda: logging.getLogger("user").warning("made") or asyncdag.current().key, []),
    ],
)
async def test_a_default_from_a_clock_or_from_chance_is_stored_even_if_two_runs_agree(on_file, default, stored):
    class Session(Cell):
        def __init__(self):
            self.items = default()

    async with asyncdag.keyed(Session, store=on_file) as sessions:
        await sessions["a"].read()
        await sessions["b"].read()
        assert sorted(await collect(sessions.keys())) == stored


@pytest.mark.parametrize("value", [[], {}, ([],), Token(1), np.zeros(1)], ids=lambda value: type(value).__name__)
async def test_a_mutable_class_attribute_is_refused(on_file, value):
    class Base(Cell):
        shared = value

    class Cart(Base):
        pass

    with pytest.raises(TypeError, match=r"class attribute shared is a .* Set self\.shared in __init__"):
        asyncdag.keyed(Cart, store=on_file)


async def test_class_attributes_that_are_immutable_or_declared_to_be_shared_are_accepted(on_file):
    @dataclasses.dataclass
    class Cart(Cell):
        items: list = dataclasses.field(default_factory=list)
        cache: ClassVar[dict] = {}
        quoted: "ClassVar[list]" = []  # noqa: RUF008
        PRICES = {"tea": 3}
        tier, sizes, log, view = Tier.GOLD, (1, 2), logging.getLogger("user"), types.MappingProxyType({})

    async with asyncdag.keyed(Cart, store=on_file) as carts:
        assert await carts["a"].add(1) == 1


async def test_keyed_refuses_a_container_a_launcher_and_an_empty_name(on_file):
    class Table(asyncdag.Actor, dict):
        pass

    with pytest.raises(TypeError, match="it is a dict, and only attributes are stored"):
        asyncdag.keyed(Table, store=on_file)
    with pytest.raises(TypeError, match="Put the options in the class statement"):
        asyncdag.keyed(Cell.options(num_cpus=1), store=on_file)
    with pytest.raises(ValueError, match="at least one character"):
        asyncdag.keyed(Cell, store=on_file, name="")


async def test_persist_is_refused(quick):
    with pytest.raises(RuntimeError, match="every key on its host would see the value"):
        await quick["a"].run(lambda self: asyncdag.persist(contextvars.ContextVar("USER"), "ann"))


async def test_keys_gives_the_others_before_it_raises_for_one_that_does_not_load(quick, monkeypatch):
    for key in (b"before", Tier.GOLD, "after"):
        await quick[key].add(1)
    monkeypatch.delitem(globals(), "Tier")
    given = []
    with pytest.raises(asyncdag.Error, match=r"stored as .*Tier.*GOLD.* All but 1 of the keys"):
        async for key in quick.keys():
            given.append(key)
    assert given == [b"before", "after"]


async def test_numbers_are_one_key_only_if_they_are_equal(quick):
    big, third = 10**20, fractions.Fraction(1, 3)
    keys = [big, fractions.Fraction(big + 1), big + 1, third, float(third), fractions.Fraction(1, 2), 0.5]
    assert [await quick[key].add(0) for key in keys] == [1, 1, 2, 1, 1, 1, 2]
    with pytest.raises(TypeError, match=r"A numpy\.bool_? cannot be a key"):
        quick[np.True_]


async def test_a_change_on_leaving_the_lifespan_is_warned_of_once(on_file, caplog):
    class Late(Cell):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            yield
            if asyncdag.current().key != "quiet":
                self.items.append("bye")

    for keys, warnings in [(["quiet"], 0), (["a", "b"], 1)]:
        async with asyncdag.keyed(Late, store=on_file) as cells:
            for key in keys:
                await cells[key].add(1)
        assert caplog.text.count("changed as it left its lifespan") == warnings
