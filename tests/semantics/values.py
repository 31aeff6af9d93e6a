"""What the steps of a random program compute, on actors and on plain objects alike."""

import collections
import types
import zlib
from dataclasses import dataclass

from .programs import KEYS

LARGE = 100_000
"""Enough bytes to travel in shared memory."""


@dataclass(frozen=True)
class Mark:
    """A digest of everything that a value was made from, with the random draws among that."""

    number: int
    draws: tuple = ()
    """Pairs of a step's name and what it drew. Two pairs with one name are two results of one node."""


class Ledger:
    """A remote object that keeps each effect, however often it comes."""

    def __init__(self):
        self.entries = []

    def write(self, label, mark):
        self.entries.append((label, mark))
        return collections.Counter(label for label, _ in self.entries)[label]

    def read(self):
        return self.entries


def marks_in(value):
    if isinstance(value, Mark):
        return [value]
    if isinstance(value, bytearray):
        return [Mark(zlib.crc32(value))]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | types.GeneratorType):
        return [mark for item in value for mark in marks_in(item)]
    return []


def combine(name, marks, draw=None):
    draws = {pair for mark in marks for pair in mark.draws} | (set() if draw is None else {(name, draw)})
    return Mark(zlib.crc32(repr((name, draw, [mark.number for mark in marks])).encode()), tuple(sorted(draws)))


def result_of(step, mark):
    parts = [Mark(mark.number + offset, mark.draws) for offset in (1, 2)]
    if step.gives == "stream":
        return parts
    if step.gives == "generator":
        return (part for part in parts)
    value = {"mark": mark, "parts": parts, "key": step.name % KEYS}
    if step.gives == "large":
        value["bytes"] = bytearray(mark.number.to_bytes(4) * (LARGE // 4))
    return value


def ruin(value):
    """Change an argument in place, as its owner may."""
    if isinstance(value, bytearray):
        value[0] ^= 1
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            ruin(item)
        value.clear()
