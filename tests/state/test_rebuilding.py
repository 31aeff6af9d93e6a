"""An object that is rebuilt equals the one that was lost, or raises `RecoveryFailed`."""

import collections
import dataclasses
import datetime
import enum
import functools
import heapq
import itertools
import logging
import math
import random
import time
import typing
import uuid

import numpy as np
import pytest
from state_bench import WAITING, Bench

import asyncdag
from asyncdag._state import determinism
from asyncdag._state.equality import same
from asyncdag._state.journal import CALLED
from asyncdag._wire.values import encode

logger = logging.getLogger(__name__)
PRICES = {"a": 1, "b": 2}
TABLE = dict.fromkeys(range(20_000), 1)
MISSING = object()
seen, tickets, total = [], itertools.count(), 0


@pytest.fixture(scope="module", autouse=True)
def _pickler():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()


class Colour(enum.Enum):
    RED = 1


class Pair(typing.NamedTuple):
    left: int
    right: int


@dataclasses.dataclass
class Row:
    number: int
    notes: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Stamped:
    at: int = dataclasses.field(default_factory=time.time_ns)


class Clock:
    @property
    def reading(self):
        return time.time_ns()

    def __len__(self):
        return time.time_ns()


def stamp():
    return time.time_ns()


def traced(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        return method(self, *args)

    return wrapper


class Large:
    def __init__(self, *items):
        self.born = time.time()
        self.ballast = bytes(200_000)
        self.items = list(items)


class Chancy(Large):
    def store_the_time(self):
        self.items.append(time.time_ns())

    def store_a_date(self):
        self.items.append(datetime.datetime.now())

    def store_a_uuid(self):
        self.items.append(uuid.uuid4())

    def store_a_random_number(self):
        self.items.append(random.random())

    def store_a_random_array(self):
        self.items.append(np.random.default_rng().random(3))

    def import_a_clock(self):
        from time import time_ns

        self.items.append(time_ns())

    def call_a_helper(self):
        self.items += [stamp() for _ in range(2)]

    def call_a_method(self):
        self.store_the_time()

    def call_by_name(self):
        getattr(self, "store_the_" + "time")()

    @traced
    def be_decorated(self):
        self.store_the_time()

    def use_a_default(self, clock=time.time_ns):
        self.items.append(clock())

    def use_a_default_factory(self):
        self.items.append(Stamped())

    def read_a_property(self):
        self.items.append(Clock().reading)

    def call_a_special_method(self):
        self.items.append(len(Clock()))

    def call_the_first(self):
        self.items.append(self.items[0]())

    def look_up_in_the_first(self):
        self.items[0]["key"]

    def read_the_first(self):
        self.items.append(self.items[0].reading)

    def draw_from_the_first(self):
        self.items.append(self.items[0].bit_generator.seed_seq.spawn(1)[0].entropy)

    def call(self, function):
        self.items.append(function())

    def put(self, item):
        self.items.append(item)


def instance(bench):
    return bench.scope.data.named("it").instance


def assert_survives(bench):
    before = encode(instance(bench), True)
    bench.restart()
    bench.scope.data.named("it").check()
    assert same(before, encode(instance(bench), True))


def replayed(bench):
    return [record[2] for record in bench.journal.scopes[1] if record[0] == CALLED]


def started(cls, *args):
    bench = Bench(cls, *args)
    bench.commit()
    return bench


@pytest.mark.parametrize("method", [name for name in vars(Chancy) if name[0] != "_" and "first" not in name][:-2])
def test_what_a_method_takes_from_the_clock_or_from_chance_is_kept(method):
    bench = started(Chancy)
    for _ in range(2):
        bench.call("put", 1)
        bench.call(method)
        bench.commit()
        bench.call("put", 2)
        assert_survives(bench)
    assert len(instance(bench).items) >= 6


@pytest.mark.parametrize("arrives", ["at creation", "as an argument"])
@pytest.mark.parametrize(
    ("method", "first"),
    [
        ("call_the_first", stamp),
        ("call_the_first", functools.partial(time.time_ns)),
        ("call_the_first", datetime.datetime.now),
        ("look_up_in_the_first", collections.defaultdict(time.time_ns)),
        ("read_the_first", Clock()),
        ("draw_from_the_first", np.random.default_rng()),
    ],
)
def test_chance_that_comes_through_a_value_is_kept(method, first, arrives):
    bench = started(Chancy, first) if arrives == "at creation" else started(Chancy)
    if arrives == "as an argument":
        bench.call("put", first)
        bench.commit()
    bench.call(method)
    assert_survives(bench)
    assert method not in replayed(bench)


@pytest.mark.parametrize("depth", [1, 20])
def test_chance_that_is_deep_in_an_argument_is_noticed(depth):
    bench, item = started(Chancy), stamp
    for _ in range(depth):
        item = {"key": [item]}
    bench.call("put", item)
    assert_survives(bench)
    assert not replayed(bench)


def test_what_a_function_among_the_arguments_gives_is_kept():
    bench = started(Chancy)
    bench.call("call", stamp)
    assert_survives(bench)


class Unordered(Large):
    def __init__(self):
        super().__init__()
        self.names = {"a", "b", "c"}

    def pop(self):
        self.items.append(self.names.pop())

    def pop_unbound(self):
        self.items.append(set.pop(self.names))

    def pop_later(self):
        take = self.names.pop
        self.items.append(take())

    def loop(self):
        for name in self.names:
            self.items.append(name)

    def convert(self):
        self.items = list(self.names)

    def extend(self):
        self.items.extend(self.names)

    def add_in_place(self):
        self.items += self.names

    def assign_a_slice(self):
        self.items[:] = self.names

    def unpack(self):
        self.items = [*self.names]

    def join(self):
        self.items.append("".join(self.names))

    def format(self):
        self.items.append(f"{self.names}")

    def sort_with_ties(self):
        self.items = sorted(self.names, key=len)

    def loop_over_a_changed_parameter(self, names=None):
        names = names or self.names
        for name in names:
            self.items.append(name)

    def loop_over_either(self, names=()):
        for name in self.names if not names else names:  # noqa: SIM212
            self.items.append(name)


class Setless(Large):
    def put_all(self, names):
        for name in names:
            self.items.append(name)

    def deduplicate(self, names):
        self.items = list(set(names))

    def subtract_keys(self, counts):
        self.items = list(counts.keys() - ["a"])


@pytest.mark.parametrize(
    ("cls", "call"),
    [
        *((Unordered, [name]) for name in vars(Unordered) if name[0] != "_"),
        (Setless, ["put_all", {"a", "b"}]),
        (Setless, ["deduplicate", ["a", "b"]]),
        (Setless, ["subtract_keys", {"b": 1, "c": 2}]),
    ],
)
def test_a_call_that_sees_the_order_of_a_set_is_not_replayed(cls, call):
    bench = started(cls)
    bench.call(*call)
    assert_survives(bench)
    assert not replayed(bench)


def test_a_stored_function_is_judged_again_when_a_set_arrives():
    class Converting(Large):
        def choose(self):
            self.convert = list

        def put(self, value):
            self.items.append(self.convert(value))

    bench = started(Converting)
    bench.call("choose")
    bench.call("put", {"a", "b"})
    assert_survives(bench)
    assert "put" not in replayed(bench)


class Crawl(Large):
    limit = 10**6

    def __init__(self):
        super().__init__()
        self.urls, self.depths, self.count = set(), {}, 0

    def claim(self, url):
        if url < 0:
            raise ValueError(f"{url} is negative")
        is_new = url not in self.urls and len(self.urls) < self.limit
        self.urls.add(url)
        self.count += 1
        return is_new

    def claim_all(self, urls):
        self.count += len(urls)
        self.urls.update(urls)
        return [url for url in urls if self.claim(url)]

    def queue(self, url):
        heapq.heappush(self.items, (max(self.depths.pop(url, 0), 1), url))


class Books(Large):
    def __init__(self):
        super().__init__()
        self.sums, self.array = collections.defaultdict(list), np.zeros(10)
        self.index = asyncdag.IncrementalIndex()

    def compute(self, number):
        logger.debug("computing %s", number)
        self.array[number % 10] += np.sqrt(np.arange(3)).sum() + math.pi
        self.sums[f"key {number}"].append(PRICES["a"] + TABLE[number])

    def make(self, number):
        self.items += [Row(number), Pair(number, 1), Colour.RED, datetime.timedelta(number)]

    def keep(self, *values):
        self.items.append(values)

    def number(self, position):
        return self.index.offset(position, 2)

    def stamp(self):
        self.items.append(time.time())

    @asyncdag.when(lambda self, key: len(self.sums[key]) >= 0)
    def read(self, key):
        return len(self.sums)


@pytest.mark.parametrize(
    ("cls", "method", "arguments"),
    [
        (Crawl, "claim", lambda n: [n]),
        (Crawl, "claim_all", lambda n: [[n, n + 1]]),
        (Crawl, "queue", lambda n: [n]),
        (Books, "compute", lambda n: [n]),
        (Books, "make", lambda n: [n]),
        (Books, "keep", lambda n: [Row(n), Pair(n, n), {n}, np.arange(2), uuid.uuid4(), datetime.date.today()]),
        (Books, "number", lambda n: [n]),
        (Books, "read", lambda n: [n]),
    ],
)
def test_a_deterministic_call_is_journalled_without_its_object(cls, method, arguments):
    bench = started(cls)
    bench.call(method, *arguments(0))
    bench.commit()
    for number in range(1, 10):
        bench.call(method, *arguments(number))
        assert bench.commit() < 2000
    assert_survives(bench)


def test_the_incremental_index_is_journalled_by_its_calls_alone():
    bench = started(asyncdag.IncrementalIndex)
    for position in (1, 0):
        bench.send("offset", position, 3)
    assert_survives(bench)
    assert replayed(bench) == ["_record", "_record", "offset", "offset"]


def test_a_call_that_copies_a_large_object_says_why_once(caplog):
    bench = started(Chancy, bytes(2_000_000))
    for _ in range(2):
        bench.call("store_a_uuid")
        bench.commit()
    (message,) = caplog.messages
    assert "it.store_a_uuid" in message and "involves uuid" in message


class Meddling(Large):
    def __init__(self):
        super().__init__()
        self.counts = collections.defaultdict(int)

    @asyncdag.when(lambda self: self.items.append(1))
    def append(self):
        pass

    @asyncdag.when(lambda self: self.counts["key"] > 0)
    def look_up(self):
        pass

    @asyncdag.when(lambda self: self.items.append(time.time_ns()))
    def stamp(self):
        pass


@pytest.mark.parametrize("method", ["append", "look_up", "stamp"])
def test_what_a_guard_changes_is_kept(method):
    bench = started(Meddling)
    assert bench.call(method) is WAITING
    assert_survives(bench)
    assert instance(bench).items or instance(bench).counts


class Forgetful(Large):
    step = 0

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "step"}

    def advance(self):
        self.step += 1
        self.items.append(self.step)


def test_a_field_that_getstate_drops_is_dropped_and_its_effects_are_kept():
    bench = started(Forgetful)
    bench.call("advance")
    bench.scope.data.create("cause of a snapshot", Large, (bytes(500_000),), {}, False)
    bench.commit()
    bench.call("advance")
    bench.restart()
    assert (instance(bench).items, instance(bench).step) == ([1, 2], 0)


def leaky():
    enclosed = []

    class Leaky:
        shared: typing.ClassVar = []
        count = 0

        def append_to_the_class(self):
            self.shared.append(1)

        def count_in_the_class(self):
            type(self).count += 1

        def add_to_the_class(self):
            Leaky.novel = 1

        def append_to_a_global(self):
            seen.append(1)

        def assign_a_global(self):
            global total
            total += 1

        def take_a_ticket(self):
            return next(tickets)

        def append_to_a_closure(self):
            enclosed.append(1)

        def append_to_a_default(self, items=[]):  # noqa: B006
            items.append(1)

    return Leaky


@pytest.mark.parametrize(
    ("method", "variable"),
    [
        ("append_to_the_class", "Leaky.shared"),
        ("count_in_the_class", "Leaky.count"),
        ("add_to_the_class", "the attributes of Leaky"),
        ("append_to_a_global", "seen"),
        ("assign_a_global", "total"),
        ("take_a_ticket", "tickets"),
        ("append_to_a_closure", "enclosed"),
        ("append_to_a_default", "default 1"),
    ],
)
def test_an_object_that_keeps_state_outside_itself_is_lost(method, variable):
    bench = started(leaky())
    bench.call(method)
    bench.restart()
    with pytest.raises(asyncdag.RecoveryFailed, match=f"outside itself, in .*{variable}"):
        bench.call(method)


def test_objects_that_share_a_value_are_both_lost_when_one_changes_it():
    class Sharing:
        def __init__(self, items=[]):  # noqa: B006
            self.items = items

        def put(self):
            self.items.append(1)

    bench = Bench(Sharing)
    bench.scope.data.create("other", Sharing, (), {}, False)
    bench.commit()
    bench.call("put")
    bench.restart()
    for name in ("it", "other"):
        with pytest.raises(asyncdag.RecoveryFailed, match="outside itself"):
            bench.scope.data.named(name).check()


def test_an_object_is_lost_if_a_constant_of_its_code_differs_in_the_next_incarnation(monkeypatch):
    bench = started(Books)
    bench.call("compute", 1)
    bench.commit()
    monkeypatch.setitem(PRICES, "a", 5)
    bench.revive()
    with pytest.raises(asyncdag.RecoveryFailed, match="PRICES, which has another value"):
        bench.call("compute", 1)


class ByAddress(Large):
    def put(self):
        self.items.append(id(self.items))


class Seeded:
    def __init__(self):
        random.seed(5)


class SeededArrays:
    def reset(self):
        np.random.seed(5)


@pytest.mark.parametrize(
    ("cls", "flaw"), [(ByAddress, r"put uses id\(\)"), (Seeded, "__init__ seeds"), (SeededArrays, "reset seeds")]
)
def test_an_object_that_depends_on_its_process_is_lost(cls, flaw):
    with pytest.raises(asyncdag.RecoveryFailed, match=flaw):
        assert_survives(started(cls))


class Hashing(Large):
    def put(self, key):
        self.items.append(hash(key))


class SelfContained:
    def __init__(self):
        self.seed, self.random = 5, random.Random()
        self.random.seed(self.seed)

    def __hash__(self):
        return hash(self.seed)

    def __repr__(self):
        return f"<at {id(self)}>"


def test_an_object_that_uses_hash_needs_the_same_seed_in_the_next_incarnation(monkeypatch):
    bench, unaffected = started(Hashing), started(SelfContained)
    bench.call("put", "key")
    assert_survives(bench)
    monkeypatch.setattr(determinism, "_HASH_SEED", determinism._HASH_SEED._replace(read=lambda: 0))
    assert_survives(unaffected)
    with pytest.raises(asyncdag.RecoveryFailed, match="seed for hash"):
        assert_survives(bench)


class Viewing:
    def __init__(self, start):
        array = np.zeros(4)
        self.first, self.second = array[:2], array[start:]


class Unset:
    def __init__(self, value):
        self.value = value or MISSING


@pytest.mark.parametrize(
    ("cls", "flawed", "sound", "flaw"), [(Viewing, 1, 2, "share memory"), (Unset, 0, 1, "MISSING")]
)
def test_an_object_whose_copy_would_lose_an_identity_is_lost(cls, flawed, sound, flaw):
    assert_survives(Bench(cls, sound))
    with pytest.raises(asyncdag.RecoveryFailed, match=flaw):
        assert_survives(Bench(cls, flawed))


def test_a_name_passes_to_a_new_object_though_the_old_one_was_stale():
    bench = started(Chancy)
    data = bench.scope.data
    bench.call("store_the_time")
    data.destroy(data.named("it"))
    data.create("it", Row, (7,), {}, False)
    bench.restart()
    assert instance(bench) == Row(7)
