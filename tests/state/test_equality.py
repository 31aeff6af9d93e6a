"""Whether two recorded values are the same."""

import collections
import dataclasses
import datetime
import decimal

import numpy as np
import pytest
from support import Counter

import asyncdag
from asyncdag._state.equality import same
from asyncdag._wire.values import encode


@pytest.fixture(scope="module", autouse=True)
def _pickler():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()


@dataclasses.dataclass
class Lax:
    amount: object = dataclasses.field(compare=False)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Tags(set):
    pass


def with_attributes(**attributes):
    value = Counter()
    vars(value).update(attributes)
    return value


def cycle(item):
    value = [item]
    value.append(value)
    return value


def doubled(item):
    for _ in range(60):
        item = [item, item]
    return item


def adder(amount):
    return lambda number: (number, amount)


NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
ONE, OTHER = {8, 0}, {0, 8}

DIFFERENT = {
    "zeros": (0.0, -0.0),
    "zeros in a list": ([0.0], [-0.0]),
    "complex zeros": (0j, -0j),
    "a bool": ([1], [True]),
    "a bool in a set": ({1}, {True}),
    "a float as a key": ({1: "a"}, {1.0: "a"}),
    "a bool deep in a key": ({(frozenset([1]),): 0}, {(frozenset([True]),): 0}),
    "a bool in a deque": (collections.deque([1]), collections.deque([True])),
    "a deque's bound": (collections.deque([1], 1), collections.deque([1], 2)),
    "a dict's order": ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    "a zero count": (collections.Counter(a=0), collections.Counter()),
    "a default factory": (collections.defaultdict(int), collections.defaultdict(list)),
    "a lax __eq__": (Lax(1), Lax(2)),
    "a slot": (Slotted(1), Slotted(2)),
    "an attribute": (Counter(1), Counter(2)),
    "a length": ([1], [1, 1]),
    "precision": (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
    "a time zone": (NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=1)))),
    "an array's items": (np.arange(3), np.arange(1, 4)),
    "an array's type": (np.zeros(2, "i8"), np.zeros(2, "f8")),
    "an array's shape": (np.zeros((2, 3)), np.zeros((3, 2))),
    "a closure": (adder(1), adder(2)),
    "code": (lambda: 1, lambda: 2),
    "a cycle": (cycle(1), cycle(2)),
}
SAME = {
    "a set": (ONE, OTHER),
    "NaN": (float("nan"), float("nan")),
    "NaN in a set": ({float("nan"), 8, 0}, {0, 8, float("nan")}),
    "beside an array": ([np.arange(3), ONE], [np.arange(3), OTHER]),
    "a set's subclass": (Tags([8, 0]), Tags([0, 8])),
    "an attribute": (Counter(ONE), Counter(OTHER)),
    "a slot": (Slotted(ONE), Slotted(OTHER)),
    "the order of attributes": (with_attributes(a=1, b=2), with_attributes(b=2, a=1)),
    "an array's layout": (np.eye(2, 3), np.asfortranarray(np.eye(2, 3))),
    "an array of objects": (np.array([ONE, None]), np.array([OTHER, None])),
    "a large array": (np.arange(100_000), np.arange(100_000)),
    "an exception": (KeyError(ONE), KeyError(OTHER)),
    "a closure": (adder(ONE), adder(OTHER)),
    "a cycle": (cycle(ONE), cycle(OTHER)),
    "much sharing": (doubled(ONE), doubled(OTHER)),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_values_differ_by(case):
    first, second = DIFFERENT[case]
    assert not same(encode(first, True), encode(second, True))


@pytest.mark.parametrize("case", SAME)
def test_values_are_the_same_whatever_their_pickles(case):
    first, second = SAME[case]
    assert same(encode(first, True), encode(second, True))
