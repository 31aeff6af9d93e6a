"""From a node's result, or a graph's inputs, to the payload of each edge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._codec.failures import unsendable
from .._codec.payloads import BufferPayload, ByReference, Payload, Unpicklable
from .._codec.values import encode
from .._graph.placeholders import selector
from .._graph.plans import CALLER, Carries, Edge
from .._transport.copying import address_of
from .._transport.ownership import Sharing, can_pass_on

Pack: TypeAlias = Callable[[Any], list[Payload]]


def packer(edges: Sequence[Edge], what: str, by_reference_in: int | None = None) -> Pack:
    """Return a function from a value to each edge's payload. Readers at the site `by_reference_in` get no copy."""
    steps = [(selector(edge.parts), edge.target_site == by_reference_in and bool(edge.parts)) for edge in edges]
    is_result = any(edge.source != CALLER for edge in edges)  # a caller still has its arguments
    if len(steps) == 1 and not steps[0][1]:
        return _packer_for_one(steps[0][0], what, is_result)
    readers = [index for index, edge in enumerate(edges) if edge.readonly]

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
                    if edges[len(payloads)].carries is not Carries.HOLD:
                        raise unsendable(what, error) from error
                    payloads.append(ByReference(Unpicklable(part, str(unsendable(what, error)))))
                    continue
                encoded[id(part)] = part, payload
                large = large or type(payload) is BufferPayload
                payloads.append(payload)
        if large and len(readers) > 1:
            _share(payloads, readers)
        if large and is_result:
            _count_sends(value, [payload for payload in payloads if type(payload) is BufferPayload])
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
            _count_sends(value, [payload])
        return [payload]

    return pack


def _share(payloads: list[Payload], readers: Sequence[int]) -> None:
    """Give new payloads to those of the read-only readers that have some memory in common with another."""
    large = {index: payload for index in readers if type(payload := payloads[index]) is BufferPayload}
    keys = {
        payload: [*[(address_of(buffer), len(buffer)) for buffer in payload.buffers], id(payload)]
        for payload in set(large.values())
    }
    uses = Counter(key for payload in large.values() for key in set(keys[payload]))
    sharing, shared = Sharing(), {}
    for payload, its_keys in keys.items():
        if any(uses[key] > 1 for key in its_keys):
            copy = shared[payload] = BufferPayload(payload.chunks, payload.buffers, payload.refs)
            copy.sharing, copy.keys = sharing, its_keys
    for index, payload in large.items():
        payloads[index] = shared.get(payload, payload)


def _count_sends(result: object, payloads: Sequence[BufferPayload]) -> None:
    """Tell each payload how often it is to be sent, if its memory may move. Otherwise have it keep the result alive."""
    moves = can_pass_on(result, payloads)
    for payload in payloads:
        if moves:
            payload.sends_left += 1
        else:
            payload.source = result
