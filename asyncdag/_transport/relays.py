"""Sending a read-only region to another machine once, however many of its readers are there.

The first reader puts it in an anonymous file, which the others find through `/proc` and map privately. They need
nothing more from the sender, whose loop may be blocked by then. One that cannot find it in time asks for the bytes.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import secrets
import weakref
from collections.abc import Callable

from .._parts import parts
from . import mappings
from .mappings import Descriptor, Mapping, reraise_interrupt
from .pools import Budget

RELAYED_BYTES = 1024**2
"""A smaller region is quicker to send again than to look for."""
_REFUSED = 1
"""The length of a file that there is no room to fill."""
_LOOK_SECONDS = 0.002
_PATIENCE_SECONDS = 0.25
_SLOW_BYTES_PER_SECOND = 50e6


class Delivery:
    """A region that has been sent to one process, which keeps its file open for as long as this lives."""

    def __init__(self, pid: int, contents: bytes, on_end: Callable[[], object]) -> None:
        self.pid = pid
        self.token = secrets.randbits(120)
        self.contents = memoryview(contents)
        weakref.finalize(self, on_end).atexit = False


def publish(token: int, blob: bytearray) -> tuple[Descriptor | None, memoryview]:
    """Return the file for the other readers to find, if there can be one, and the first reader's view."""
    budget, size = parts[Budget], len(blob)
    if not mappings.AVAILABLE:
        return None, memoryview(blob)
    try:
        descriptor = mappings.anonymous_file(size, _label(token))
        mapping = Mapping(descriptor, size, private=True)
        with budget.lock:
            if not budget.take(size):
                os.ftruncate(descriptor.number, _REFUSED)
                return descriptor, memoryview(blob)
            weakref.finalize(mapping, budget.give, size).atexit = False
        _view(Mapping(descriptor, size))[:] = blob
        os.ftruncate(descriptor.number, size + 1)  # by which the others know that it is complete
        return descriptor, _view(mapping)
    except OSError as error:
        reraise_interrupt(error)
        return None, memoryview(blob)


def search(pid: int, token: int, size: int, done: Callable[[memoryview | None], None]) -> None:
    """On a loop: look for the file that another process publishes, until it is there or is overdue."""
    loop = asyncio.get_running_loop()
    began = loop.time()

    def look() -> None:
        view, over = None, True
        try:
            waited = loop.time() - began
            view = _find(pid, _label(token), size)
            if view is None and waited < _PATIENCE_SECONDS + size / _SLOW_BYTES_PER_SECOND:
                loop.call_later(max(_LOOK_SECONDS, waited / 8), look)
                over = False
        except OSError as error:  # that process has no room, has gone, or is hidden from this one
            reraise_interrupt(error)
        finally:
            if over:
                done(view)

    loop.call_soon(look)


def _find(pid: int, label: str, size: int) -> memoryview | None:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if label in os.readlink(path := f"/proc/{pid}/fd/{number}"):
                descriptor = Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                # Its number may have gone to another file in between.
                same = label in os.readlink(f"/proc/self/fd/{descriptor.number}")
                length = os.fstat(descriptor.number).st_size if same else 0
                if length == _REFUSED:
                    raise OSError(errno.ENOSPC, "its reader has no shared memory left")
                if length > size:
                    return _view(Mapping(descriptor, size, private=True))
    return None


def _label(token: int) -> str:
    return f"asyncdag-{token:030x}"


def _view(mapping: Mapping) -> memoryview:
    return memoryview(mapping.exporter()).cast("B")
