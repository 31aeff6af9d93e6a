"""`Segment`, a block of shared memory, `Claim`, a hold on one, and `Segments`, the process's table of segments.

A process that holds a value in a segment has a claim on one of the segment's shares. The sole share lets its holder
write to the memory and pass the segment on. Alternatively, several read-only readers hold one share each.

A share is one byte in the *trailer*, a page that follows the segment's data. The holder clears the byte when its last
view is dropped, and the segment's creator reads the byte when it next needs a segment. A message in place of the byte
would wake the creator for nothing.

The trailer holds, in order: the 256 shares, a flag for "retired", a flag for "has had readers", and, at its very end, a
token.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import errno
import mmap
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic

from ..._parts import ProcessPart
from ..._weak import WeakTable
from ..._wire.payloads import Buffer
from . import mappings
from .mappings import Descriptor, Mapping, reraise_interrupt
from .parallel_copy import SLICE_BYTES, copy_into

_TRAILER = mmap.PAGESIZE
_TOKEN_SIZE = 16
"""The size of the random token by which a process recognises a segment that reaches it again over another link."""
SOLE = 0
"""The index of the sole share. The shares of read-only readers come after it."""
_SHARES = 256
_RETIRED, _HAD_READERS = _SHARES, _SHARES + 1
_NO_SHARES = bytes(_SHARES)

_ALWAYS_FORKED = -1
"""A value for `Claim._forks` that equals no count of forks, so that the claim counts as held during a fork."""

_MAX_DESCRIPTORS = 64
"""How many segments keep their file descriptors open in one process."""
_CALM_SECONDS = 1.0
"""Descriptors count as scarce while the last segment to lose its descriptor was in use this recently."""


class Fork(enum.Enum):
    """The state of a fork that is in progress. See `forks.py`."""

    UNPREPARED = enum.auto()
    """Some views may still be of shared mappings."""
    PREPARED = enum.auto()
    """Every view has been made copy-on-write."""
    EXEC = enum.auto()
    """The child will start another program without running any of the user's code, so views need no preparation."""


class Segment:
    """This process's mapping of one segment. `memory` is the data, and `flags` is the trailer."""

    def __init__(self, table: Segments, descriptor: Descriptor, capacity: int) -> None:
        self.table = table
        self.capacity = capacity
        self.mapping = Mapping(descriptor, capacity + _TRAILER)
        whole = memoryview(self.mapping.exporter()).cast("B")
        self.memory, self.flags = whole[:capacity], whole[capacity:]
        self.descriptor: Descriptor | None = descriptor
        """The file descriptor, which is needed to send the segment to another process or to map it for a reader."""
        self.exporter: weakref.ref[object] | None = None
        """A weak reference to the object behind the sole holder's views, which dies with the last of those views."""
        self.private: list[Mapping] = []
        """Copy-on-write mappings that readers have finished with and did not write to, kept for the next reader."""
        self.used_at = monotonic()
        self._spare: Mapping | None = None
        """An untouched copy-on-write mapping, for `make_private` to use after the descriptor has been closed."""
        table.mapped[id(self)] = self

    def close_descriptor(self) -> None:
        """Drop the file descriptor, after creating the spare mapping that a later fork may need."""
        if self._spare is None and not self.mapping.is_overlaid and (descriptor := self.descriptor):
            self._spare = Mapping(descriptor, self.capacity, private=True)
        self.descriptor = None

    def make_private(self) -> None:
        """Make this process's views copy-on-write, without changing their addresses. The trailer stays shared.

        Afterwards the views still read unwritten pages from the file, and the file lacks the pages that they write. So
        the segment must not be filled again or passed on.
        """
        with self.table.fork_lock:
            if self.mapping.is_overlaid:
                return
            if descriptor := self.descriptor:
                private: Mapping | None = Mapping(descriptor, self.capacity, private=True)
            else:
                private, self._spare = self._spare, None
            if private is None:
                raise OSError(errno.ENOMEM, "cannot map a shared memory segment privately")
            self.mapping.overlay(private)

    def write(self, at: int, chunk: Buffer) -> None:
        """Copy bytes into the segment at an offset, on several threads if there are very many."""
        if len(chunk) < 2 * SLICE_BYTES:
            self.memory[at : at + len(chunk)] = chunk
        else:
            try:
                copy_into(self.memory[at : at + len(chunk)], chunk)
            except BaseException:
                self.retire()  # Other threads may still be writing to the segment.
                raise

    def is_free(self) -> bool:
        """Return whether no process has a claim on the segment."""
        # Read the sole share first. Readers' shares are given out only while the sole share is held, so none can appear
        # once it is clear.
        flags = self.flags
        return not flags[SOLE] and (not flags[_HAD_READERS] or flags[:_SHARES].tobytes() == _NO_SHARES)

    def retire(self) -> None:
        """Tell every process that the segment will never be filled again. Existing claims stay valid."""
        self.flags[_RETIRED] = 1

    def is_retired(self) -> bool:
        return self.flags[_RETIRED] == 1


class Claim:
    """This process's hold on one share of a segment. Dropping the claim gives the share back."""

    held = False
    """Whether this object must still give the share back. It is false after `give`, or if `__init__` did not finish."""
    sender: int | None = None
    """The id of the thread that has begun to send the segment's memory, or 0 if several threads have."""

    def __init__(self, segment: Segment, share: int) -> None:
        self.segment = segment
        self.share = self._last_given = share
        self._forks = segment.table.forks
        segment.used_at = monotonic()
        self._mapped = segment.table.claimed[id(self)] = [segment.mapping]
        self.held = True

    def view(self) -> memoryview:
        """Return a writable view of the segment's data.

        The claim lives as long as this view, or any that derives from it. The sole holder's view is of the shared
        mapping, and a reader's view is copy-on-write.
        """
        segment = self.segment
        if self.share != SOLE:
            return self._private_view()
        if segment.descriptor is None:
            # Called for its effect: a segment without a descriptor may be retired, so that its pool replaces it.
            segment.table.descriptor_of(segment)
        exporter = segment.mapping.exporter(self)
        segment.exporter, self.sender = weakref.ref(exporter), None
        if segment.table.forking:  # Another thread is about to fork, and may have missed this view.
            self.make_private()
        return memoryview(exporter).cast("B")

    def make_private(self) -> None:
        """Make the sole holder's views copy-on-write before a fork. The share will then never be given back."""
        self._forks = _ALWAYS_FORKED
        self.segment.make_private()

    def _private_view(self) -> memoryview:
        """Return a reader's view, from a recycled or a new copy-on-write mapping, or failing that from a plain copy."""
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

    def is_exclusive(self) -> bool:
        """Return whether this thread alone is sending the memory, and the process has not forked during the claim.

        Otherwise another thread or a forked child may be reading the memory, even though no view of it is left here.
        """
        table = self.segment.table
        return self.sender == threading.get_ident() and not table.forking and self._forks == table.forks

    def give(self) -> int:
        """Give up the share without clearing it, and return its index, so that the receiver can claim it."""
        self.held = False
        del self.segment.table.claimed[id(self)]
        return self.share

    def can_lend(self) -> bool:
        """Return whether there is a share left for another reader."""
        return self._last_given + 1 < _SHARES

    def lend(self) -> int:
        """Mark a new reader's share as held, and return its index, so that the reader can claim it."""
        self._last_given += 1
        self.segment.flags[_HAD_READERS] = self.segment.flags[self._last_given] = 1
        return self._last_given

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.held:
            return
        segment = self.segment
        table = segment.table
        # After a fork, neither the parent nor the child knows whether the other still reads the file.
        if table.forking or self._forks != table.forks:
            segment.retire()
        else:
            segment.flags[self.share] = 0
        del table.claimed[id(self)]
        # Recycle a reader's mappings. A new mapping takes a page fault for each 64 KiB, which costs ten times as much
        # as checking that an old mapping is unwritten.
        if self.share != SOLE and not is_exiting():
            segment.private += [mapping for mapping in self._mapped[1:] if mapping.is_unwritten()]


class Segments(ProcessPart):
    """The table of the segments that this process maps.

    Only the most recently used segments keep their file descriptors, so a program that keeps many values does not run
    out of descriptors.
    """

    def __init__(self) -> None:
        self.forks = 0
        """How many times this process has forked, and so given a child its mappings."""
        self.forking: dict[int, Fork] = {}
        """The forks that are in progress, by the id of the forking thread."""
        self.fork_lock = threading.RLock()
        self.mapped: WeakTable[int, Segment] = WeakTable()
        self.claimed: dict[int, list[Mapping]] = {}
        """The mappings that each claim's `__del__` uses, by the claim's `id`.

        They are kept reachable from here. If they were garbage in the same reference cycle as the claim, the collector
        would unmap them before `__del__` ran.
        """
        self._by_token: WeakTable[bytes, Segment] = WeakTable()
        self._open: dict[weakref.ref[Segment], tuple[int, int]] = {}
        """The segments that still have their descriptors, with the start and end address of each."""
        self._scarce_at = 0.0
        """The `used_at` of the segment that most recently lost its descriptor."""

    def make(self, capacity: int) -> Segment:
        """Create and map a new segment."""
        descriptor = mappings.anonymous_file(capacity + _TRAILER)
        os.pwrite(descriptor.number, secrets.token_bytes(_TOKEN_SIZE), capacity + _TRAILER - _TOKEN_SIZE)
        return self.adopt(descriptor)

    def adopt(self, descriptor: Descriptor) -> Segment:
        """Return the segment that a descriptor refers to, and map it unless this process already has."""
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
        """Close the descriptor of the least recently used segment."""
        segments = [segment for reference in list(self._open) if (segment := reference())]
        if oldest := min(segments, key=lambda segment: segment.used_at, default=None):
            oldest.close_descriptor()
            self._scarce_at = oldest.used_at
            self._open.pop(weakref.ref(oldest), None)

    def descriptor_of(self, segment: Segment) -> Descriptor | None:
        """Return a segment's descriptor, or `None` if the descriptor has been closed.

        In that case also retire the segment, so that its pool replaces it. The segment is not retired while descriptors
        are scarce, because the replacement would only take the descriptor of another segment in use.
        """
        descriptor = segment.descriptor
        if descriptor is None and monotonic() - self._scarce_at > _CALM_SECONDS:
            segment.retire()
        return descriptor

    def viewed(self) -> list[Claim]:
        """Return the sole claims that have views in this process."""
        exporters = [segment.exporter() for segment in self.mapped.snapshot() if segment.exporter]
        return [claim for exporter in exporters if (claim := getattr(exporter, "holder", None))]

    def locate(self, buffer: Buffer) -> tuple[Claim, int] | None:
        """Return the sole claim on the segment that a buffer lies in, and the buffer's offset in that segment.

        Returns `None` unless the buffer is writable, and lies in a segment that still has its descriptor.
        """
        if type(buffer) is not memoryview or buffer.readonly or getattr(buffer.obj, "base", True) is None:
            return None  # An array whose `base` is `None` owns its memory, and so is not in a segment.
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        for reference, (start, end) in self._open.copy().items():
            if start <= address < end:
                segment = reference()
                claim = getattr(segment and segment.exporter and segment.exporter(), "holder", None)
                return None if claim is None else (claim, address - start)
        return None
