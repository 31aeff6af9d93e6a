"""`packer`, which makes the function that encodes a node's result, or a graph's inputs, for each outgoing edge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._plan.placeholders import selector
from .._plan.plan import CALLER, FOR_LATER, Carries, Edge
from .._transport.shm.ownership import Sharing, can_pass_on
from .._transport.shm.parallel_copy import address_of
from .._wire.failures import unsendable
from .._wire.payloads import NO_COPY, BufferPayload, ByReference, Payload, Unpicklable, digest_of
from .._wire.values import encode

Pack: TypeAlias = Callable[[Any], list[Payload]]
"""Takes a value, and returns one payload for each edge."""


def packer(edges: Sequence[Edge], what: str, by_reference_in: int | None = None) -> Pack:
    """Return a function that selects each edge's part of a value, and encodes each distinct part once.

    `what` names the value in the error that is raised if it cannot be pickled. Readers in the partition
    `by_reference_in` get the object itself, and not a copy.
    """
    selections = [
        (selector(edge.parts), edge.target_partition == by_reference_in and bool(edge.parts)) for edge in edges
    ]
    digests = [index for index, edge in enumerate(edges) if edge.carries is Carries.DIGEST]
    # Only a result's memory can be handed over to a reader, since a caller still has its arguments.
    is_result = any(edge.source != CALLER for edge in edges)
    if len(selections) == 1 and not selections[0][1]:
        return _packer_for_one(selections[0][0], what, is_result)
    readers = [index for index, edge in enumerate(edges) if edge.readonly]

    def pack(value: Any) -> list[Payload]:
        payloads: list[Payload] = []
        encoded: dict[int, tuple[object, Payload]] = {}
        large = False
        for select, by_reference in selections:
            part = value if select is None else select(value)
            if by_reference:
                payloads.append(ByReference(part))
            elif known := encoded.get(id(part)):
                payloads.append(known[1])
            else:
                try:
                    payload = encode(part)
                except Exception as error:
                    if (carries := edges[len(payloads)].carries) not in FOR_LATER:
                        raise unsendable(what, error) from error
                    # This edge has no reader yet, and a later one may select a part that does pickle.
                    stand_in = ByReference(Unpicklable(part, str(unsendable(what, error))))
                    payloads.append(stand_in if carries is Carries.HOLD else NO_COPY)
                    continue
                encoded[id(part)] = part, payload
                large = large or type(payload) is BufferPayload
                payloads.append(payload)
        for index in digests:
            if payloads[index] is not NO_COPY:
                payloads[index] = digest_of(payloads[index])
        if large and len(readers) > 1:
            _share(payloads, readers)
        if large and is_result:
            _count_sends(value, [payload for payload in payloads if type(payload) is BufferPayload])
        return payloads

    return pack


def _packer_for_one(select: Callable[[Any], Any] | None, what: str, is_result: bool) -> Pack:
    """The fast path of `packer`, for a single edge that gets a copy."""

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
    """Let read-only readers share one copy of the buffers that they have in common.

    Their entries in `payloads` are replaced by new payloads that are marked for sharing.
    """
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
    """Prepare a result's large payloads for sending.

    If their memory can be handed over to a reader, count each payload's sends, so that the last can do that. Otherwise
    make each payload keep the result alive.
    """
    moves = can_pass_on(result, payloads)
    for payload in payloads:
        if moves:
            payload.sends_left += 1
        else:
            payload.source = result
