"""From a node's result, or a graph's inputs, to the payload of each edge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._codec.failures import unsendable
from .._codec.payloads import ByReference, Payload
from .._codec.values import encode
from .._graph.placeholders import selector
from .._graph.plans import Edge

_NOTHING = object()

Pack: TypeAlias = Callable[[Any], list[Payload]]


def packer(edges: Sequence[Edge], what: str, by_reference_in: int | None = None) -> Pack:
    """Return a function from a value to each edge's payload. Readers at the site `by_reference_in` get no copy."""
    steps = [(selector(edge.parts), edge.target_site == by_reference_in and bool(edge.parts)) for edge in edges]
    if len(steps) == 1 and not steps[0][1]:
        return _packer_for_one(steps[0][0], what)

    def pack(value: Any) -> list[Payload]:
        payloads: list[Payload] = []
        last: object = _NOTHING
        for select, by_reference in steps:
            part = value if select is None else select(value)
            if by_reference:
                payloads.append(ByReference(part))
                continue
            if part is not last:
                try:
                    last, payload = part, encode(part)
                except Exception as error:
                    raise unsendable(what, error) from error
            payloads.append(payload)
        return payloads

    return pack


def _packer_for_one(select: Callable[[Any], Any] | None, what: str) -> Pack:
    def pack(value: Any) -> list[Payload]:
        part = value if select is None else select(value)
        try:
            return [encode(part)]
        except Exception as error:
            raise unsendable(what, error) from error

    return pack
