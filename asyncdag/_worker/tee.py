"""`Tee`, which holds a stream for an awaiting function, and gives each item to all of the stream's readers.

The function binds readers one at a time, and the caller announces them with `Readers` messages. Items are not kept for
late readers, so no reader can be added once the first item has been given out.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from .._errors import Error
from .._runtime.streams import Inbox
from .._wire.failures import Failure, Forwarded, unreadable
from .._wire.messages import SKIP
from .._wire.payloads import Payload
from .._wire.values import decode

_QUEUE_SIZE = 8
"""How many items may be queued for each reader, in addition to those that the reader's edge has credit for."""


class _End(NamedTuple):
    ending: Payload


class Tee:
    """Fans one stream out to a queue for each reader. The tee node calls `run`, and each recall node calls `read`."""

    def __init__(self) -> None:
        self._queues: dict[int, asyncio.Queue[Payload | _End]] = {}
        """The queue of each reader, keyed by the number of the reader's subgraph."""
        self._left: set[int] = set()
        self._wanted = asyncio.Event()
        self._inbox: Inbox | None = None
        """The source stream. It is set when the first item, or the ending, is given out, and no reader can join after.
        """

    def set_readers(self, subgraphs: Sequence[int]) -> None:
        """Remove the readers that are not listed, and add the new ones unless it is too late."""
        for subgraph in self._queues.keys() - subgraphs:
            self._remove(subgraph)
        if self._inbox is None:
            for subgraph in set(subgraphs) - self._left:
                self._queues.setdefault(subgraph, asyncio.Queue(_QUEUE_SIZE))
                self._wanted.set()

    def _remove(self, subgraph: int) -> None:
        if (queue := self._queues.pop(subgraph, None)) and queue.full():
            queue.get_nowait()  # `run` may be blocked on putting an item in this queue.
        if self._inbox is not None and not self._queues:
            self._inbox.leave()

    async def run(self, inbox: Inbox) -> int:
        """Give each item to every reader, as fast as the slowest reader allows.

        If the stream ends in a failure, return the port of the partition where that began. Otherwise return 0.
        """
        while not inbox.left:
            if not (inbox.items or inbox.ended):
                await inbox.wait()
            elif not self._queues:
                self._wanted.clear()
                await self._wanted.wait()
            elif inbox.items:
                self._inbox = inbox
                await self._give(inbox.take(lambda payload: payload))
            elif inbox.ending is SKIP:  # The caller has been told why, and will cancel the readers.
                break
            else:
                self._inbox = inbox
                await self._give(_End(inbox.ending))
                return 0 if inbox.ending is None else Failure.unpack(inbox.ending).partition
        return 0

    async def _give(self, item: Payload | _End) -> None:
        for subgraph in list(self._queues):
            if queue := self._queues.get(subgraph):
                await queue.put(item)

    async def read(self, name: str, subgraph: int) -> AsyncGenerator[Any, None]:
        """Yield the items for one reader. If the stream failed, raise its failure after the last item."""
        if (queue := self._queues.get(subgraph)) is None:
            raise too_late(name)
        try:
            while type(item := await queue.get()) is not _End:
                try:
                    value = decode(item)  # type: ignore[arg-type]
                except Exception as error:
                    raise unreadable(f"An item of {name}", error) from error
                yield value
        finally:
            self._left.add(subgraph)
            self._remove(subgraph)
        if item.ending is not None:
            raise Forwarded(Failure.unpack(item.ending))


def too_late(name: str) -> Error:
    return Error(
        f"The stream of {name} has given its first item, or has ended, so it can have no new reader. "
        "Bind all of its readers before any of them reads, or keep its items in a list."
    )
