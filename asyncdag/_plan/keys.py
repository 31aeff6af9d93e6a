"""Routing keys, which the `key=` option uses to send equal keys to the same replica of a pool.

A key is reduced to a 64-bit digest that, unlike `hash`, is the same in every process. The pool then chooses a replica
by rendezvous hashing.
"""

from __future__ import annotations

import enum
import hashlib
import math
import numbers
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_MASK = 2**64 - 1


class _SourceIndex(int):
    """Stands for a node or an input in `OpenKey.skeleton`. It is an index into `OpenKey.sources`."""


@dataclass(frozen=True)
class OpenKey:
    """A key that contains nodes or graph inputs, so that its digest is not known until their values are."""

    skeleton: object
    """The key, with a `_SourceIndex` in place of each node or input."""
    sources: Sequence[Any]

    def filled(self, values: Sequence[object]) -> object:
        """Return the real key, given the value of each source."""
        return _replace(self.skeleton, lambda part: type(part) is _SourceIndex, values.__getitem__)


def parse(key: object, is_node: Callable[[object], bool]) -> int | OpenKey | None:
    """Return a key's digest, or an `OpenKey` if the key contains nodes or inputs. Return `None` for the key `None`."""
    sources: list[object] = []

    def index_source(node: object) -> _SourceIndex:
        sources.append(node)
        return _SourceIndex(len(sources) - 1)

    skeleton = _replace(key, is_node, index_source)
    known = digest(skeleton)  # Also for an open key, so that a part of an unsupported type raises here.
    return OpenKey(skeleton, sources) if sources else known


def _replace(key: object, chosen: Callable[[object], bool], new: Callable[[Any], object]) -> object:
    """Return a key with `new(part)` in place of each chosen part, at any depth of tuples."""
    if chosen(key):
        return new(key)
    return tuple([_replace(part, chosen, new) for part in key]) if isinstance(key, tuple) else key


def digest(key: object) -> int | None:
    """Return a key's 64-bit digest, which is the same for equal keys. `None` means no key, and has no digest."""
    return None if key is None else int.from_bytes(hashlib.blake2b(canonical_bytes(key), digest_size=8).digest())


def canonical_bytes(key: Any) -> bytes:
    """Encode a key in a way that is the same in every process, and for equal numbers such as `1` and `1.0`.

    Keyed actors are stored under this encoding, so it must never change.
    """
    if isinstance(key, str):
        return b"s" + key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return b"b" + key
    if type(key) is int or isinstance(key, numbers.Integral):
        return b"i%x" % int(key)
    if isinstance(key, numbers.Real):
        if (real := float(key)) != key and math.isfinite(real) and hasattr(key, "as_integer_ratio"):
            top, bottom = key.as_integer_ratio()  # As a float, it would be one key with its neighbours.
            return b"i%x" % top if bottom == 1 else b"r%x/%x" % (top, bottom)
        return canonical_bytes(int(real)) if real.is_integer() else b"f" + real.hex().encode()
    if isinstance(key, uuid.UUID):
        return b"u" + key.bytes
    if isinstance(key, enum.Enum):
        return b"e" + canonical_bytes((type(key).__name__, key.name))
    if isinstance(key, tuple):
        return b"t" + b"".join(b"%d:%b" % (len(form), form) for form in map(canonical_bytes, key))
    if key is None:
        return b"n"
    kind = type(key)
    name = f"numpy.{kind.__name__}" if kind.__module__ == "numpy" else kind.__name__  # NumPy has a `bool` of its own.
    raise TypeError(
        f"A {name} cannot be a key, as it has no form that is the same in every process. "
        "Use a str, bytes, an int, a float, a UUID, an enum member or a tuple of those."
    )


def rendezvous_score(key: int, seed: int) -> int:
    """Return the rendezvous hashing score of a key's digest for the replica with this seed.

    Each key goes to the replica with the highest score, so a change of replicas moves only the keys that have to move.
    """
    mixed = (key ^ seed) * 0xBF58476D1CE4E5B9 & _MASK
    return (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
