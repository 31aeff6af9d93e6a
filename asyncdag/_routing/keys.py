"""Keys, as numbers that are the same in every process."""

from __future__ import annotations

import enum
import hashlib
import numbers
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._codec.values import Symbolic

_MASK = 2**64 - 1


class _Gap(int):
    """The index of a node among an `OpenKey`'s."""


@dataclass(frozen=True)
class OpenKey:
    """A key that has nodes or inputs in it."""

    skeleton: object
    sources: Sequence[Any]

    def filled(self, values: Sequence[object]) -> object:
        return _replace(self.skeleton, _Gap, values.__getitem__)


def parse(key: object) -> int | OpenKey | None:
    """Return a key's digest, if that can be known yet."""
    sources: list[object] = []

    def gap(node: object) -> _Gap:
        sources.append(node)
        return _Gap(len(sources) - 1)

    skeleton = _replace(key, Symbolic, gap)
    known = digest(skeleton)  # which refuses a bad part now
    return OpenKey(skeleton, sources) if sources else known


def _replace(key: object, kind: type, new: Callable[[Any], object]) -> object:
    if isinstance(key, kind):
        return new(key)
    return tuple([_replace(part, kind, new) for part in key]) if isinstance(key, tuple) else key


def digest(key: object) -> int | None:
    """Return a key's number, which equal keys share. `None` is no key."""
    return None if key is None else int.from_bytes(hashlib.blake2b(_form(key), digest_size=8).digest())


def _form(key: Any) -> bytes:
    if isinstance(key, str):
        return b"s" + key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, numbers.Integral):
        return b"i%x" % int(key)
    if isinstance(key, numbers.Real):
        return _form(int(real)) if (real := float(key)).is_integer() else b"f" + real.hex().encode()
    if isinstance(key, uuid.UUID):
        return b"u" + key.bytes
    if isinstance(key, enum.Enum):
        return b"e" + _form((type(key).__name__, key.name))
    if isinstance(key, tuple):
        return b"t" + b"".join(b"%d:%b" % (len(form), form) for form in map(_form, key))
    if key is None:
        return b"n"
    raise TypeError(
        f"A {type(key).__name__} cannot be a key, as it has no form that is the same in every process. "
        "Use a str, bytes, an int, a float, a UUID, an enum member or a tuple of those."
    )


def affinity(key: int, seed: int) -> int:
    """Return how much a key likes a replica. Each goes to its favourite, so a change moves only those it must."""
    mixed = (key ^ seed) * 0xBF58476D1CE4E5B9 & _MASK
    return (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
