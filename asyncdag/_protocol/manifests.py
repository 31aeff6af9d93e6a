"""How a message names the large buffers and the references that travel beside it.

Buffers are gathered into regions. A region is a segment of shared memory if both ends can have one, and else a blob on
the socket. The message is not delivered until its regions are all there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

MAX_PINNED = 16
"""A buffer that is kept keeps its whole region, so a region is at most this many times its smallest buffer."""

SENT = 0
"""The region is a blob, before its message."""
LENT = 1
"""It is a segment. The numbers are the segment's name and the receiver's share."""
PUBLISHED = 2
"""It is a blob, which other readers on the receiver's machine will look for. The second number is their token."""
NEARBY = 3
"""Another process on the receiver's machine has it. The numbers are that one's id and the token."""

Region: TypeAlias = tuple[int, int, int, int, int]
"""Its name, its size if it is a blob or nearby, how it comes, and two numbers."""
Place: TypeAlias = tuple[int, int, int]
"""Where a buffer is: the name of its region, and where it starts and ends there."""
Field: TypeAlias = tuple[int, bytes | None, list[Place], int]
"""A payload: which field, its pickle or `None` if that is its first buffer, its buffers, and how many references."""


class Manifest(NamedTuple):
    fields: list[object]
    payloads: list[Field]
    regions: list[Region]
    ticket: int | None
    """By which its references are known."""


def group_by_size(sizes: Sequence[int]) -> list[list[int]]:
    """Return the indexes of the buffers in each region."""
    groups: list[list[int]] = []
    room = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        if sizes[index] > room:
            groups.append([])
            room = MAX_PINNED * sizes[index]
        groups[-1].append(index)
        room -= sizes[index]
    return groups
