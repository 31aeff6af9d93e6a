"""Enums that go by value."""

import dataclasses
import datetime
import decimal
import enum
import typing

import pytest
from support import Worker

import asyncdag


class Planet(enum.Enum):
    EARTH = 6.0, 2.0
    MARS = 1.0, 1.0
    HOME = 6.0, 2.0

    def __init__(self, mass, radius):
        self.gravity = mass / radius**2


class Labelled(int, enum.Enum):
    def __new__(cls, value, label, *synonyms):
        member = int.__new__(cls, value)
        member._value_, member.label = value, label
        cls._value2member_map_.update(dict.fromkeys(synonyms, member))
        return member


class Status(Labelled):
    OK = 200, "fine", "ok"
    GONE = 410, "gone"


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    height: int


class Paper(Size, enum.Enum):
    CARD = 3, 5


Paper.PRICES = {Paper.CARD: 1}


class Access(enum.IntFlag):
    NONE, READ, WRITE, BOTH = 0, 1, 2, 3

    def __init__(self, bits):
        self.mode = "r" * (bits & 1) + "w" * (bits >> 1)


class Light(enum.StrEnum):
    RED, GREEN = enum.auto(), enum.auto()

    def __str__(self):
        return "a light"


Light.RED.next, Light.GREEN.next = Light.GREEN, Light.RED


class Holiday(datetime.date, enum.Enum):
    NEW_YEAR = 2000, 1, 1


class Rate(decimal.Decimal, enum.Enum):
    LOW = "0.05"


class Route(list, enum.Enum):
    SHORT = ["a", "b"]


class Pair(typing.NamedTuple):
    left: int
    right: int


class Corner(Pair, enum.Enum):
    TOP = 0, 1


class Slotted:
    __slots__ = ("symbol",)


class Unit(Slotted, enum.Enum):
    METRE = "m"

    def __init__(self, symbol):
        self.symbol = symbol


CASES = {
    "fields from __init__": (Planet.EARTH, lambda one: (one.gravity, one is Planet.HOME, [p.name for p in Planet])),
    "a base's __new__": (Status.OK, lambda one: (one.label, one + 1, Status(410).label, Status("ok") is one)),
    "a dataclass": (Paper.CARD, lambda one: (one.width, one.value.height, Paper.PRICES[one])),
    "a flag": (Access.BOTH, lambda one: (one.mode, (one & ~Access.READ).mode, [*map(int, one)], Access(0).name)),
    "members that refer to each other": (Light.RED, lambda one: (one.next.next is one, one.upper(), str(one))),
    "a date": (Holiday.NEW_YEAR, lambda one: one.isoformat()),
    "a decimal": (Rate.LOW, lambda one: one * 2),
    "a list": (Route.SHORT, lambda one: list(one)),
    "a named tuple": (Corner.TOP, lambda one: (one.right, tuple(one))),
    "slots": (Unit.METRE, lambda one: one.symbol),
}


@pytest.fixture(scope="module")
def other(backend):
    return Worker.remote()


@pytest.mark.parametrize("case", CASES)
async def test_a_member_is_the_same_in_an_actor_and_in_the_next(worker, other, case):
    member, look = CASES[case]
    async with asyncdag.compile(lambda one: other.apply.bind(look, worker.echo.bind(one))) as graph:
        assert await graph.execute(member) == await worker.apply(look, member) == look(member)
    assert await worker.echo(member) is member


async def test_an_enums_init_does_not_run_again_and_an_actor_keeps_its_own_fields(on_ray, worker):
    made = []

    class Stage(enum.Enum):
        FIRST = 1

        def __init__(self, number):
            made.append(number)
            self.visits = 0

        def visit(self):
            self.visits += 1
            return self.visits, len(made)

    assert await worker.apply(lambda stage: stage.visit(), Stage.FIRST) == (1, 1)
    Stage.note = "a change, so that the class is sent again"
    assert await worker.apply(lambda stage: stage.visit(), Stage.FIRST) == (2, 1)
