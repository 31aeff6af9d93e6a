"""Anonymous files and their memory mappings, through direct calls to libc.

The standard library is not enough here. Its `mmap` keeps a file descriptor open for each mapping, and conda-forge's
builds of Python have no `os.memfd_create`.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import socket
import weakref

_MFD_CLOEXEC = 1
_NUMBER_SIZE = ctypes.sizeof(ctypes.c_int)
_MADV_REMOVE = 9
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_PAGE_ENTRY = 8
_UNWRITTEN = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)
"""The possible top bytes of a `pagemap` entry for a page that is backed by the file, or is not loaded at all."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

AVAILABLE = hasattr(_libc, "memfd_create") and hasattr(_libc, "mremap")
"""Whether this system has the calls that shared memory needs. Without them, large buffers go over the socket."""
if AVAILABLE:
    _libc.mremap.restype = ctypes.c_ssize_t
    _libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]


class Descriptor:
    """A file descriptor that closes with its last reference, so no thread can close it while another uses it."""

    number = -1

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: object = os.close) -> None:  # Bound early, because `os` may be gone at exit.
        if self.number >= 0:
            close(self.number)  # type: ignore[operator]


def anonymous_file(size: int, label: str = "asyncdag") -> Descriptor:
    """Create a file in memory. It goes with its last descriptor and mapping, so a killed process leaks nothing."""
    descriptor = Descriptor(_libc.memfd_create(label.encode(), _MFD_CLOEXEC))
    if descriptor.number == -1:
        raise OSError(ctypes.get_errno(), "cannot make a shared memory segment")
    os.ftruncate(descriptor.number, size)
    return descriptor


def receive_descriptor(source: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Receive a message, and return it with a list of at most one file descriptor that came with it.

    The descriptor is close-on-exec. With `socket.recv_fds`, child processes would inherit it.
    """
    message, extras, _, _ = source.recvmsg(size, socket.CMSG_LEN(_NUMBER_SIZE), socket.MSG_CMSG_CLOEXEC)
    rights = [data for level, kind, data in extras if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS)]
    return message, [number for data in rights for number in memoryview(data).cast("i")]


@functools.lru_cache(64)
def _exporter_class(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    return type("Exporter", (ctypes.c_char * size,), {"__slots__": ("holder", "mapping")})


class Mapping:
    """A memory mapping of a file. It is unmapped when this object is dropped, and does not keep the descriptor open."""

    def __init__(self, descriptor: Descriptor, size: int, private: bool = False) -> None:
        """A `private` mapping is copy-on-write, so writes to it reach neither the file nor any other mapping."""
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor.number, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map a shared memory segment")
        self.address: int = address
        self._size = size
        self._from_address = _exporter_class(size).from_address
        self._unmap = weakref.finalize(self, _libc.munmap, address, size)
        self._unmap.atexit = False
        self.is_overlaid = False

    def overlay(self, other: Mapping) -> None:
        """Move another mapping over the start of this one, atomically. `other` must not be used again."""
        other._unmap.detach()
        size, flags = other._size, _MREMAP_MAYMOVE | _MREMAP_FIXED
        self.is_overlaid = True  # Set first, because a signal handler can raise as soon as the call returns.
        if _libc.mremap(other.address, size, size, flags, self.address) == -1:
            self.is_overlaid = False
            raise OSError(ctypes.get_errno(), "cannot move a mapping of a shared memory segment")

    def exporter(self, holder: object = None) -> ctypes.Array[ctypes.c_char]:
        """Return a new object that exposes the mapping through the buffer protocol.

        Every view keeps its exporter alive, and the exporter keeps this mapping and `holder` alive. So `holder` lives
        at least until the last view is dropped.
        """
        exporter = self._from_address(self.address)
        exporter.mapping, exporter.holder = self, holder  # type: ignore[attr-defined]
        return exporter

    def free_pages(self, size: int) -> None:
        """Return the file's first `size` bytes to the operating system, even if other processes still map them."""
        _libc.madvise(self.address, size, _MADV_REMOVE)

    def is_unwritten(self) -> bool:
        """Return whether `/proc/self/pagemap` shows that no page of this private mapping has been written to.

        Returns `False` when in doubt.
        """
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
    """Raise an `OSError` again if it has no `errno`, and so is from a signal handler, as `TimeoutError` may be."""
    if error.errno is None:
        raise error
