"""The codec gives what pickle gives, whether the plain writer and reader take a value or leave it."""

import abc
import collections
import copyreg
import dataclasses
import decimal
import enum
import functools
import gc
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import asyncdag
from asyncdag._parts import parts
from asyncdag._wire import values
from asyncdag._wire.payloads import digest_of
from asyncdag._wire.plain_reader import PlainReader
from asyncdag._wire.values import Picklers, ValuePickler, decode, encode

pytestmark = pytest.mark.both_forms

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
compiled_only = pytest.mark.skipif(not asyncdag.compiled, reason="the interpreted form leaves everything to pickle")


@dataclasses.dataclass
class Pair:
    left: object
    right: object


@dataclasses.dataclass(slots=True)
class Slotted:
    left: object
    right: object


class Mixed(Slotted, abc.ABC):
    """It has slots, a dict and a metaclass."""

    def __init__(self, left, right):
        self.left, self.other = left, right


class Empty:
    pass


class Reduced(Pair):
    def __reduce__(self):
        return Pair, (self.right, self.left)


class Restored(Pair):
    def __setstate__(self, state):
        vars(self).update(state, restored=True)


class Text(str):
    pass


class Colour(enum.IntEnum):
    RED = 1


Named = collections.namedtuple("Named", "left right")


def new_picklers():
    """A pickler sends a class by its name, and the plain writer takes its instances, from the second time on."""
    picklers = Picklers(ValuePickler)
    picklers.idle.append(pickler := ValuePickler())
    pickler.encode([Pair(0, 0), Slotted(0, 0), Mixed(0, 0), Empty(), np.zeros(1)], False)
    return picklers


@pytest.fixture(scope="module", autouse=True)
def _picklers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(parts, Picklers, None)
        yield


@pytest.fixture
def pickler():
    parts[Picklers] = new_picklers()
    return parts[Picklers].idle[0]


def assert_same(ours, theirs, met=None):
    """Compare exact types and contents, and which mutable objects are one and the same."""
    met = {} if met is None else met
    assert type(ours) is type(theirs)
    if isinstance(ours, int | float | str | bytes | decimal.Decimal | frozenset | None):
        assert ours == theirs if isinstance(ours, frozenset) else repr(ours) == repr(theirs)
        return
    if not isinstance(ours, tuple):
        is_known = ("ours", id(ours)) in met or ("theirs", id(theirs)) in met
        assert met.setdefault(("ours", id(ours)), theirs) is theirs
        assert met.setdefault(("theirs", id(theirs)), ours) is ours
        if is_known:
            return
    if isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
        assert ours.flags.writeable
        return
    for one, other in zip(parts_of(ours), parts_of(theirs), strict=True):
        assert_same(one, other, met)


def parts_of(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | bytearray):
        return list(value)
    slots = [(name, getattr(value, name)) for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
    return [*slots, *getattr(value, "__dict__", {}).items()]


edges = st.builds(lambda bits, sign, off: sign * 2**bits + off, st.integers(0, 62), *[st.sampled_from([1, -1])] * 2)
atoms = st.none() | st.booleans() | edges | st.floats() | st.text(max_size=300) | st.binary(max_size=300)
shapes = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=2)
ordinary_arrays = arrays.arrays(st.sampled_from(["?", "u1", "i4", "f4", "f8", "c8"]), shapes)
plain_leaves = atoms | ordinary_arrays | st.binary(max_size=9).map(bytearray) | st.builds(Empty)
odd_leaves = st.sampled_from(
    [
        *(2**63, -(2**63), -(2**63) - 1, 2**200, "\ud800", "x" * 70_000, Text("t"), Colour.RED, decimal.Decimal(1)),
        *(frozenset([1]), np.ones((2, 3)).T, np.arange(9)[::2], np.ones(2, ">f4"), np.array(["a"]), np.ones(9000)),
    ]
)


def nested(leaves, *classes):
    def containers(items):
        return st.one_of(
            st.lists(items, max_size=5),
            st.lists(items, max_size=5).map(tuple),
            st.dictionaries(st.text(max_size=3) | edges, items, max_size=3),
            items.map(lambda item: [item, (item,)]),
            items.map(with_itself),
            *[st.builds(cls, items, items) for cls in classes],
        )

    return st.recursive(leaves, containers, max_leaves=12)


def with_itself(item):
    pair = Pair(item, [])
    pair.right += pair, pair.right
    return pair


def refuse(pickled):
    raise AssertionError("the plain reader gave up")


@seeded
@given(nested(plain_leaves | odd_leaves, Pair, Slotted, Mixed, Reduced, Restored, Named))
def test_any_value_arrives_as_it_would_by_pickle(value):
    parts[Picklers] = new_picklers()
    assert_same(decode(encode(value, True)), pickle.loads(pickle.dumps(value, 5)))


@compiled_only
@seeded
@given(nested(plain_leaves, Pair, Slotted, Mixed))
def test_plain_data_has_the_picklers_own_bytes_and_needs_no_unpickler(item):
    value, pickler = [item], new_picklers().idle[0]
    pickled = pickler.plain.write(value)
    assert (pickled,) == pickler.encode(value, False)
    read = PlainReader(values._PRELUDES[0], values._KNOWN, refuse).read
    assert_same(read(pickled), pickle.loads(pickled, buffers=values._KNOWN))


@pytest.mark.parametrize("size", [999, 1000, 1001, 2500, 30_000])
def test_long_containers_arrive_whole(pickler, size):
    for value in (list(range(size)), tuple(range(size)), dict.fromkeys(range(size)), [[] for _ in range(size)] * 2):
        assert_same(decode(encode(value)), value)
        assert digest_of(encode(value)) == digest_of(pickler.encode(value, False))


def test_values_of_every_size_around_the_limit_arrive(pickler):
    for size in range(values.LARGE - 200, values.LARGE + 10):
        value = [bytes(size), *[()] * (size % 7), Pair(np.ones((1,) * 8), 2**40)]
        assert_same(decode(encode(value)), value)


def test_deep_nesting_and_a_tuple_that_holds_itself_arrive(pickler):
    deep = functools.reduce(lambda inner, _: [inner, 0], range(100), [])
    assert decode(encode(deep)) == deep
    (inner,) = cycle = ([],)
    inner.append(cycle)
    copy = decode(encode(cycle))
    assert copy[0][0] is copy


CHANGES = {
    "__reduce__": lambda self: (Pair, ("changed", 0)),
    "__reduce_ex__": lambda self, protocol: (Pair, ("changed", 0)),
    "__getstate__": lambda self: {"left": "changed"},
    "__setstate__": lambda self, state: vars(self).update(left="changed"),
}


@pytest.mark.parametrize("hook", CHANGES)
def test_a_hook_that_a_class_gets_while_it_is_in_use_is_called(pickler, hook, monkeypatch):
    assert decode(encode(Pair(1, 2))) == Pair(1, 2)
    monkeypatch.setattr(Pair, hook, CHANGES[hook], raising=False)
    assert decode(encode(Pair(1, 2))).left == "changed"


def test_a_reducer_that_is_registered_later_or_set_on_an_instance_is_called(pickler, monkeypatch):
    value = Slotted(Empty(), 0)
    value.left.__reduce_ex__ = lambda protocol: (str, ("its own",))
    assert decode(encode(value)).left == "its own"
    monkeypatch.setitem(copyreg.dispatch_table, Pair, lambda pair: (str, ("registered",)))
    assert decode(encode(Pair(1, 2))) == "registered"


def test_a_class_that_has_been_replaced_in_its_module_is_refused(pickler, monkeypatch):
    value = Pair(1, 2)
    monkeypatch.setattr(sys.modules[__name__], "Pair", Empty)
    with pytest.raises(pickle.PicklingError, match="not the same object"):
        encode(value)


def test_no_second_instance_is_made_and_finalised(pickler, monkeypatch):
    finalised = []
    payload = encode([Pair(1, 2), {1}])
    gc.collect()
    monkeypatch.setattr(Pair, "__del__", lambda pair: finalised.append(pair.left), raising=False)
    copy = decode(payload)
    assert (finalised, copy[1]) == ([], {1})


def test_no_reference_is_left_behind(pickler):
    text, array = "not interned " * 2, np.ones(3)
    watched = text, array, Pair, Slotted, array.dtype, *values._KNOWN

    def use():
        for odd in (None, {1}, decimal.Decimal(1)) * 20:
            decode(encode([{text: Pair(text, array)}, Slotted(array, (text,)), odd]))
        gc.collect()
        return [sys.getrefcount(one) for one in watched]

    assert use() == use()
