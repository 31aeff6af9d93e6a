"""Copying a large buffer on several cores, since one cannot use all of the memory's bandwidth."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterator

from .._codec.payloads import Buffer

SLICE_BYTES = 4 * 1024**2
"""The least that is worth a thread."""
_THREADS = min(4, os.cpu_count() or 1)

_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
_Buffer = ctypes.c_void_p * 16  # room for a Py_buffer, whose first field is the address


def copy_into(target: memoryview, source: Buffer) -> None:
    """If this is interrupted, other threads may write to the target for a while yet."""
    size = len(source)
    step = -(-size // max(1, min(_THREADS, size // SLICE_BYTES)))
    slices = deque((at, min(step, size - at)) for at in range(0, size, step))
    helpers = []
    with contextlib.suppress(RuntimeError):  # no more threads can start, so the others do their share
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
            ctypes.memmove(to + at, start + at, size)  # it lets go of the GIL


def address_of(buffer: Buffer) -> int:
    with _pinned(buffer) as address:
        return address


@contextlib.contextmanager
def _pinned(buffer: Buffer) -> Iterator[int]:
    view = _Buffer()
    try:
        _get_buffer(buffer, view, 0)
        yield view[0] or 0
    finally:
        _release_buffer(view)
