"""Shared memory for large values between two processes of one machine.

The sender copies a parcel into a segment, and lends that to the receiver until the last view of it is dropped. The
receiver then clears the segment's last byte: a message would wake the sender for nothing.

Segments are anonymous files whose descriptors are closed once they are mapped, so a kept value costs no descriptor and
a killed process leaves nothing behind.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import socket
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

from . import settings
from .copying import SLICE_BYTES, copy_into

AVAILABLE = hasattr(os, "memfd_create")

_IDLE_SECONDS = 5.0
_MAX_SEGMENTS = 4096  # well under the kernel's limit on a process's mappings
_ALIGNMENT = 64
_RETURNED, _LENT, _ABANDONED = 0, 1, 2

# Python's mmap keeps a descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

Loan: TypeAlias = tuple[int, int]
"""A segment's number and capacity."""


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map a shared memory segment")
        self.address = address
        self._array = ctypes.c_char * size
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def exporter(self) -> Any:
        """Give an object that every view of it keeps alive, and that keeps the mapping alive."""
        exporter: Any = self._array.from_address(self.address)
        exporter.mapping = self
        return exporter


class _Forks:
    count = 0


os.register_at_fork(before=lambda: setattr(_Forks, "count", _Forks.count + 1))


class _Segment:
    def __init__(self, number: int, descriptor: int, capacity: int) -> None:
        self.number = number
        self.capacity = capacity
        self.mapping = _Mapping(descriptor, capacity + 1)
        self.memory = memoryview(self.mapping.exporter()).cast("B")
        self.freed_at = 0.0
        self._watch: weakref.ref[Any] | None = None

    def view(self) -> memoryview:
        """Give the receiver's view. Dropping all that derives from it gives the segment back."""
        memory, last, forks = self.memory, self.capacity, _Forks.count

        def give_back(_: object) -> None:
            # After a fork, neither process knows whether the other still has its copy.
            memory[last] = _RETURNED if forks == _Forks.count else _ABANDONED

        exporter = self.mapping.exporter()
        self._watch = weakref.ref(exporter, give_back)
        return memoryview(exporter).cast("B")

    def write(self, at: int, piece: Any) -> None:
        if len(piece) < 2 * SLICE_BYTES:
            self.memory[at : at + len(piece)] = piece
        else:
            copy_into(self.mapping.address + at, piece)


class _Budget:
    """The cap on all the segments that this process has made and not retired."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.bytes = self.segments = 0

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


budget = _Budget()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class SharedMemory:
    """One end's segments for one link: those that it lends, and those that it borrows."""

    def __init__(self, side: socket.socket, retire: Callable[[int], None]) -> None:
        self._side = side  # carries descriptors, which a plain read of the link would discard
        self._retire = retire
        self._numbers = itertools.count()
        self._lent: dict[int, list[_Segment]] = defaultdict(list)
        self._free: dict[int, list[_Segment]] = defaultdict(list)
        """Both by capacity."""
        self._borrowed: dict[int, _Segment] = {}

    def lend(self, blobs: list[list[Any]], sizes: list[int]) -> Loan | None:
        """Copy each blob's pieces into a segment. `None` if there is no room, and they must take the socket."""
        segment = self._take(sum(map(_aligned, sizes)))
        if segment is None:
            return None
        at = 0
        for pieces in blobs:
            for piece in pieces:
                segment.write(at, piece)
                at += len(piece)
            at = _aligned(at)
        return segment.number, segment.capacity

    def lend_one(self, buffer: Any) -> Loan | None:
        segment = self._take(len(buffer))
        if segment is None:
            return None
        segment.write(0, buffer)
        return segment.number, segment.capacity

    def _take(self, size: int) -> _Segment | None:
        # Powers of two, so that segments fit again. Pages that are never touched cost nothing.
        capacity = 1 << (size - 1).bit_length()
        free = self._free[capacity] or self._collect(capacity)
        segment = free.pop() if free else self._make(capacity)
        if segment is not None:
            segment.memory[capacity] = _LENT
            self._lent[capacity].append(segment)
        return segment

    def _collect(self, capacity: int) -> list[_Segment]:
        """Take back the segments that the receiver has let go of, and give the free ones."""
        lent, free, now = [], self._free[capacity], time.monotonic()
        for segment in self._lent[capacity]:
            state = segment.memory[capacity]
            if state == _LENT:
                lent.append(segment)
            elif state == _ABANDONED:
                self._discard(segment)
            else:
                segment.freed_at = now
                free.append(segment)
        self._lent[capacity] = lent
        return free

    def _make(self, capacity: int) -> _Segment | None:
        if not budget.take(capacity):
            self.shrink(0)
            if not budget.take(capacity):
                return None
        try:
            with open(os.memfd_create("asyncdag"), "rb", buffering=0) as file:
                os.ftruncate(file.fileno(), capacity + 1)
                segment = _Segment(next(self._numbers), file.fileno(), capacity)
                socket.send_fds(self._side, [segment.number.to_bytes(8)], [file.fileno()])
        except OSError:
            budget.give(capacity)
            return None
        return segment

    def shrink(self, idle: float = _IDLE_SECONDS) -> None:
        """Retire the segments that have been free for this long."""
        for capacity in list(self._lent):
            free = self._collect(capacity)
            while free and free[0].freed_at <= time.monotonic() - idle:
                self._discard(free.pop(0))

    def _discard(self, segment: _Segment) -> None:
        budget.give(segment.capacity)
        self._retire(segment.number)

    def borrow(self, loan: Loan, sizes: list[int]) -> list[memoryview]:
        memory, at, views = self.borrow_whole(loan), 0, []
        for size in sizes:
            views.append(memory[at : at + size])
            at += _aligned(size)
        return views

    def borrow_whole(self, loan: Loan) -> memoryview:
        number, capacity = loan
        # Descriptors may come for segments that no message names, if their sender was interrupted.
        while number not in self._borrowed:
            name, (descriptor,), _, _ = socket.recv_fds(self._side, 8, 1)
            with open(descriptor, "rb", buffering=0):
                segment = _Segment(int.from_bytes(name), descriptor, os.fstat(descriptor).st_size - 1)
                self._borrowed[segment.number] = segment
        assert self._borrowed[number].capacity == capacity
        return self._borrowed[number].view()

    def retired(self, number: int) -> None:
        self._borrowed.pop(number, None)

    def close(self) -> None:
        self._side.close()
        for table in (self._lent, self._free):
            for capacity, segments in table.items():
                for _ in segments:
                    budget.give(capacity)
            table.clear()
        self._borrowed.clear()
