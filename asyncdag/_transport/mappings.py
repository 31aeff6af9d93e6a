"""Anonymous files and their mappings.

Python's `mmap` keeps a descriptor open for each mapping, and conda-forge's Pythons have no `os.memfd_create`.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref

_MFD_CLOEXEC = 1
_MADV_REMOVE = 9
_PAGE_ENTRY = 8
_UNWRITTEN = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)
"""The top byte of a page's entry in `pagemap`, if the page is the file's own or is not there."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

AVAILABLE = hasattr(_libc, "memfd_create")


class Descriptor:
    """Is closed with its last reference, so one thread cannot close it under another."""

    number = -1

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: object = os.close) -> None:  # `os` may be gone, at exit
        if self.number >= 0:
            close(self.number)  # type: ignore[operator]


def anonymous_file(size: int, label: str = "asyncdag") -> Descriptor:
    """Return a file that goes with its last descriptor and mapping, so a killed process leaves nothing behind."""
    descriptor = Descriptor(_libc.memfd_create(label.encode(), _MFD_CLOEXEC))
    if descriptor.number == -1:
        raise OSError(ctypes.get_errno(), "cannot make a shared memory segment")
    os.ftruncate(descriptor.number, size)
    return descriptor


@functools.lru_cache(64)
def _exporter_class(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    return type("Exporter", (ctypes.c_char * size,), {"__slots__": ("holder", "mapping")})


class Mapping:
    def __init__(self, descriptor: Descriptor, size: int, private: bool = False) -> None:
        """A write to a `private` mapping copies its page, and so reaches no other."""
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor.number, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map a shared memory segment")
        self.address: int = address
        self._size = size
        self._from_address = _exporter_class(size).from_address
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def exporter(self, holder: object = None) -> ctypes.Array[ctypes.c_char]:
        """Return an object that every view of it keeps alive, and that keeps the mapping and `holder` alive."""
        exporter = self._from_address(self.address)
        exporter.mapping, exporter.holder = self, holder  # type: ignore[attr-defined]
        return exporter

    def free_pages(self, size: int) -> None:
        """Give the start of the file's memory back, however many processes still map it."""
        _libc.madvise(self.address, size, _MADV_REMOVE)

    def is_unwritten(self) -> bool:
        """Return whether a private mapping is known to show nothing but its file."""
        first, count = self.address // mmap.PAGESIZE, -(-self._size // mmap.PAGESIZE)
        try:
            pagemap = Descriptor(os.open("/proc/self/pagemap", os.O_RDONLY))
            entries = os.pread(pagemap.number, count * _PAGE_ENTRY, first * _PAGE_ENTRY)
        except OSError as error:
            reraise_interrupt(error)
            return False
        flags = entries[_PAGE_ENTRY - 1 :: _PAGE_ENTRY]
        return len(flags) == count and any(flags) and not flags.translate(None, _UNWRITTEN)


def reraise_interrupt(error: OSError) -> None:
    """Raise an error again if it is a signal handler's, such as `TimeoutError`, and not the system's."""
    if error.errno is None:
        raise error
