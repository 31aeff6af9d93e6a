"""Copies a very large buffer on several threads, because one core cannot use all of the memory's bandwidth."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterator

from ..._wire.payloads import Buffer

SLICE_BYTES = 4 * 1024**2
"""The smallest slice that is worth a thread of its own."""
_THREADS = min(4, os.cpu_count() or 1)

_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
_Buffer = ctypes.c_void_p * 16  # Large enough for a `Py_buffer`, whose first field is the address.


def copy_into(target: memoryview, source: Buffer) -> None:
    """Copy `source` to the start of `target`. After an interrupt, other threads may go on writing for a while."""
    size = len(source)
    step = -(-size // max(1, min(_THREADS, size // SLICE_BYTES)))
    slices = deque((at, min(step, size - at)) for at in range(0, size, step))
    helpers = []
    with contextlib.suppress(RuntimeError):  # If no more threads can start, the running ones copy the rest.
        for _ in range(len(slices) - 1):
            helper = threading.Thread(target=_copy_slices, args=(target, source, slices), daemon=True)
            helper.start()
            helpers.append(helper)
    _copy_slices(target, source, slices)
    for helper in helpers:
        helper.join()


def _copy_slices(target: memoryview, source: Buffer, slices: deque[tuple[int, int]]) -> None:
    with _pinned(target) as to, _pinned(source) as start, contextlib.suppress(IndexError):
        while True:
            at, size = slices.popleft()
            ctypes.memmove(to + at, start + at, size)  # ctypes releases the GIL during the call.


def address_of(buffer: Buffer) -> int:
    """Return the memory address of a buffer's first byte."""
    with _pinned(buffer) as address:
        return address


@contextlib.contextmanager
def _pinned(buffer: Buffer) -> Iterator[int]:
    """Yield a buffer's address, which stays valid inside the `with` block. The buffer may be read-only."""
    view = _Buffer()
    try:
        _get_buffer(buffer, view, 0)
        yield view[0] or 0
    finally:
        _release_buffer(view)
