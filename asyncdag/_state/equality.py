"""Whether a repeated call or a replayed answer is the same as the recorded one.

Neither test will do alone: equal values can have different pickles (the order of a set, which strings are shared), and
`==` is no use on arrays, NaNs, or objects that do not define it.
"""

from __future__ import annotations

import contextlib
from typing import Any

from .._codec.payloads import BufferPayload, Payload
from .._codec.values import decode, encode


def same(first: Payload, second: Payload) -> bool:
    if type(first) is type(second) and first == second:
        return True
    try:
        return equal(decode(first), decode(second))
    except BaseException:
        return False


def equal(first: Any, second: Any) -> bool:
    kind = type(first)
    if kind is not type(second):
        return False
    if kind in (list, tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if kind is dict:
        return first.keys() == second.keys() and all(equal(first[key], second[key]) for key in first)
    with contextlib.suppress(Exception):
        if (first == second) is True:
            return True
    if _pickled(first) == _pickled(second):
        return True
    plain = kind.__bases__ == (object,) and hasattr(first, "__dict__") and not callable(first)
    return plain and not hasattr(kind, "__slots__") and equal(vars(first), vars(second))


def _pickled(value: Any) -> object:
    payload = encode(value, True)
    return (b"".join(payload.chunks), payload.refs) if type(payload) is BufferPayload else repr(payload)
