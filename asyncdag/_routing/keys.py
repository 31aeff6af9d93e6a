"""Keys, as numbers that are the same in every process."""

from __future__ import annotations

import enum
import hashlib
import numbers
import uuid
from typing import Any

_MASK = 2**64 - 1


def digest(key: object) -> int | None:
    """Return a key's number, which equal keys share. `None` is no key."""
    return None if key is None else int.from_bytes(hashlib.blake2b(_form(key), digest_size=8).digest())


def _form(key: Any) -> bytes:
    if isinstance(key, str):
        return b"s" + key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, numbers.Integral) or (isinstance(key, float) and key.is_integer()):
        return b"i%x" % int(key)
    if isinstance(key, float):
        return b"f" + key.hex().encode()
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
        "Use a str, bytes, a number, a UUID, an enum member or a tuple of those."
    )


def affinity(key: int, seed: int) -> int:
    """Return how much a key likes a replica. Each goes to its favourite, so a change moves only those it must."""
    mixed = (key ^ seed) * 0xBF58476D1CE4E5B9 & _MASK
    return (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
