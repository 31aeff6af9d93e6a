"""The segments that the two ends of a link both map, and their names on that link.

A segment's descriptor travels once, with its name, on a socket of its own: a plain read of the link would discard it.
"""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable
from time import monotonic

from .._parts import parts
from .mappings import Descriptor, reraise_interrupt
from .pools import IDLE_SECONDS, Pool
from .segments import Segment, Segments

_NAME_SIZE = 8


class Lender:
    """Those that this end has shown to the other: from its own pool, or ones that it has passed on."""

    def __init__(self, side: socket.socket, tell_to_forget: Callable[[int], None]) -> None:
        self.pool = Pool(self._forget)
        self._side = side
        self._tell_to_forget = tell_to_forget
        self._new_names = itertools.count(1)
        self.names: dict[Segment, int] = {}
        self._retired: dict[Segment, float] = {}
        """When each was first seen to be retired."""

    def name_of(self, segment: Segment) -> int | None:
        """Return the name by which the other end knows a segment, or `None` if it cannot be shown it."""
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
        """Return what was lent in a segment that the other end could not map, and so will never give back."""
        for segment, known in list(self.names.items()):
            if known == name:
                segment.retire()
                return bytes(segment.memory[:size])
        return b""

    def shrink(self) -> None:
        """Have both ends let go of the segments that are idle, or that will not be filled again."""
        self.pool.shrink()
        now = monotonic()
        for segment in list(self.names):
            if segment.is_retired():
                # One that is held may be in a message, whose receiver has yet to say that it cannot map it.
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
        """Their makers must not wait for what is held: it may have been lost with the link, or its holder died."""
        for segment in list(self.names):
            if not segment.is_free():
                segment.retire()
        self.names.clear()
        self._retired.clear()
        self.pool.close()


class Borrower:
    """Those that the other end has shown to this one."""

    def __init__(self, side: socket.socket) -> None:
        self._side = side
        self._mapped: dict[int, Segment] = {}
        self._latest = 0

    def find(self, name: int) -> Segment | None:
        """Return a segment, or `None` if this process had no descriptor or mapping left for it."""
        while self._latest < name:
            try:
                label, numbers, _, _ = socket.recv_fds(self._side, _NAME_SIZE, 1)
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
        if self.find(name):  # its descriptor is still waiting if its sender was interrupted
            del self._mapped[name]

    def close(self) -> None:
        self._mapped.clear()
