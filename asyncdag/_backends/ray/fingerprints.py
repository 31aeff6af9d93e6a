"""Fingerprints, which show whether a value that a by-value class uses has changed, and digests of payloads."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, cast

from ..._wire.payloads import Buffer, BufferPayload, Payload
from .base_pickler import BasePickler


class _FingerprintPickler(BasePickler):
    """Pickles a value only to detect whether the value has changed later. The pickle is never loaded.

    A by-value class is represented by its `id`, because changes within a class are tracked through its own locations.
    """

    def reduce_other(self, value: Any) -> object:
        kind: Any = type(value)
        if str(kind.__module__).startswith("asyncdag.") and kind.__hash__ not in (None, object.__hash__):
            # Use the hash of the library's own objects. A pool's handle, for example, is still the same value when its
            # members change, although its pickle lists those members.
            return int, (hash(value),)
        return super().reduce_other(value)

    def _reduce_class(self, cls: type) -> object:
        return int, (id(cls),)


def fingerprint(value: object) -> object:
    """Return a summary of a value's state. Two fingerprints of a value differ if its pickle has changed in between."""
    try:
        payload = _FingerprintPickler().encode(value, True)
    except Exception:  # If the value ever has to be sent, the error is raised then.
        return type(value).__qualname__
    return digest(payload), [*map(id, getattr(payload, "refs", ()))]


def digest(payload: Payload) -> bytes:
    hasher = hashlib.sha256()
    for chunk in chunks_of(payload):
        hasher.update(chunk)
    return hasher.digest()[:16]


def chunks_of(payload: Payload) -> Sequence[Buffer]:
    return payload.chunks if isinstance(payload, BufferPayload) else cast(tuple[bytes], payload)
