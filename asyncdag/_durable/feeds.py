"""`Feed`, which gives one node the items of a stream, each once it is on disk. `FedStream` is the node's end."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Any

from .._engine.deployments.endpoint import Callee, Endpoint
from .._interfaces import Gone
from .._store import values
from .._transport import service
from .._wire.values import capture
from . import fed_stream
from .fed_stream import LEFT, FedStream
from .steps import RunStep, describe

_BATCH_ITEMS, _BATCH_BYTES = 256, 1 << 20
_MEMBERS_SECONDS = 0.05
"""How often a pool is checked for new replicas, on which the reader might run."""


class Feed:
    """Answers a reader's requests for items, on whichever replica and at whichever attempt it runs."""

    def __init__(self, source: RunStep, on_request: Callable[[], None]) -> None:
        """`on_request` is called when the reader asks for items or leaves. Make a feed only when `update` may be
        called."""
        self.source = source
        self.taken = 0
        """How many items the reader has used."""
        self.has_left = False
        self._name = secrets.token_hex(16)
        self._on_request = on_request
        self._stored, self._has_ended = len(source.parts or ()), source.work is None
        self._requested: int | None = None
        """The position in the reader's latest request."""
        self._changed = asyncio.Event()

    @property
    def is_starved(self) -> bool:
        """Whether the reader waits for an item that the source has yet to give."""
        return self._requested is not None and self._requested >= self._stored and not self._has_ended

    def update(self) -> None:
        """Learn that all the source's events are on disk."""
        state = len(self.source.parts or ()), self.source.work is None
        if state != (self._stored, self._has_ended):
            self._stored, self._has_ended = state
            self._changed.set()
            self._changed = asyncio.Event()

    def stream(self) -> FedStream:
        """Return the reader's argument, which carries the first of the items that are stored already."""
        stream = FedStream(self._name, self.source.name)
        stream.add(*self._batch(0))
        return stream

    async def serve(self, target: Callee) -> None:
        """Answer requests until this is cancelled. Raise if an item cannot be loaded or sent."""
        served: set[Endpoint] = set()
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    for endpoint in set(target.replicas) - served:
                        served.add(endpoint)
                        tasks.create_task(self._listen(endpoint, tasks))
                    await (asyncio.sleep(_MEMBERS_SECONDS) if target.pooled else asyncio.Event().wait())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            for endpoint in served:
                service.start(_end(endpoint, self._name))

    async def _listen(self, endpoint: Endpoint, tasks: asyncio.TaskGroup) -> None:
        with contextlib.suppress(Gone):  # The engine tells the reader's execution of the death.
            while True:
                position = await endpoint.ref.ask(fed_stream.next_request, self._name, patient=True)
                if position is not None:
                    self.has_left, self.taken = position == LEFT, max(self.taken, position)
                    self._requested = position
                    self._on_request()
                    if position != LEFT:
                        tasks.create_task(self._answer(endpoint, position))

    async def _answer(self, endpoint: Endpoint, position: int) -> None:
        while position >= self._stored and not self._has_ended:
            await self._changed.wait()
        with contextlib.suppress(Gone):
            batch = capture(self._batch(position))
            await endpoint.ref.ask(fed_stream.answer, self._name, position, batch, patient=True)

    def _batch(self, start: int) -> tuple[list[Any], bool, BaseException | None]:
        source, what, size = self.source, f"The result of {describe(self.source)}", 0
        items: list[Any] = []
        for part in (source.parts or [])[start : min(self._stored, start + _BATCH_ITEMS)]:
            items.append(values.load(part, what))
            if (size := size + len(part)) >= _BATCH_BYTES:
                break
        has_ended = self._has_ended and start + len(items) == self._stored
        return items, has_ended, values.load_exception(source.error, what) if has_ended and source.error else None


async def _end(endpoint: Endpoint, feed: str) -> None:
    with contextlib.suppress(Gone):
        await endpoint.ref.ask(fed_stream.end, feed)
