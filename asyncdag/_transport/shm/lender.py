"""`Lender` and `Borrower`, the two ends' tables of the segments that are in use on one link.

The lender gives each segment a *name*, a number that is valid on this link only, and sends the name and the file
descriptor once. Later messages carry just the name. Descriptors travel on the link's side socket, because a plain read
of the main socket would discard them.
"""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable
from time import monotonic

from ..._parts import parts
from . import mappings
from .mappings import Descriptor, reraise_interrupt
from .pools import IDLE_SECONDS, SegmentPool
from .segments import Segment, Segments

_NAME_SIZE = 8


class Lender:
    """The segments that this end has sent to the peer: those from its own pool, and those that it has passed on."""

    def __init__(self, side: socket.socket, tell_to_forget: Callable[[int], None]) -> None:
        """`tell_to_forget` sends the peer a `FORGET` frame for the segment with a given name."""
        self.pool = SegmentPool(self._forget)
        self._side = side
        self._tell_to_forget = tell_to_forget
        self._new_names = itertools.count(1)
        self.names: dict[Segment, int] = {}
        self._retired: dict[Segment, float] = {}
        """When each retired segment that still has claims was first seen to be retired."""

    def name_of(self, segment: Segment) -> int | None:
        """Return a segment's name on this link, sending its descriptor first if the peer does not have it.

        Returns `None` if the descriptor has been closed or cannot be sent.
        """
        if segment in self.names:
            return self.names[segment]
        if (descriptor := parts[Segments].descriptor_of(segment)) is None:
            return None
        name = next(self._new_names)
        try:
            socket.send_fds(self._side, [name.to_bytes(_NAME_SIZE)], [descriptor.number])
        except OSError as error:
            reraise_interrupt(error)
            return None
        self.names[segment] = name
        return name

    def contents(self, name: int, size: int) -> bytes:
        """Return the first `size` bytes of a segment that the peer could not map, or `b""` if the name is unknown.

        The peer will never clear its share, so the segment is retired.
        """
        for segment, known in list(self.names.items()):
            if known == name:
                segment.retire()
                return bytes(segment.memory[:size])
        return b""

    def shrink(self) -> None:
        """Have both ends forget the segments that are idle or retired."""
        self.pool.shrink()
        now = monotonic()
        for segment in list(self.names):
            if segment.is_retired():
                # Keep a claimed segment a little longer. It may be in a message whose receiver cannot map it, and has
                # yet to ask for the bytes.
                stale = segment.is_free() or now - self._retired.setdefault(segment, now) > IDLE_SECONDS
            else:
                stale = now - segment.used_at > 2 * IDLE_SECONDS and segment.is_free()
            if stale:
                self._forget(segment)

    def _forget(self, segment: Segment) -> None:
        self._retired.pop(segment, None)
        if name := self.names.pop(segment, None):
            self._tell_to_forget(name)

    def close(self) -> None:
        """Retire every segment that still has claims, and close the pool.

        A segment's creator must not wait for those claims: the message may have been lost with the link, or the holder
        may have died.
        """
        for segment in list(self.names):
            if not segment.is_free():
                segment.retire()
        self.names.clear()
        self._retired.clear()
        self.pool.close()


class Borrower:
    """The segments that the peer has sent to this end, by name."""

    def __init__(self, side: socket.socket) -> None:
        self._side = side
        self._mapped: dict[int, Segment] = {}
        self._latest = 0
        """The last name that was read from the side socket. Names arrive in increasing order."""

    def find(self, name: int) -> Segment | None:
        """Return the segment with a name, first reading any descriptors that wait on the side socket, up to its own.

        Returns `None` if this process had no descriptor or mapping to spare for the segment.
        """
        while self._latest < name:
            try:
                label, numbers = mappings.receive_descriptor(self._side, _NAME_SIZE)
            except BlockingIOError:
                break
            self._latest = int.from_bytes(label)
            try:
                for descriptor in map(Descriptor, numbers):
                    self._mapped[self._latest] = parts[Segments].adopt(descriptor)
            except OSError as error:
                reraise_interrupt(error)
        return self._mapped.get(name)

    def forget(self, name: int) -> None:
        # If the sender was interrupted, the descriptor may still be waiting on the side socket. `find` reads it.
        if self.find(name):
            del self._mapped[name]

    def close(self) -> None:
        self._mapped.clear()
