"""`Attacher`, which puts the large buffers and the references back into a received message.

It reverses the work of the `Detacher` at the other end of the link.
"""

from __future__ import annotations

import functools
import marshal
import pickle
import socket
from collections.abc import Callable
from typing import NoReturn

from ..._wire.frames import BLOB, FORGET, FOUND, RESEND, UNPUBLISH, Body, FrameError, header
from ..._wire.manifests import LENT, NEARBY, PUBLISHED, Manifest
from ..._wire.payloads import Buffer, BufferPayload
from ..references import RefChannel
from . import relays
from .lender import Borrower
from .mappings import Descriptor
from .segments import Claim, Segment


class _OutOfMemory:
    """Replaces a value for which the receiver had no memory.

    Unpickling it raises `MemoryError`, so only the call that reads the value fails, and the link survives.
    """

    def __reduce__(self) -> tuple[object, ...]:
        return _raise_out_of_memory, ()


def _raise_out_of_memory() -> NoReturn:
    raise MemoryError("its receiver had no memory for it")


class Attacher:
    """Collects the attachments of one link's incoming messages.

    The link calls `announce` when a message's manifest arrives, and then tries `attach` until everything is there.
    """

    def __init__(
        self,
        side: socket.socket | None,
        refs: RefChannel,
        write: Callable[[list[Buffer]], None],
        on_arrival: Callable[[], object],
    ) -> None:
        """Create the attacher of one link.

        `side` is the socket on which segments' descriptors arrive, if the link shares memory. `write` sends whole
        frames on the link. `on_arrival` makes the link try again to deliver a waiting message.
        """
        self._refs = refs
        self._write = write
        self._on_arrival = on_arrival
        self._borrower = Borrower(side) if side else None
        self._arrived: dict[int, Segment | bytearray | memoryview | None] = {}
        """The regions of undelivered messages, by name. `None` stands for a region for which there was no memory."""
        self._published: dict[int, Descriptor | None] = {}
        """The files that are kept open for other readers on this machine to find, by region. See `relays.py`."""

    def on_frame(self, kind: int, name: int, body: Body) -> None:
        """Handle a `BLOB`, `FORGET` or `UNPUBLISH` frame. This is idempotent, as an interrupt may repeat a frame."""
        if kind == BLOB:
            self._arrived[name] = (bytearray(body) if isinstance(body, bytes) else body) or None
        elif kind == FORGET and self._borrower:
            self._borrower.forget(name)
        elif kind == UNPUBLISH:
            self._published.pop(name, None)

    def announce(self, manifest: Manifest) -> None:
        """Find or request the attachments of a message that has just arrived. This is idempotent too."""
        if manifest.ticket is not None:
            self._refs.fetch(manifest.ticket)
        for name, size, way, where, token in manifest.regions:
            if way == LENT:
                if segment := self._borrower and self._borrower.find(where):
                    self._arrived[name] = segment
                else:
                    ends = [end for _, _, places, _ in manifest.payloads for region, _, end in places if region == name]
                    self._ask(name, where, max(ends))
            elif way == NEARBY:
                relays.search(where, token, size, functools.partial(self._searched, name))
            elif name not in self._arrived:
                raise FrameError(f"a message names region {name}, which has not been sent")
            elif way == PUBLISHED and type(blob := self._arrived[name]) is bytearray:
                self._published[name], self._arrived[name] = relays.publish(token, blob)

    def _ask(self, name: int, segment: int, size: int) -> None:
        """Ask the sender for a region as a blob. `segment` and `size` are 0 if the region is not in a segment."""
        body = marshal.dumps((segment, size))
        self._write([header(RESEND, name, len(body)) + body])

    def _searched(self, name: int, view: memoryview | None) -> None:
        """Take the result of a search for a region on this machine, or ask the sender if the search failed."""
        if view is None:
            self._ask(name, 0, 0)
        else:
            self._arrived[name] = view
            self._write([header(FOUND, name, 0)])
            self._on_arrival()

    def attach(self, manifest: Manifest) -> list[object] | None:
        """Return a message's fields with its payloads restored, or `None` if an attachment has yet to arrive."""
        fields, payloads, regions, ticket = manifest
        memory: dict[int, memoryview | None] = {}
        try:
            for region in regions:
                if region[0] not in self._arrived:
                    return None
            if ticket is not None and not self._refs.has(ticket):
                return None
            refs = [] if ticket is None else self._refs.take(ticket)
            for name, _, _, _, share in regions:
                if isinstance(arrived := self._arrived[name], Segment):
                    memory[name] = Claim(arrived, share).view()
                else:
                    memory[name] = None if arrived is None else memoryview(arrived)
                del self._arrived[name]
        except BaseException:
            for region in regions:  # No claim will ever clear these shares, so retire their segments.
                if isinstance(arrived := self._arrived.pop(region[0], None), Segment):
                    arrived.retire()
            raise
        for index, pickled, places, ref_count in payloads:
            buffers: list[Buffer] = []
            for name, start, end in places:
                if (view := memory[name]) is None:
                    fields[index] = (pickle.dumps(_OutOfMemory()),)
                    break
                buffers.append(view[start:end])
            else:
                fields[index] = BufferPayload([pickled or buffers.pop(0)], buffers, refs[:ref_count])
            del refs[:ref_count]
        return fields

    def close(self) -> None:
        if self._borrower:
            self._borrower.close()
        self._arrived.clear()
        self._published.clear()
