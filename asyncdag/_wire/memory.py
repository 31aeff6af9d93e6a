"""Shared memory for large values between two processes of one machine.

The sender copies a parcel into a segment, and lends that to the receiver until the last view of it is dropped.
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

AVAILABLE = hasattr(os, "memfd_create")

_IDLE_SECONDS = 5.0
_MAX_SEGMENTS = 4096  # well under the kernel's limit on a process's mappings
_ALIGNMENT = 64

# Python's mmap keeps a descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

Loan: TypeAlias = tuple[int, int]
"""A segment's number, and its size if this is the first that the receiver hears of it."""


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map a shared memory segment")
        self.size = size
        self._address = address
        self._array = ctypes.c_char * size
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def exporter(self) -> Any:
        """Give an object that every view of it keeps alive, and that keeps the mapping alive."""
        exporter: Any = self._array.from_address(self._address)
        exporter.mapping = self
        return exporter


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

    def __init__(self, side: socket.socket, retire: Callable[[int], None], release: Callable[[int], None]) -> None:
        self._side = side  # carries descriptors, which a plain read of the link would discard
        self._retire = retire
        self._release = release
        self._numbers = itertools.count()
        self._made: dict[int, memoryview] = {}
        self._free: dict[int, list[tuple[int, float]]] = defaultdict(list)
        self._borrowed: dict[int, _Mapping] = {}
        self._in_use: dict[int, weakref.ref[Any]] = {}

    def lend(self, blobs: list[list[Any]], sizes: list[int]) -> Loan | None:
        """Copy each blob's pieces into a segment. `None` if there is no room, and they must take the socket."""
        # Powers of two, so that segments fit again. Pages that are never touched cost nothing.
        capacity = 1 << (sum(map(_aligned, sizes)) - 1).bit_length()
        if free := self._free[capacity]:
            loan: Loan | None = free.pop()[0], 0
        else:
            loan = self._make(capacity)
        if loan is not None:
            segment, at = self._made[loan[0]], 0
            for pieces in blobs:
                for piece in pieces:
                    segment[at : at + len(piece)] = piece
                    at += len(piece)
                at = _aligned(at)
        return loan

    def _make(self, capacity: int) -> Loan | None:
        if not budget.take(capacity):
            self.shrink(0)
            if not budget.take(capacity):
                return None
        try:
            with open(os.memfd_create("asyncdag"), "rb", buffering=0) as file:
                os.ftruncate(file.fileno(), capacity)
                mapping = _Mapping(file.fileno(), capacity)
                socket.send_fds(self._side, [b"."], [file.fileno()])
        except OSError:
            budget.give(capacity)
            return None
        number = next(self._numbers)
        self._made[number] = memoryview(mapping.exporter()).cast("B")
        return number, capacity

    def returned(self, number: int) -> None:
        self._free[len(self._made[number])].append((number, time.monotonic()))

    def shrink(self, idle: float = _IDLE_SECONDS) -> None:
        """Retire the segments that have been free for this long."""
        limit = time.monotonic() - idle
        for capacity, free in self._free.items():
            while free and free[0][1] <= limit:
                number, _ = free.pop(0)
                del self._made[number]
                budget.give(capacity)
                self._retire(number)

    def borrow(self, loan: Loan, sizes: list[int]) -> list[memoryview]:
        number, capacity = loan
        if capacity:
            _, (descriptor,), _, _ = socket.recv_fds(self._side, 1, 1)
            with open(descriptor, "rb", buffering=0):
                self._borrowed[number] = _Mapping(descriptor, capacity)
        exporter = self._borrowed[number].exporter()
        release = self._release
        self._in_use[number] = weakref.ref(exporter, lambda _: release(number))
        segment, at, views = memoryview(exporter).cast("B"), 0, []
        for size in sizes:
            views.append(segment[at : at + size])
            at += _aligned(size)
        return views

    def retired(self, number: int) -> None:
        del self._borrowed[number], self._in_use[number]

    def close(self) -> None:
        self._side.close()
        for segment in self._made.values():
            budget.give(len(segment))
        for table in (self._made, self._free, self._borrowed, self._in_use):
            table.clear()
