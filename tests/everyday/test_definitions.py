"""Classes and functions that go by value."""

import ctypes
import dataclasses
import functools
import importlib
import sys
import threading
from typing import TYPE_CHECKING, Generic, TypeVar

import pytest

import asyncdag

if TYPE_CHECKING:
    from decimal import Decimal

T = TypeVar("T")


class Box(Generic[T]):
    def __init__(self, content):
        self.content = content


async def test_the_users_own_ray_calls_pickle_as_they_did_before(on_ray, worker):
    import ray.cloudpickle

    before = ray.cloudpickle.dumps(Box)
    assert (await worker.echo(Box[int](1))).content == 1
    assert ray.cloudpickle.dumps(Box) == before
    assert not ray.cloudpickle.list_registry_pickle_by_value()


async def test_a_class_with_slots_has_them_in_the_actor_too(worker):
    @dataclasses.dataclass(slots=True)
    class Point:
        x: int
        y: int = 2

    class Tagged(Point):
        __slots__ = ("__tag", "__weakref__")

        def tag(self, new=None):
            self.__tag = new or self.__tag
            return self.__tag

    class Open(Tagged):
        pass

    assert await worker.echo(Point(1)) == await worker.apply(Point, 1) == Point(1)
    for cls in (Tagged, Open):
        (value := cls(1)).tag("kept")
        copy, has_dict = await worker.apply(lambda value: (value, hasattr(value, "__dict__")), value)
        assert (copy, copy.tag(), has_dict) == (value, "kept", cls is Open)


async def test_a_module_that_workers_cannot_import_can_be_used_as_a_whole(worker, tmp_path, monkeypatch):
    (tmp_path / "rates_only_here.py").write_text("RATE = 3\n\ndef scale(x):\n    return RATE * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    rates = importlib.import_module("rates_only_here")
    try:
        assert await worker.apply(lambda x: rates.scale(x), 2) == 6
    finally:
        del sys.modules[rates.__name__]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once before Python 3.14")
async def test_an_annotation_may_name_what_only_a_type_checker_imports():
    @dataclasses.dataclass
    class Price:
        amount: Decimal

    @functools.cache
    def doubled(amount: Decimal) -> list[Decimal]:
        return 2 * amount

    def passed_on(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Till(asyncdag.Actor):
        total: Decimal | None

        def __init__(self, total: Decimal) -> None:
            self.total = total

        def add(self, price: Price, *, tip: Decimal = 0) -> Decimal:
            return Price(self.total + doubled(price.amount) + tip)

        @staticmethod
        @passed_on
        def amount(price: Price) -> Decimal:
            return price.amount

    till = Till.remote(1)

    def pay(price: Price) -> Decimal:
        return till.amount.bind(till.add.bind(price))

    async with asyncdag.compile(pay) as graph:
        assert await graph.execute(Price(2)) == 5


TYPED = """
type Prices = list[Decimal]
type Words = list[str]

def first[T: Decimal](items: list[T], prices: Prices, words: Words) -> T:
    return items[0], Words.__value__
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is from Python 3.12")
async def test_so_may_a_type_parameter_or_an_alias(worker):
    names = {"__name__": __name__}
    exec(TYPED, names)
    assert await worker.apply(names["first"], [7], [], []) == (7, list[str])


async def test_a_plain_ray_actor_gets_values_of_a_class_that_it_cannot_import(on_ray):
    import ray

    @ray.remote
    class Opener:
        def open(self, box, extra):
            return box.content + extra

    opener, extra = Opener.remote(), ray.put(2)
    async with asyncdag.compile(lambda box: opener.open.bind(box, extra=extra)) as graph:
        assert await graph.execute(Box(1)) == 3


async def test_functions_that_share_a_closure_variable_still_share_it(worker):
    count = 0

    def add():
        nonlocal count
        count += 1

    def read():
        return count

    assert await worker.apply(lambda add, read: add() or read(), add, read) == 1
    assert count == 0


async def test_a_struct_of_msgspec_is_to_be_moved_to_a_module(on_ray, worker):
    msgspec = pytest.importorskip("msgspec")

    class Point(msgspec.Struct):
        x: int = 0

    class Plotter(asyncdag.Actor):
        def origin(self):
            return Point()

    advice = r"class \S*Point is not in a module.*StructMeta.*Move it to a module"
    with pytest.raises(asyncdag.Error, match=advice):
        await worker.echo(Point(1))
    with pytest.raises(asyncdag.Error, match=advice):
        Plotter.remote()


async def test_so_is_any_class_that_cannot_be_pickled_or_made_again(on_ray, worker):
    class Header(ctypes.Structure):
        _fields_ = [("length", ctypes.c_int)]

    class Guarded:
        lock = threading.Lock()

    class Plugin:
        def __init_subclass__(cls, *, name):
            cls.name = name

    class Adam(Plugin, name="adam"):
        pass

    for cls in (Header, Guarded, Adam):
        with pytest.raises(asyncdag.Error, match=rf"class \S*{cls.__name__} is not in.*Move it to a module"):
            await worker.echo(cls())


async def test_a_closure_variable_that_is_not_set_yet_arrives_unset(worker):
    def choose(wants_late):
        return late if wants_late else early

    early = "early"
    assert await worker.apply(choose, False) == "early"
    with pytest.raises(NameError, match="late"):
        await worker.apply(choose, True)
    late = "late"
    assert await worker.apply(choose, True) == "late"


async def test_a_decorated_function_keeps_the_name_and_docstring_that_wraps_gave_it(worker):
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    double.__module__ = "arithmetic"

    @functools.wraps(double)
    def wrapper(*args):
        return double(*args)

    found = await worker.apply(lambda one: (one.__name__, one.__doc__, one.__module__, one.__annotations__), wrapper)
    assert found == ("double", "Double a number.", "arithmetic", {"number": int, "return": int})
