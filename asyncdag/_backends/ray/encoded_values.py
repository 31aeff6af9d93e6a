"""Wrappers that make Ray carry a value in our pickler's encoding instead of its own."""

from __future__ import annotations

import contextlib
from typing import Any

import ray
import ray.cloudpickle

from ..._parts import parts
from ..._wire.exceptions import set_attributes
from ..._wire.payloads import Payload
from ..._wire.values import capture, restore
from .importable import MissingModules


class EncodedValue:
    """Wraps a payload for Ray to transport. When Ray unpickles the wrapper, the result is the payload's value."""

    def __init__(self, payload: Payload) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (self._payload,)


class StoredValue:
    """Wraps the `ObjectRef` of a payload. Unpickling the wrapper blocks to fetch the payload, and gives its value."""

    def __init__(self, ref: ray.ObjectRef) -> None:
        self._ref = ref

    def __reduce__(self) -> tuple[object, ...]:
        return _fetch, (self._ref,)


def _fetch(ref: ray.ObjectRef) -> Any:
    return restore(ref.future().result())


def for_plain_actor(argument: object) -> object:
    """Prepare one argument for a call to a plain Ray actor.

    Ray would pickle a class or a function by name even if workers lack its module. So once any such module has been
    seen, arguments are encoded with our pickler. A top-level `ObjectRef` is left as it is, for Ray to resolve.
    """
    if parts[MissingModules].seen and type(argument) is not ray.ObjectRef:
        return EncodedValue(capture(argument))
    return argument


def encode_in_place(error: Exception) -> None:
    """Make Ray pickle this one exception object with our pickler.

    The default way to unpickle an exception calls its class with `args`, which may not match the `__init__` signature.
    """
    with contextlib.suppress(Exception):
        reduction = EncodedValue(capture(error)).__reduce__()
        set_attributes(error, {"__reduce_ex__": lambda protocol: reduction})
