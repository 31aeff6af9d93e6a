"""The interpreted form of `DirectPipe` and `yield_core`. Where the package is compiled, `direct.pyx` replaces it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from .pipe import Pipe

yield_core: Callable[[], object] = ctypes.CDLL(None).sched_yield
"""Yields the CPU core to another process, with the GIL released.

`os.sched_yield` would hold the GIL meanwhile, and so stall this process's other loops.
"""


class DirectPipe(Pipe):
    """A pipe without TLS. The compiled form sends and receives small batches of messages in C."""
