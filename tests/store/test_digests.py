"""Digests are a part of the stored format. `tests/durable/test_format.py` checks them between processes."""

import collections
import dataclasses

import numpy
import pandas
import pytest

from asyncdag._store.digests import digest


@dataclasses.dataclass
class Box:
    inside: object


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


def test_a_tensor_is_known_by_its_contents():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    assert digest(grid[1]) == digest(torch.tensor([3.0, 4, 5])) != digest(grid[0])
    assert digest(grid.bfloat16().T) == digest(grid.bfloat16().T.contiguous())
    assert digest(torch.nn.Parameter(grid)) == digest(torch.nn.Parameter(grid.clone()))
