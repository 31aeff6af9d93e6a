"""Digests are a part of the stored format. `tests/durable/test_format.py` checks them between processes."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import uuid

import numpy
import pandas
import pytest

from asyncdag._plan.digests import digest, digest_work, digest_work_later


@dataclasses.dataclass
class Box:
    inside: object

    @functools.cached_property
    def text(self):
        return str(self.inside)


class Colour(enum.Enum):
    RED = 1


def test_equal_values_have_one_digest():
    text = "shared" * 2
    assert digest([text, text]) == digest([text, "".join(["shared", "shared"])])
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    assert digest(Box({0, 8, 16})) == digest(Box({16, 8, 0}))
    grid = numpy.arange(6).reshape(2, 3)
    assert digest(grid) == digest(numpy.asfortranarray(grid))
    assert digest(pandas.DataFrame({"x": ["a", "b"]})) == digest(pandas.DataFrame({"x": ["a", "b"]}))


def test_different_values_have_different_digests():
    cycle = []
    cycle.append(cycle)
    values = [
        *(None, False, 0, 0.0, "", b"", (), [], {}, set(), "0", 1, True, -1, 2**100, cycle, [[]], ["a", "b"], ["ab"]),
        *(Box(1), Box(2), {1: 2}, {2: 1}, collections.deque([1]), collections.deque([2]), int, len, Box),
        *(numpy.zeros(2), numpy.zeros((1, 2)), numpy.zeros(2, "int64"), numpy.array([None]), numpy.float32(1)),
        *(pandas.Series([1]), pandas.Series([2])),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_an_object_that_many_paths_lead_to_is_taken_apart_once():
    def shared(leaf):
        for _ in range(100):
            leaf = [leaf, leaf]
        return leaf

    def all_linked(last):
        nodes = [{"name": name} for name in [*range(30), last]]
        for node in nodes:
            node["others"] = nodes[:]
        return nodes

    for make in (shared, all_linked):
        assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_common_classes_are_known_by_their_contents_in_every_release():
    box = Box(1)
    assert box.text
    assert digest(box) == digest(Box(1))
    assert digest(collections.Counter("ab")) == digest(collections.Counter("ba"))
    assert digest(collections.OrderedDict(a=1, b=2)) != digest(collections.OrderedDict(b=2, a=1))
    values = [box, Colour.RED, pathlib.Path("a/b"), decimal.Decimal("1.50"), uuid.UUID(int=1), list(range(100))]
    values += [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), collections.defaultdict(list, a=[1])]
    assert digest(values) == "0467cd92fdeb91f78af93dab2e1508db"


def test_a_digest_that_is_put_off_is_that_of_the_value_as_it_was():
    class Loud:
        def __reduce__(self):
            return pytest.fail, ("The snapshot has run the user's code.",)

    box = Box([])
    box.inside.append(box)
    values = [box, {Colour.RED, "text"}, {Loud(): ()}, numpy.arange(3), pandas.Series([1]), functools.partial(max, 1)]
    expected, later = digest_work(values), digest_work_later(values)
    values.clear()
    assert later() == expected != ""
    assert digest_work_later(item for item in values)() == ""


def test_a_tensor_is_known_by_its_contents():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    assert digest(grid[1]) == digest(torch.tensor([3.0, 4, 5])) != digest(grid[0])
    assert digest(grid.bfloat16().T) == digest(grid.bfloat16().T.contiguous())
    assert digest(torch.nn.Parameter(grid)) == digest(torch.nn.Parameter(grid.clone()))
