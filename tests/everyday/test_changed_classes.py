"""A value of a class that goes by value finds that class as it is in the sender, wherever the class has been before."""

import abc
import asyncio
import dataclasses
import enum
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest
from support import Worker

import asyncdag

TAX = 0


def taxed(amount):
    return amount + TAX


def price_class():
    fee = 0

    class Currency:
        factor = 1

    class Base(abc.ABC):
        discount = 0

        @abc.abstractmethod
        def of(self, amount): ...

    @dataclasses.dataclass
    class Price(Base):
        notes: list = dataclasses.field(default_factory=list)
        rate = 1
        extras = {"wrapping": [0]}
        table = np.zeros(2)
        settings = types.SimpleNamespace(tip=0)

        def of(self, amount, rounding=0):
            added = sum(self.extras["wrapping"]) + self.table[0] + self.settings.tip + getattr(self, "late", 0)
            return (taxed(amount) * self.rate + self.fee + added + rounding - self.discount) * Currency.factor

        @property
        def fee(self):
            return fee

        @staticmethod
        def set_fee(amount):
            nonlocal fee
            fee = amount

    Price.Currency = Currency
    return Price


def charge(price):
    return price.of(10)


CHANGES = {
    "an attribute": lambda cls, patch: setattr(cls, "rate", 2),
    "a new attribute": lambda cls, patch: setattr(cls, "late", 10),
    "a list in a dict": lambda cls, patch: cls.extras["wrapping"].append(10),
    "an array": lambda cls, patch: cls.table.fill(10),
    "an object": lambda cls, patch: setattr(cls.settings, "tip", 10),
    "a method": lambda cls, patch: setattr(cls, "of", lambda self, amount: 20),
    "a default": lambda cls, patch: setattr(cls.of, "__defaults__", (10,)),
    "a closure variable": lambda cls, patch: cls.set_fee(10),
    "a helper's global": lambda cls, patch: patch.setattr(sys.modules[__name__], "TAX", 10),
    "a helper": lambda cls, patch: patch.setattr(sys.modules[__name__], "taxed", lambda amount: 20),
    "a base": lambda cls, patch: setattr(cls.__base__, "discount", -10),
    "a class that it uses": lambda cls, patch: setattr(cls.Currency, "factor", 2),
}


@pytest.fixture(scope="module")
def other(backend):
    return Worker.remote()


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_reaches_an_actor_whether_or_not_it_has_the_class(worker, other, change, monkeypatch):
    Price = price_class()
    for _ in range(3):
        assert await worker.apply(charge, Price()) == 10
    CHANGES[change](Price, monkeypatch)
    assert charge(Price()) == 20
    assert (await other.apply(charge, Price()), await worker.apply(charge, Price())) == (20, 20)


async def test_a_new_actor_gets_the_class_as_it_is_now(worker):
    Price = price_class()

    class Till(asyncdag.Actor):
        def __init__(self, price):
            self.price = price

        def charge(self):
            return charge(self.price), charge(Price())

    assert await worker.apply(charge, Price()) == 10
    Price.rate = 2
    async with Till.remote(Price()) as till:
        assert await till.charge() == (20, 20)


async def test_an_actor_that_starts_another_sends_the_class_as_it_has_it(worker):
    async def start_another(price, rate):
        type(price).rate = rate
        async with Worker.remote() as another:
            return await another.apply(charge, price)

    Price = price_class()
    assert [await worker.apply(start_another, Price(), rate) for rate in (2, 3)] == [20, 30]


async def test_a_change_can_be_undone_and_an_attribute_deleted(worker):
    Price = price_class()
    for rate in (1, 2, 1, 2):
        Price.rate = Price.late = rate
        assert await worker.apply(charge, Price()) == 11 * rate
    del Price.late
    assert await worker.apply(charge, Price()) == 20


async def test_a_change_travels_on_through_an_actor(worker, other):
    Price = price_class()
    async with asyncdag.compile(lambda price: other.apply.bind(charge, worker.echo.bind(price))) as graph:
        for rate in (1, 2, 3):
            Price.rate = rate
            assert await graph.execute(Price()) == 10 * rate


async def test_a_value_that_was_pickled_earlier_undoes_no_change(worker, other, key):
    Price = price_class()
    await other.run(lambda self, price: self.kept.update({key: price}), Price())
    Price.rate = 2
    assert await worker.apply(charge, Price()) == 20
    assert await other.run(lambda self, to: to.apply(charge, self.kept[key]), worker) == 20
    assert charge(await other.run(lambda self: self.kept.pop(key))) == 20


async def test_an_actor_keeps_its_own_changes_to_other_attributes(worker):
    Price = price_class()
    await worker.apply(lambda price: (setattr(type(price), "late", 1), price.set_fee(2)), Price())
    await worker.apply(gc.collect)
    Price.rate = 2
    assert await worker.apply(charge, Price()) == 23


async def test_two_classes_that_share_a_global_both_follow_it(worker):
    level = 0

    def read():
        return level, TAX

    class Left:
        def look(self):
            return read()

    class Right:
        partner = Left

        def look(self):
            return read()

    for level, cls in enumerate([Right, Left, Left, Right, Left]):
        assert await worker.apply(lambda one: one.look(), cls()) == (level, 0)


async def test_an_actor_keeps_an_attribute_that_both_sides_changed_and_takes_the_others(on_ray, worker):
    Price = price_class()
    await worker.apply(lambda price: price.extras["wrapping"].append(1), Price())
    for rate in (2, 3):
        Price.extras["wrapping"].append(100)
        Price.rate = rate
        assert await worker.apply(charge, Price()) == 10 * rate + 1


async def test_an_actor_keeps_its_own_count_even_after_the_two_counts_were_equal(on_ray, worker):
    Price = price_class()
    await worker.apply(lambda price: setattr(type(price), "rate", 2), Price())
    for Price.rate in (2, 3, 4):
        assert await worker.apply(charge, Price()) == 20


async def test_a_change_through_another_class_is_not_taken_for_the_actors_own(worker):
    level = 0

    class Left:
        def look(self):
            return level

    class Right:
        partner = Left

        def look(self):
            return level

    for level, cls in enumerate([Right, Left, Left, Right, Right, Left]):
        assert await worker.apply(lambda one: one.look(), cls()) == level


async def test_a_class_is_not_pickled_again_for_a_new_number(on_ray, worker, other, monkeypatch):
    from asyncdag._backends.ray import class_registry, pickler

    Price = price_class()
    monkeypatch.setattr(class_registry, "_IDLE_SECONDS", 600)
    for _ in range(2):  # Pickling its first instance gives a class an attribute.
        await worker.echo(Price())
    with monkeypatch.context() as patch:
        patch.delattr(pickler, "_DefinitionPickler")
        for Price.rate in (2, 1, 3):
            assert await worker.apply(charge, Price()) == 10 * Price.rate
        assert await other.apply(charge, Price()) == 30
    Price.rate, Price.late = 1, 5
    assert await worker.apply(charge, Price()) == 15


async def test_a_class_that_counts_its_instances_can_be_sent_again_and_again(worker):
    class Kind(enum.Flag):
        NEW, PAID = 1, 2

    class Order:
        count = 0

        def __init__(self):
            Order.count += 1
            self.kind = Kind.NEW | Kind.PAID

        @functools.cached_property
        def is_paid(self):
            return Kind.PAID in self.kind

    for count in range(1, 300):
        assert await worker.apply(lambda order: (order.count, order.is_paid), Order()) == (count, True)


async def test_a_class_that_has_not_changed_is_not_pickled_again(on_ray, worker, monkeypatch):
    from asyncdag._backends.ray import class_registry, pickler

    Price = price_class()
    monkeypatch.setattr(class_registry, "_IDLE_SECONDS", 600)
    for _ in range(2):  # Pickling its first instance gives a class an attribute.
        await worker.echo(Price())
    monkeypatch.delattr(pickler, "_DefinitionPickler")
    assert await worker.apply(charge, Price()) == 10


async def test_a_class_that_has_been_sent_is_freed(on_ray, worker, monkeypatch):
    from asyncdag._backends.ray import class_registry

    monkeypatch.setattr(class_registry, "_IDLE_SECONDS", 0)
    Price = price_class()
    await worker.apply(charge, Price())
    reference = weakref.ref(Price)
    del Price
    async with asyncio.timeout(30):
        while reference() is not None:
            await worker.echo()
            gc.collect()


async def test_a_change_of_a_pools_members_is_no_change_to_a_class_that_has_the_pool(worker, other):
    pool = asyncdag.pool([other])

    class Job:
        def run(self):
            return pool.echo(1)

    assert await worker.apply(Job.run, Job()) == 1
    await asyncdag.replicas(pool).add(worker)
    assert await worker.apply(lambda: pool.echo(2)) == 2
    assert await worker.apply(Job.run, Job()) == 1
