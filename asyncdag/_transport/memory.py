"""Shared memory for large values between two processes of one machine.

The sender copies buffers into a segment, and lends that to the receiver until the last view of it is dropped. The
receiver then clears the segment's last byte: a message would wake the sender for nothing.

Segments are anonymous files whose descriptors are closed once they are mapped, so a kept value costs no descriptor and
a killed process leaves nothing behind. Each descriptor travels with its segment's name.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable

from .._codec.payloads import Buffer
from .._parts import ProcessPart, parts
from . import settings
from .copying import SLICE_BYTES, copy_into

_IDLE_SECONDS = 5.0
_MAX_SEGMENTS = 4096  # well under the kernel's limit on a process's mappings
_NAME_SIZE = 8
_MFD_CLOEXEC = 1
_RETURNED, _LENT, _ABANDONED = 0, 1, 2

# Python's mmap keeps a descriptor open for each mapping, and conda-forge's Pythons have no `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

AVAILABLE = hasattr(_libc, "memfd_create")


class SegmentBudget(ProcessPart):
    """The cap on all the segments that this process has made and not retired."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.bytes = self.segments = 0
        self.forks = 0
        """How often this process has forked, each time giving a child its mappings."""

    def take(self, size: int) -> bool:
        with self._lock:
            if self.bytes + size > settings.shared_memory_cap() or self.segments >= _MAX_SEGMENTS:
                return False
            self.bytes += size
            self.segments += 1
            return True

    def give(self, size: int) -> None:
        with self._lock:
            self.bytes -= size
            self.segments -= 1


def _anonymous_file() -> int:
    descriptor: int = _libc.memfd_create(b"asyncdag", _MFD_CLOEXEC)
    if descriptor == -1:
        raise OSError(ctypes.get_errno(), "cannot make a shared memory segment")
    return descriptor


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map a shared memory segment")
        self._address: int = address
        self._array = ctypes.c_char * size
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def exporter(self) -> ctypes.Array[ctypes.c_char]:
        """Return an object that every view of it keeps alive, and that keeps the mapping alive."""
        exporter = self._array.from_address(self._address)
        exporter.mapping = self  # type: ignore[attr-defined]
        return exporter


class Segment:
    def __init__(self, name: int, descriptor: int, capacity: int) -> None:
        self.name = name
        self.capacity = capacity
        self.mapping = _Mapping(descriptor, capacity + 1)
        self.memory = memoryview(self.mapping.exporter()).cast("B")
        self.used = 0
        self.freed_at = 0.0
        self._watch: weakref.ref[object] | None = None

    def view(self) -> memoryview:
        """Return the receiver's view. Dropping all that derives from it gives the segment back."""
        memory, last, budget = self.memory, self.capacity, parts[SegmentBudget]
        forks = budget.forks

        def give_back(_: object) -> None:
            # After a fork, neither process knows whether the other still has its copy.
            memory[last] = _RETURNED if forks == budget.forks else _ABANDONED

        exporter = self.mapping.exporter()
        self._watch = weakref.ref(exporter, give_back)
        return memoryview(exporter).cast("B")

    def write(self, at: int, piece: Buffer) -> None:
        if len(piece) < 2 * SLICE_BYTES:
            self.memory[at : at + len(piece)] = piece
        else:
            copy_into(self.memory[at : at + len(piece)], piece)


class Lender:
    """The segments that one end of a link has made."""

    def __init__(self, side: socket.socket, retire: Callable[[int], None]) -> None:
        self._side = side  # carries descriptors, which a plain read of the link would discard
        self._retire = retire
        self._budget = parts[SegmentBudget]
        self._all: dict[int, Segment] = {}
        self._lent: dict[int, list[Segment]] = defaultdict(list)
        self._free: dict[int, list[Segment]] = defaultdict(list)
        """Both by capacity."""
        weakref.finalize(self, _refund, self._budget, self._all).atexit = False

    def lend(self, size: int, spare_name: int) -> Segment | None:
        """Return a segment to fill, or `None` if there is no room. A new one is given the spare name."""
        # Powers of two, so that segments fit again. Pages that are never touched cost nothing.
        capacity = 1 << (size - 1).bit_length()
        free = self._free[capacity] or self._collect(capacity)
        segment = free.pop() if free else self._make(spare_name, capacity)
        if segment is not None:
            segment.memory[capacity] = _LENT
            segment.used = size
            self._lent[capacity].append(segment)
        return segment

    def _collect(self, capacity: int) -> list[Segment]:
        """Take back the segments that the receiver has let go of, and return the free ones."""
        lent, returned, now = [], [], time.monotonic()
        for segment in self._lent[capacity]:
            state = segment.memory[capacity]
            if state == _LENT:
                lent.append(segment)
            elif state == _ABANDONED:
                self._discard(segment)
            else:
                segment.freed_at = now
                returned.append(segment)
        self._lent[capacity] = lent  # first, so that an interrupt cannot leave a segment in both
        self._free[capacity] += returned
        return self._free[capacity]

    def _make(self, name: int, capacity: int) -> Segment | None:
        if not self._budget.take(capacity):
            self.shrink(0)
            if not self._budget.take(capacity):
                return None
        try:
            with open(_anonymous_file(), "rb", buffering=0) as file:
                os.ftruncate(file.fileno(), capacity + 1)
                segment = Segment(name, file.fileno(), capacity)
                socket.send_fds(self._side, [name.to_bytes(_NAME_SIZE)], [file.fileno()])
            self._all[name] = segment
        except OSError as error:
            if error.errno is None:  # a signal handler's
                raise
        finally:
            if name not in self._all:
                self._budget.give(capacity)
        return self._all.get(name)

    def contents(self, name: int) -> bytes | None:
        """Return what was lent in a segment that the receiver could not map. `None` if that has been dealt with."""
        segment = self._all.get(name)
        return None if segment is None else bytes(segment.memory[: segment.used])

    def abandon(self, name: int) -> None:
        """Retire a segment whose loan has come to nothing."""
        segment = self._all[name]
        segment.memory[segment.capacity] = _ABANDONED
        self._discard(segment)

    def shrink(self, idle: float = _IDLE_SECONDS) -> None:
        """Retire the segments that have been free for this long."""
        for capacity in list(self._lent):
            free = self._collect(capacity)
            while free and free[0].freed_at <= time.monotonic() - idle:
                self._discard(free.pop(0))

    def _discard(self, segment: Segment) -> None:
        if self._all.pop(segment.name, None):
            self._budget.give(segment.capacity)
            self._retire(segment.name)

    def close(self) -> None:
        _refund(self._budget, self._all)
        self._lent.clear()
        self._free.clear()


def _refund(budget: SegmentBudget, segments: dict[int, Segment]) -> None:
    while segments:
        budget.give(segments.popitem()[1].capacity)


class Borrower:
    """The segments that the other end of a link has made."""

    def __init__(self, side: socket.socket) -> None:
        self._side = side
        self._mapped: dict[int, Segment] = {}

    def find(self, name: int) -> Segment | None:
        """Return a segment, or `None` if this process had no descriptor or mapping left for it."""
        while name not in self._mapped:
            try:
                label, descriptors, _, _ = socket.recv_fds(self._side, _NAME_SIZE, 1)
            except BlockingIOError:
                return None
            for descriptor in descriptors:
                with open(descriptor, "rb", buffering=0), contextlib.suppress(OSError):
                    segment = Segment(int.from_bytes(label), descriptor, os.fstat(descriptor).st_size - 1)
                    self._mapped[segment.name] = segment
        return self._mapped[name]

    def retired(self, name: int) -> None:
        if self.find(name):  # its descriptor is still waiting if its sender was interrupted
            del self._mapped[name]

    def close(self) -> None:
        self._mapped.clear()
