"""Sends a read-only region to another machine once, however many readers it has there.

The first reader receives the bytes and *publishes* them: it copies them into an anonymous file whose label contains a
random token. The other readers are sent only that token and the first reader's process id. They find the file under
`/proc/<pid>/fd`, and map it copy-on-write. They need nothing more from the sender, whose loop may be blocked by then. A
reader that cannot find the file in time asks the sender for the bytes.

The file's length tells its state: the region's size while it is being filled, one byte more when it is complete, and
`_REFUSED` if it will never be filled.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import secrets
import weakref
from collections.abc import Callable

from ..._parts import parts
from . import mappings
from .mappings import Descriptor, Mapping, reraise_interrupt
from .pools import SegmentBudget

RELAYED_BYTES = 1024**2
"""The smallest region that is published. A smaller one is quicker to send again than to search for."""
_REFUSED = 1
"""The length to which the first reader truncates the file if its shared-memory budget cannot cover the region."""
_RETRY_SECONDS = 0.002
_SEARCH_SECONDS = 0.25
_SLOW_BYTES_PER_SECOND = 50e6
"""A pessimistic network speed. A search lasts `_SEARCH_SECONDS`, plus the time that the region takes at this speed."""


class Publication:
    """The sender's record of a region that the process `pid` has been told to publish.

    That process keeps the file open for as long as this object lives. `on_end` then tells it to close the file.
    """

    def __init__(self, pid: int, contents: bytes, on_end: Callable[[], object]) -> None:
        self.pid = pid
        self.token = secrets.randbits(120)
        self.contents = memoryview(contents)
        weakref.finalize(self, on_end).atexit = False


def publish(token: int, blob: bytearray) -> tuple[Descriptor | None, memoryview]:
    """Copy a received blob into a file that other readers can find.

    Returns the file's descriptor, or `None` if no file could be created, and this process's own view of the bytes.
    """
    budget, size = parts[SegmentBudget], len(blob)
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
        os.ftruncate(descriptor.number, size + 1)  # The extra byte tells other readers that the file is complete.
        return descriptor, _view(mapping)
    except OSError as error:
        reraise_interrupt(error)
        return None, memoryview(blob)


def search(pid: int, token: int, size: int, done: Callable[[memoryview | None], None]) -> None:
    """Poll, on the running loop, for a file that the process `pid` publishes.

    `done` is called with a view of the file, or with `None` if the file cannot be had or is overdue.
    """
    loop = asyncio.get_running_loop()
    began = loop.time()

    def look() -> None:
        view, over = None, True
        try:
            waited = loop.time() - began
            view = _find(pid, _label(token), size)
            if view is None and waited < _SEARCH_SECONDS + size / _SLOW_BYTES_PER_SECOND:
                loop.call_later(max(_RETRY_SECONDS, waited / 8), look)
                over = False
        except OSError as error:  # The publisher has no shared memory left, has exited, or is hidden from us.
            reraise_interrupt(error)
        finally:
            if over:
                done(view)

    loop.call_soon(look)


def _find(pid: int, label: str, size: int) -> memoryview | None:
    """Return a view of the published file, or `None` if the file is not there or not complete yet.

    Raises `OSError` if there is no point in trying again.
    """
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if label in os.readlink(path := f"/proc/{pid}/fd/{number}"):
                descriptor = Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                # Check again: the publisher may have reused the number between `readlink` and `open`.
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
