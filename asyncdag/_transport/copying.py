"""Copying a large buffer on several cores, since one cannot use all of the memory's bandwidth."""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any

SLICE_BYTES = 4 * 1024**2
"""The least that is worth a thread."""
_THREADS = min(4, os.cpu_count() or 1)

_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
_Buffer = ctypes.c_void_p * 16  # room for a Py_buffer, whose first field is the address


def copy_into(address: int, source: Any) -> None:
    size = len(source)
    step = -(-size // max(1, min(_THREADS, size // SLICE_BYTES)))
    view = _Buffer()
    _get_buffer(source, view, 0)
    slices = [(address + at, (view[0] or 0) + at, min(step, size - at)) for at in range(0, size, step)]
    helpers = [threading.Thread(target=ctypes.memmove, args=part, daemon=True) for part in slices[1:]]
    try:
        for helper in helpers:
            helper.start()
        ctypes.memmove(*slices[0])  # it lets go of the GIL
    finally:
        for helper in helpers:
            if helper.ident is not None:
                helper.join()
        _release_buffer(view)
