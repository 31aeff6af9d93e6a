"""Handling of the references (Ray's `ObjectRef`) among the arguments of `.remote()`, which the backend resolves.

The caller takes the references out before it encodes the other arguments, and the backend carries them separately. The
actor then combines the payload with the references' values without decoding the payload, so that rank 0 of a mesh can
still forward the payload unopened.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from .._wire.payloads import Payload
from .._wire.values import Marked, encode, is_marked
from .scatter import Share

Parameter: TypeAlias = int | str
"""The index of a positional argument, or the name of a keyword argument."""


def split_references(
    args: tuple[Any, ...], kwargs: dict[str, Any], reference_type: type
) -> tuple[tuple[Any, ...], dict[str, Any], dict[Parameter, object]]:
    """Return the arguments with `None` in place of each top-level reference, and the references by parameter."""
    given: list[tuple[Parameter, object]] = [*enumerate(args), *kwargs.items()]
    references = {parameter: value for parameter, value in given if type(value) is reference_type}
    if references:
        args, kwargs = _fill((args, kwargs), dict.fromkeys(references))
    return args, kwargs, references


def with_values(payload: Payload, parameters: Iterable[Parameter], values: Iterable[object]) -> Payload:
    """Return a payload like the given one, but with `values` as the arguments for `parameters`.

    The payload must be that of a tuple which ends in `args, kwargs`. Like `encode`, this copies no large buffer.
    """
    filled = _MarkedFilled if is_marked(payload) else _Filled
    return encode(filled(payload, dict(zip(parameters, values, strict=True))))


class _Filled:
    """Unpickles as the payload's tuple, with the values put in among its arguments."""

    __slots__ = ("_payload", "_values")

    def __init__(self, payload: Payload, values: Mapping[Parameter, object]) -> None:
        self._payload = payload
        self._values = values

    def __reduce__(self) -> tuple[object, ...]:
        return _fill, (Share(self._payload), self._values)


class _MarkedFilled(_Filled, Marked):
    """A `_Filled` whose inner payload contains a `scatter`. The mark tells rank 0 of a mesh so."""

    __slots__ = ()


def _fill(call: tuple[Any, ...], values: Mapping[Parameter, object]) -> tuple[Any, ...]:
    *head, args, kwargs = call
    args = tuple([values.get(index, value) for index, value in enumerate(args)])
    return *head, args, {name: values.get(name, value) for name, value in kwargs.items()}
