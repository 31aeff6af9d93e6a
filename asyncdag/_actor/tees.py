"""A held stream, whose readers are named one by one until its first item."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from .._codec.failures import Failure, Forwarded, unreadable
from .._codec.payloads import Payload
from .._codec.values import decode
from .._errors import Error
from .._protocol.messages import SKIP
from .streams import Inbox

_LEAD = 8
"""How many items may wait for each reader, besides those that its edge has credit for."""


class _End(NamedTuple):
    ending: Payload


class Tee:
    def __init__(self) -> None:
        self._queues: dict[int, asyncio.Queue[Payload | _End]] = {}
        """By the reader's piece."""
        self._left: set[int] = set()
        self._wanted = asyncio.Event()
        self._inbox: Inbox | None = None
        """It is set at the first item."""

    def set_readers(self, pieces: Sequence[int]) -> None:
        for piece in self._queues.keys() - pieces:
            self._remove(piece)
        if self._inbox is None:
            for piece in set(pieces) - self._left:
                self._queues.setdefault(piece, asyncio.Queue(_LEAD))
                self._wanted.set()

    def _remove(self, piece: int) -> None:
        if (queue := self._queues.pop(piece, None)) and queue.full():
            queue.get_nowait()  # the tee may be waiting to add to it
        if self._inbox is not None and not self._queues:
            self._inbox.leave()

    async def run(self, inbox: Inbox) -> int:
        """Give each item to every reader, as fast as the slowest allows. If the stream failed, return at which site."""
        while not inbox.left:
            if not (inbox.items or inbox.ended):
                await inbox.wait()
            elif not self._queues:
                self._wanted.clear()
                await self._wanted.wait()
            elif inbox.items:
                self._inbox = inbox
                await self._give(inbox.take(lambda payload: payload))
            elif inbox.ending is SKIP:  # its caller has been told why, and cancels the readers
                break
            else:
                self._inbox = inbox
                await self._give(_End(inbox.ending))
                return 0 if inbox.ending is None else Failure.unpack(inbox.ending).site
        return 0

    async def _give(self, item: Payload | _End) -> None:
        for piece in list(self._queues):
            if queue := self._queues.get(piece):
                await queue.put(item)

    async def read(self, name: str, piece: int) -> AsyncGenerator[Any, None]:
        if (queue := self._queues.get(piece)) is None:
            raise too_late(name)
        try:
            while type(item := await queue.get()) is not _End:
                try:
                    value = decode(item)  # type: ignore[arg-type]
                except Exception as error:
                    raise unreadable(f"An item of {name}", error) from error
                yield value
        finally:
            self._left.add(piece)
            self._remove(piece)
        if item.ending is not None:
            raise Forwarded(Failure.unpack(item.ending))


def too_late(name: str) -> Error:
    return Error(
        f"The stream of {name} has given its first item, or has ended, so it can have no new reader. "
        "Bind all of its readers before any of them reads, or keep its items in a list."
    )
