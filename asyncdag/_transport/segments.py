"""Segments of shared memory, and claims on them.

Whoever holds a value that lies in a segment has a claim on it: the only one, with which it may write and hand the
segment on, or else one of several readers' shares. Each is a byte after the segment's data, which its holder clears
when its last view is dropped: a message would wake the segment's maker for nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic

from .._codec.payloads import Buffer
from .._parts import ProcessPart
from .._weak import WeakTable
from . import mappings
from .copying import SLICE_BYTES, copy_into
from .mappings import Descriptor, Mapping, reraise_interrupt

_TRAILER = mmap.PAGESIZE
_TOKEN_SIZE = 16
"""The trailer ends with a random token, by which a process knows a segment that reaches it a second way."""
SOLE = 0
"""The share of a segment's only holder. Readers' shares follow it."""
_SHARES = 256
_RETIRED, _HAD_READERS = _SHARES, _SHARES + 1
_NO_SHARES = bytes(_SHARES)

_MAX_DESCRIPTORS = 64
_CALM_SECONDS = 1.0


class Segment:
    def __init__(self, table: Segments, descriptor: Descriptor, capacity: int) -> None:
        self.table = table
        self.capacity = capacity
        self.mapping = Mapping(descriptor, capacity + _TRAILER)
        whole = memoryview(self.mapping.exporter()).cast("B")
        self.memory, self.flags = whole[:capacity], whole[capacity:]
        self.descriptor: Descriptor | None = descriptor
        """It is needed to show the segment to another process, and to map it for a reader."""
        self.exporter: weakref.ref[object] | None = None
        """What the latest sole holder's views in this process derive from."""
        self.private: list[Mapping] = []
        """Those that readers have finished with, and did not write to."""
        self.used_at = monotonic()

    def write(self, at: int, piece: Buffer) -> None:
        if len(piece) < 2 * SLICE_BYTES:
            self.memory[at : at + len(piece)] = piece
        else:
            try:
                copy_into(self.memory[at : at + len(piece)], piece)
            except BaseException:
                self.retire()  # other threads may still be writing
                raise

    def is_free(self) -> bool:
        # In this order: readers' shares are given out only while the sole one is held.
        flags = self.flags
        return not flags[SOLE] and (not flags[_HAD_READERS] or flags[:_SHARES].tobytes() == _NO_SHARES)

    def retire(self) -> None:
        """Tell every process that it will not be filled again. Its holders keep what they have."""
        self.flags[_RETIRED] = 1

    def is_retired(self) -> bool:
        return self.flags[_RETIRED] == 1


class Claim:
    """This process's hold on a share of a segment. Dropping it gives that share back."""

    held = False
    sender: int | None = None
    """The thread that has begun to send its memory, or 0 if several have."""

    def __init__(self, segment: Segment, share: int) -> None:
        self.segment = segment
        self.share = self._last_given = share
        self._forks = segment.table.forks
        segment.used_at = monotonic()
        self._mapped = segment.table.claimed[id(self)] = [segment.mapping]
        self.held = True

    def view(self) -> memoryview:
        """Return the holder's view, which keeps the claim for as long as anything derives from it."""
        segment = self.segment
        if self.share != SOLE:
            return self._private_view()
        if segment.descriptor is None:
            segment.table.descriptor_of(segment)
        exporter = segment.mapping.exporter(self)
        segment.exporter, self.sender = weakref.ref(exporter), None
        return memoryview(exporter).cast("B")

    def _private_view(self) -> memoryview:
        segment, mapping = self.segment, None
        with contextlib.suppress(IndexError):
            mapping = segment.private.pop()
        try:
            if mapping is None and (descriptor := segment.table.descriptor_of(segment)):
                mapping = Mapping(descriptor, segment.capacity, private=True)
        except OSError as error:
            reraise_interrupt(error)
        if mapping is None:
            return memoryview(bytearray(segment.memory))
        self._mapped.append(mapping)
        return memoryview(mapping.exporter(self)).cast("B")

    def is_private(self) -> bool:
        """Return whether neither another thread nor a forked child may be reading its memory, without a view here."""
        return self.sender == threading.get_ident() and self._forks == self.segment.table.forks

    def give(self) -> int:
        """Return its share, for another to claim."""
        self.held = False
        del self.segment.table.claimed[id(self)]
        return self.share

    def can_lend(self) -> bool:
        return self._last_given + 1 < _SHARES

    def lend(self) -> int:
        """Return a new share, for a reader to claim."""
        self._last_given += 1
        self.segment.flags[_HAD_READERS] = self.segment.flags[self._last_given] = 1
        return self._last_given

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.held:
            return
        segment = self.segment
        if self._forks != segment.table.forks:  # neither process knows whether the other still has its copy
            segment.retire()
        else:
            segment.flags[self.share] = 0
        del segment.table.claimed[id(self)]
        # A new mapping takes a page fault for each 64 KiB, ten times what it takes to look at an old one.
        if self.share != SOLE and not is_exiting():
            segment.private += [mapping for mapping in self._mapped[1:] if mapping.is_unwritten()]


class Segments(ProcessPart):
    """Those that this process maps. Only the latest few keep their descriptors, so kept values use none up."""

    def __init__(self) -> None:
        self.forks = 0
        """How often this process has forked, each time giving a child its mappings."""
        self.claimed: dict[int, list[Mapping]] = {}
        """What each claim's finaliser needs. Were that garbage in the same cycle, it would be unmapped first."""
        self._by_token: WeakTable[bytes, Segment] = WeakTable()
        self._open: dict[weakref.ref[Segment], tuple[int, int]] = {}
        """Those that have their descriptors, with the addresses at which they start and end."""
        self._scarce_at = 0.0
        """When the latest segment to lose its descriptor was last used."""

    def make(self, capacity: int) -> Segment:
        descriptor = mappings.anonymous_file(capacity + _TRAILER)
        os.pwrite(descriptor.number, secrets.token_bytes(_TOKEN_SIZE), capacity + _TRAILER - _TOKEN_SIZE)
        return self.adopt(descriptor)

    def adopt(self, descriptor: Descriptor) -> Segment:
        """Map a segment, unless it is mapped already."""
        size = os.fstat(descriptor.number).st_size
        token = os.pread(descriptor.number, _TOKEN_SIZE, size - _TOKEN_SIZE)
        segment = self._by_token.get(token)
        if segment is None:
            segment = self._by_token[token] = Segment(self, descriptor, size - _TRAILER)
        elif segment.descriptor is not None:
            return segment
        if len(self._open) >= _MAX_DESCRIPTORS:
            self._close_oldest()
        start, table = segment.mapping.address, self._open
        table[weakref.ref(segment, lambda dead: table.pop(dead, None))] = start, start + segment.capacity
        segment.descriptor = descriptor
        return segment

    def _close_oldest(self) -> None:
        segments = [segment for reference in list(self._open) if (segment := reference())]
        if oldest := min(segments, key=lambda segment: segment.used_at, default=None):
            oldest.descriptor, self._scarce_at = None, oldest.used_at
            self._open.pop(weakref.ref(oldest), None)

    def descriptor_of(self, segment: Segment) -> Descriptor | None:
        """Return a segment's descriptor. If that is closed, have it replaced, unless descriptors are still scarce."""
        descriptor = segment.descriptor
        if descriptor is None and monotonic() - self._scarce_at > _CALM_SECONDS:
            segment.retire()
        return descriptor

    def locate(self, buffer: Buffer) -> tuple[Claim, int] | None:
        """Return the sole claim on the segment that a buffer lies in, and where it starts there."""
        if type(buffer) is not memoryview or buffer.readonly or getattr(buffer.obj, "base", True) is None:
            return None  # the last is an array that has memory of its own
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        for reference, (start, end) in self._open.copy().items():
            if start <= address < end:
                segment = reference()
                claim = getattr(segment and segment.exporter and segment.exporter(), "holder", None)
                return None if claim is None else (claim, address - start)
        return None
