"""Decides whether a payload's memory can move to its reader in place of a copy, and lays buffers out in regions.

A buffer that already lies in a segment can move only if nothing else in this process can reach its memory. Reference
counting proves that, in three steps:

1. If `can_pass_on` agrees, the sender drops the result, so that only the payload should still have views of it.
2. At the payload's last send, `_reclaim` replaces those views with slices of the segment's own mapping.
3. If the segment's exporter has then died, no other view exists. The buffer has a *home*, and needs no copy.

A `Detacher` brackets each send with `begin_send` and `end_send`. `hand_over` does the same within one process.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from ..._parts import parts
from ..._wire.manifests import MAX_PINNED, group_by_size
from ..._wire.payloads import Buffer, BufferPayload
from .finalisers import may_run_code
from .pools import ProcessSegmentPool
from .relays import Publication
from .segments import Claim, Segments

PICKLE = -1
"""Stands for a payload's pickle wherever the index of a buffer is expected."""
_ALIGNMENT = 64

Homes: TypeAlias = dict[int, tuple[Claim, int, int]]
"""Maps a buffer's index to its claim, start and end, for each buffer in a segment that may be given or lent."""
Extent: TypeAlias = tuple[int, int, int, Sequence[Buffer]]
"""One buffer in a region that has yet to be filled: its index, its start and end in the region, and its chunks."""


class Sharing:
    """The state that all sends of one value to read-only readers share, so that each buffer is copied at most once.

    A buffer is identified by its entry in `BufferPayload.keys`.
    """

    def __init__(self) -> None:
        self.homes: dict[Hashable, tuple[Claim, int, int]] = {}
        self.publications: dict[Hashable, Publication] = {}
        """The regions that have been published on other machines, by the Ray node and the keys of their buffers."""
        self.pinned: list[object] = []
        """Keeps the buffers' memory from being reused between one send and the next. See `begin_send`."""


def can_pass_on(value: object, payloads: Iterable[BufferPayload]) -> bool:
    """Return whether a result should be dropped before it is sent, so that its memory can move.

    That is so if one of its buffers lies in a segment, and dropping the result cannot run a finaliser.
    """
    locate = parts[Segments].locate
    for payload in payloads:
        for buffer in payload.buffers:
            if locate(buffer):
                return not may_run_code(value)
    return False


def begin_send(payload: BufferPayload, pinned: list[object]) -> Homes:
    """Count one send of a payload, and return the homes of the buffers that need no copy.

    An unshared payload has homes only at its last send. A shared payload has the homes that its first send found, and
    those that earlier sends have filled. The caller must keep `pinned` alive for as long as it reads the payload's
    buffers.
    """
    if type(sharing := payload.sharing) is not Sharing:
        payload.sends_left -= 1
        return {} if payload.sends_left else _reclaim(payload, pinned)
    if payload.sends_left:
        payload.sends_left = 0
        end_send(payload, _reclaim(payload, sharing.pinned))
    homes = {index: sharing.homes.get(payload.keys[index]) for index in range(PICKLE, len(payload.buffers))}
    return {index: home for index, home in homes.items() if home and home[0].can_lend()}


def end_send(payload: BufferPayload, homes: Homes) -> None:
    """If the payload is shared, remember its homes, so that the next reader is lent the same segments."""
    if type(sharing := payload.sharing) is Sharing:
        sharing.homes.update({payload.keys[index]: home for index, home in homes.items()})


def _reclaim(payload: BufferPayload, pinned: list[object]) -> Homes:
    """Replace a payload's views of segments with slices that hold no claim, and return the homes that this reveals.

    If the replaced views were the last ones, nothing else in this process can reach the memory.
    """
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
        # Pin both, so that the memory is neither filled again nor passed on with another payload.
        pinned += claim, exporter
        apart = start >= ends.get(claim, 0)  # If two buffers overlapped, a write to one would show in the other.
        # The last test keeps a small slice from holding a much larger segment alive.
        if exporter is None and claim.is_exclusive() and apart and segment.capacity <= 2 * MAX_PINNED * size:
            homes[index], ends[claim] = (claim, start, start + size), start + size
    return homes


def lay_out(payload: BufferPayload, indexes: Sequence[int]) -> list[list[Extent]]:
    """Group the buffers at `indexes` into regions, by size, and return the extents of each region."""
    extents: list[Extent] = []
    for index in indexes:
        if index == PICKLE:
            extents.append((index, 0, sum(map(len, payload.chunks)), payload.chunks))
        else:
            extents.append((index, 0, len(buffer := payload.buffers[index]), (buffer,)))
    if len(extents) == 1:
        return [extents]
    return [
        _one_after_another([extents[member] for member in group]) for group in group_by_size([s[2] for s in extents])
    ]


def _one_after_another(extents: list[Extent]) -> list[Extent]:
    """Give the extents consecutive, aligned offsets."""
    placed, end = [], 0
    for index, _, size, chunks in extents:
        start = end + -end % _ALIGNMENT
        placed.append((index, start, end := start + size, chunks))
    return placed


def fill(claim: Claim, region: list[Extent], homes: Homes) -> None:
    """Copy a region's buffers into a claimed segment, and record that segment in `homes` as their home."""
    for index, start, end, chunks in region:
        at = start
        for chunk in chunks:
            claim.segment.write(at, chunk)
            at += len(chunk)
        homes[index] = claim, start, end


def hand_over(payload: BufferPayload, *, to_send: bool = False) -> BufferPayload:
    """Return a payload that stays in this process, and that is independent of the value which was encoded.

    By default the new payload is for a reader on the sender's own loop. Buffers with a home move or are lent, and the
    others are copied. With `to_send`, the copies are made in shared memory if possible, so that a later send can pass
    them on without copying again.
    """
    pinned: list[object] = []
    homes, indexes = begin_send(payload, pinned), range(len(payload.buffers))
    if payload.sharing or to_send:
        for region in lay_out(payload, [index for index in indexes if index not in homes]):
            if claim := parts[ProcessSegmentPool].take(region[-1][2]):
                fill(claim, region, homes)
        end_send(payload, homes)
    claims = {claim for index, (claim, _, _) in homes.items() if index != PICKLE}
    views = {claim: (Claim(claim.segment, claim.lend()) if payload.sharing else claim).view() for claim in claims}
    buffers: list[Buffer] = [
        views[home[0]][home[1] : home[2]] if (home := homes.get(index)) else bytearray(payload.buffers[index])
        for index in indexes
    ]
    return BufferPayload([b"".join(payload.chunks)], buffers, payload.refs)
