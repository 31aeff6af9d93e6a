"""Manifests, which describe the large buffers and the references that travel beside a message.

The buffers are grouped into *regions*. A region is a segment of shared memory if both ends can use one, and is
otherwise sent on the socket as a blob. The receiver delivers the message only when it has all of the regions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

MAX_PINNED = 16
"""The largest size of a region, as a multiple of its smallest buffer. Keeping one buffer pins its whole region."""

SENT = 0
"""The region is a blob, which is sent before its message."""
LENT = 1
"""The region is a shared-memory segment. The two numbers are the segment's name and the receiver's share of it."""
PUBLISHED = 2
"""The region is a blob that the receiver is to share with other readers on its machine.

The second number is the token by which those readers look for the region.
"""
NEARBY = 3
"""Another process on the receiver's machine has the region. The two numbers are that process's id and the token."""

Region: TypeAlias = tuple[int, int, int, int, int]
"""A region's name, its size (0 if it is `LENT`), one of the four constants above, and that constant's two numbers."""
Place: TypeAlias = tuple[int, int, int]
"""Where a buffer is: the name of its region, and its start and end offsets in the region."""
Field: TypeAlias = tuple[int, bytes | None, list[Place], int]
"""A payload that was taken out of a message.

It consists of the index of the message's field, the pickle (or `None` if the pickle travels as the first buffer), the
places of the buffers, and the number of references.
"""


class Manifest(NamedTuple):
    """A message whose large payloads have been taken out, with what the receiver needs to put them back."""

    fields: list[object]
    """The message's fields, with `None` in place of each payload that was taken out."""
    payloads: list[Field]
    regions: list[Region]
    ticket: int | None
    """Identifies the message's references, which the backend carries separately. It is `None` if there are none."""


def group_by_size(sizes: Sequence[int]) -> list[list[int]]:
    """Group buffers of these sizes into regions that respect `MAX_PINNED`. Return the indexes in each region."""
    groups: list[list[int]] = []
    space = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        if sizes[index] > space:
            groups.append([])
            space = MAX_PINNED * sizes[index]
        groups[-1].append(index)
        space -= sizes[index]
    return groups
