"""From a node's result, or a graph's inputs, to the payload of each edge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._codec.failures import unsendable
from .._codec.payloads import BufferPayload, ByReference, Payload
from .._codec.values import encode
from .._graph.placeholders import selector
from .._graph.plans import CALLER, Edge

Pack: TypeAlias = Callable[[Any], list[Payload]]


def packer(edges: Sequence[Edge], what: str, by_reference_in: int | None = None) -> Pack:
    """Return a function from a value to each edge's payload. Readers at the site `by_reference_in` get no copy."""
    steps = [(selector(edge.parts), edge.target_site == by_reference_in and bool(edge.parts)) for edge in edges]
    is_result = any(edge.source != CALLER for edge in edges)  # a caller still has its arguments
    if len(steps) == 1 and not steps[0][1]:
        return _packer_for_one(steps[0][0], what, is_result)
    readonly = [edge.readonly for edge in edges]

    def pack(value: Any) -> list[Payload]:
        payloads: list[Payload] = []
        encoded: dict[int, tuple[object, Payload]] = {}
        large = False
        for select, by_reference in steps:
            part = value if select is None else select(value)
            if by_reference:
                payloads.append(ByReference(part))
            elif known := encoded.get(id(part)):
                payloads.append(known[1])
            else:
                try:
                    payload = encode(part)
                except Exception as error:
                    raise unsendable(what, error) from error
                encoded[id(part)] = part, payload
                large = large or type(payload) is BufferPayload
                payloads.append(payload)
        if large:
            _count_sends(payloads, readonly, is_result)
        return payloads

    return pack


def _packer_for_one(select: Callable[[Any], Any] | None, what: str, is_result: bool) -> Pack:
    def pack(value: Any) -> list[Payload]:
        part = value if select is None else select(value)
        try:
            payload = encode(part)
        except Exception as error:
            raise unsendable(what, error) from error
        if type(payload) is BufferPayload and is_result:
            payload.sends_left = 1
        return [payload]

    return pack


def _count_sends(payloads: list[Payload], readonly: Sequence[bool], is_result: bool) -> None:
    """Give the readers that can share a value one payload for it, and tell each payload how often it is to be sent."""
    sharers = Counter(id(payload) for payload, shares in zip(payloads, readonly, strict=True) if shares)
    shared: dict[BufferPayload, BufferPayload] = {}
    for index, payload in enumerate(payloads):
        if type(payload) is not BufferPayload:
            continue
        if readonly[index] and sharers[id(payload)] > 1:
            if payload not in shared:
                shared[payload] = BufferPayload(payload.chunks, payload.buffers, payload.refs)
            payload = payloads[index] = shared[payload]
            payload.readonly = True
        payload.sends_left += is_result
