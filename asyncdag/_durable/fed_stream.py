"""`FedStream`, the actor's end of a `Feed`: the iterator that a node of a run gets in place of a stream.

An actor cannot dial its caller. So the caller keeps a control call, `next_request`, waiting in the actor, and a reader
that needs items ends that call. The caller then brings the items with `answer`.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Self

from .._parts import ProcessPart, parts
from .._runtime.context import CURRENT, wait_without_slot
from .._runtime.streams import read_twice
from .._transport import service
from .._wire.payloads import Payload
from .._wire.values import restore

LEFT = -1
"""The position that a reader asks for when it has stopped reading."""
_POLL_SECONDS = 2.0
"""How long `next_request` waits, so that none stays behind in the actor when its caller has gone."""


@dataclass(slots=True)
class _Requests:
    """What one feed's readers in this process are waiting for."""

    new: deque[int] = field(default_factory=deque)
    """The positions of which the caller has yet to hear."""
    answers: dict[int, concurrent.futures.Future[Payload | None]] = field(default_factory=dict)
    polls: list[concurrent.futures.Future[None]] = field(default_factory=list)


class _Feeds(ProcessPart):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.requests: dict[str, _Requests] = {}

    def of(self, feed: str) -> _Requests:
        return self.requests.setdefault(feed, _Requests())

    def tidy(self, feed: str) -> None:
        if self.of(feed) == _Requests():
            del self.requests[feed]


async def next_request(process: object, feed: str) -> int | None:
    """In the actor: return the position of the next item that a reader needs, or `None` if none has asked lately."""
    feeds, poll = parts[_Feeds], concurrent.futures.Future[None]()
    with feeds.lock:
        (requests := feeds.of(feed)).polls.append(poll)
        is_idle = not requests.new
    try:
        if is_idle:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(service.wait(poll), _POLL_SECONDS)
        with feeds.lock:
            return requests.new.popleft() if requests.new else None
    finally:
        with feeds.lock:
            requests.polls.remove(poll)
            feeds.tidy(feed)


async def answer(process: object, feed: str, position: int, batch: Payload) -> None:
    """In the actor: give a batch, `(items, has_ended, error)`, to the readers that wait at a position."""
    with (feeds := parts[_Feeds]).lock:
        if (future := feeds.of(feed).answers.pop(position, None)) is not None:
            future.set_result(batch)
        feeds.tidy(feed)


async def end(process: object, feed: str) -> None:
    """In the actor: learn that the reading node is over."""
    with (feeds := parts[_Feeds]).lock:
        requests = feeds.of(feed)
        requests.new.clear()
        while requests.answers:
            requests.answers.popitem()[1].set_result(None)
        for poll in requests.polls:
            service.resolve(poll, None)
        feeds.tidy(feed)


class FedStream:
    """Gives a stream's stored items, and then its exception if it has one."""

    def __init__(self, feed: str, source: str) -> None:
        self._feed, self._source = feed, source
        self._items: deque[Any] = deque()
        self._position = 0
        """How many items have been fetched."""
        self._error: BaseException | None = None
        self._has_ended = self._has_left = self._is_waiting = False

    def add(self, items: list[Any], has_ended: bool, error: BaseException | None) -> None:
        self._items += items
        self._position += len(items)
        self._has_ended, self._error = has_ended, error

    def __aiter__(self) -> Self:
        if self._has_left:
            raise read_twice(self._source)
        return self

    async def __anext__(self) -> Any:
        if self._is_waiting:
            raise RuntimeError(f"The stream of {self._source} is being read by another task.")
        if not (self._items or self._has_ended):
            await self._fetch()
        if self._items:
            return self._items.popleft()
        error, self._error, self._has_left = self._error, None, True
        raise error or StopAsyncIteration

    async def aclose(self) -> None:
        """Stop reading. The method that produces the stream is closed once all of its readers have stopped."""
        if not self._has_ended:
            self._request(LEFT)
        self._items.clear()
        self._error, self._has_ended, self._has_left = None, True, True

    async def _fetch(self) -> None:
        batch, call = None, CURRENT.get()
        if call is None or call.task is not None:
            self._is_waiting = True
            try:
                waited = service.wait(self._request(self._position))
                batch = await wait_without_slot(waited, f"an item from {self._source}")
            finally:
                self._is_waiting = False
        if batch is None:
            raise RuntimeError(f"The stream of {self._source} was cut short, as the call that took it is over.")
        if not self._has_left:
            self.add(*restore(batch))

    def _request(self, position: int) -> concurrent.futures.Future[Payload | None]:
        future = concurrent.futures.Future[Payload | None]()
        with (feeds := parts[_Feeds]).lock:
            requests = feeds.of(self._feed)
            requests.new.append(position)
            for poll in requests.polls:
                service.resolve(poll, None)
            return future if position == LEFT else requests.answers.setdefault(position, future)
