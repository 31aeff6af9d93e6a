"""Putting the large buffers and the references back into a message that has been received."""

from __future__ import annotations

import functools
import marshal
import pickle
import socket
from collections.abc import Callable
from typing import NoReturn

from .._codec.payloads import Buffer, BufferPayload
from .._protocol.frames import BLOB, FORGET, FOUND, RESEND, UNPUBLISH, Body, FrameError, header
from .._protocol.manifests import LENT, NEARBY, PUBLISHED, Manifest
from . import relays
from .lending import Borrower
from .mappings import Descriptor
from .references import RefChannel
from .segments import Claim, Segment


class _NoRoom:
    """Stands for a value that its receiver had no memory for, so that only the call which reads it fails."""

    def __reduce__(self) -> tuple[object, ...]:
        return _raise_no_room, ()


def _raise_no_room() -> NoReturn:
    raise MemoryError("its receiver had no memory for it")


class Attacher:
    def __init__(
        self,
        side: socket.socket | None,
        refs: RefChannel,
        write: Callable[[list[Buffer]], None],
        on_arrival: Callable[[], object],
    ) -> None:
        """`write` adds whole frames to the link. `on_arrival` has it look again at a message that is waiting."""
        self._refs = refs
        self._write = write
        self._on_arrival = on_arrival
        self._borrower = Borrower(side) if side else None
        self._arrived: dict[int, Segment | bytearray | memoryview | None] = {}
        """The regions of the messages that have yet to be delivered. `None` is one that there was no memory for."""
        self._published: dict[int, Descriptor | None] = {}

    def on_frame(self, kind: int, name: int, body: Body) -> None:
        """Take a frame that is about a region. Taking it twice does no harm."""
        if kind == BLOB:
            self._arrived[name] = (bytearray(body) if isinstance(body, bytes) else body) or None
        elif kind == FORGET and self._borrower:
            self._borrower.forget(name)
        elif kind == UNPUBLISH:
            self._published.pop(name, None)

    def announce(self, manifest: Manifest) -> None:
        """Find, or ask for, whatever a message that has just arrived needs. Doing so twice does no harm."""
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
        body = marshal.dumps((segment, size))
        self._write([header(RESEND, name, len(body)) + body])

    def _searched(self, name: int, view: memoryview | None) -> None:
        if view is None:
            self._ask(name, 0, 0)
        else:
            self._arrived[name] = view
            self._write([header(FOUND, name, 0)])
            self._on_arrival()

    def attach(self, manifest: Manifest) -> list[object] | None:
        """Return a message's fields with its payloads in their places, or `None` if something has yet to arrive."""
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
            for region in regions:  # nobody will give their shares back
                if isinstance(arrived := self._arrived.pop(region[0], None), Segment):
                    arrived.retire()
            raise
        for index, pickled, places, ref_count in payloads:
            buffers: list[Buffer] = []
            for name, start, end in places:
                if (view := memory[name]) is None:
                    fields[index] = (pickle.dumps(_NoRoom()),)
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
