"""Where a payload's buffers lie, and whether their memory can be passed on in place of a copy."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from .._codec.payloads import Buffer, BufferPayload
from .._parts import parts
from .._protocol.manifests import MAX_PINNED, group_by_size
from .finalisers import may_run_code
from .pools import ProcessPool
from .relays import Delivery
from .segments import Claim, Segments

PICKLE = -1
"""Stands for a payload's pickle, in place of the index of a buffer."""
_ALIGNMENT = 64

Homes: TypeAlias = dict[int, tuple[Claim, int, int]]
"""For each buffer that is in a segment which this process may hand over or lend: where it starts and ends there."""
Span: TypeAlias = tuple[int, int, int, Sequence[Buffer]]
"""A buffer in a region that has yet to be filled: its index, its start, its end and its pieces."""


class Sharing:
    """What the sends of a value to its read-only readers have in common. Buffers are known by their `keys`."""

    def __init__(self) -> None:
        self.homes: dict[Hashable, tuple[Claim, int, int]] = {}
        self.deliveries: dict[Hashable, Delivery] = {}
        """The regions that have been sent to other machines."""
        self.pinned: list[object] = []


def can_pass_on(value: object, payloads: Iterable[BufferPayload]) -> bool:
    """Return whether a result should be dropped before it is sent, so that its memory may move."""
    locate = parts[Segments].locate
    for payload in payloads:
        for buffer in payload.buffers:
            if locate(buffer):
                return not may_run_code(value)
    return False


def begin_send(payload: BufferPayload, pinned: list[object]) -> Homes:
    """Count one send of a payload, and return its homes. `pinned` must be kept for as long as its buffers are read."""
    if type(sharing := payload.sharing) is not Sharing:
        payload.sends_left -= 1
        return {} if payload.sends_left else _reclaim(payload, pinned)
    if payload.sends_left:
        payload.sends_left = 0
        end_send(payload, _reclaim(payload, sharing.pinned))
    homes = {index: sharing.homes.get(payload.keys[index]) for index in range(PICKLE, len(payload.buffers))}
    return {index: home for index, home in homes.items() if home and home[0].can_lend()}


def end_send(payload: BufferPayload, homes: Homes) -> None:
    if type(sharing := payload.sharing) is Sharing:
        sharing.homes.update({payload.keys[index]: home for index, home in homes.items()})


def _reclaim(payload: BufferPayload, pinned: list[object]) -> Homes:
    """Swap the payload's views for the bare memory. If those were the last views, that memory is ours alone."""
    located = []
    for index, place in enumerate(map(parts[Segments].locate, payload.buffers)):
        if place is not None:
            located.append((place[1], index, place[0]))
    homes: Homes = {}
    if not located:
        return homes
    buffers, thread = list(payload.buffers), threading.get_ident()
    for start, index, claim in located:
        claim.sender = thread if claim.sender in (None, thread) else 0
        buffers[index] = claim.segment.memory[start : start + len(buffers[index])]
    payload.buffers = buffers
    ends: dict[Claim, int] = {}
    for start, index, claim in sorted(located):
        segment, size = claim.segment, len(buffers[index])
        exporter = segment.exporter and segment.exporter()
        pinned += claim, exporter  # so that this memory is neither filled again, nor passed on with another payload
        apart = start >= ends.get(claim, 0)  # or a write to one would show in another
        if exporter is None and claim.is_private() and apart and segment.capacity <= 2 * MAX_PINNED * size:
            homes[index], ends[claim] = (claim, start, start + size), start + size
    return homes


def lay_out(payload: BufferPayload, indexes: Sequence[int]) -> list[list[Span]]:
    """Gather some of a payload's buffers into regions."""
    spans: list[Span] = []
    for index in indexes:
        if index == PICKLE:
            spans.append((index, 0, sum(map(len, payload.chunks)), payload.chunks))
        else:
            spans.append((index, 0, len(buffer := payload.buffers[index]), (buffer,)))
    if len(spans) == 1:
        return [spans]
    return [_one_after_another([spans[member] for member in group]) for group in group_by_size([s[2] for s in spans])]


def _one_after_another(spans: list[Span]) -> list[Span]:
    placed, end = [], 0
    for index, _, size, pieces in spans:
        start = end + -end % _ALIGNMENT
        placed.append((index, start, end := start + size, pieces))
    return placed


def fill(claim: Claim, region: list[Span], homes: Homes) -> None:
    """Copy some buffers into a segment, which becomes their home."""
    for index, start, end, pieces in region:
        at = start
        for piece in pieces:
            claim.segment.write(at, piece)
            at += len(piece)
        homes[index] = claim, start, end


def hand_over(payload: BufferPayload, *, to_send: bool = False) -> BufferPayload:
    """Return a payload for a reader on the sender's own loop, or else one in memory that a later send can pass on."""
    pinned: list[object] = []
    homes, indexes = begin_send(payload, pinned), range(len(payload.buffers))
    if payload.sharing or to_send:
        for region in lay_out(payload, [index for index in indexes if index not in homes]):
            if claim := parts[ProcessPool].take(region[-1][2]):
                fill(claim, region, homes)
        end_send(payload, homes)
    claims = {claim for index, (claim, _, _) in homes.items() if index != PICKLE}
    views = {claim: (Claim(claim.segment, claim.lend()) if payload.sharing else claim).view() for claim in claims}
    buffers: list[Buffer] = [
        views[home[0]][home[1] : home[2]] if (home := homes.get(index)) else bytearray(payload.buffers[index])
        for index in indexes
    ]
    return BufferPayload([b"".join(payload.chunks)], buffers, payload.refs)
