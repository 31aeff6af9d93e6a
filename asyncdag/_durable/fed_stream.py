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
_LEFT_SECONDS = 60.0
"""How long the news that a reader has left is kept for the caller, for the same reason."""


@dataclass(slots=True)
class _Requests:
    """What one feed's readers in this process are waiting for."""

    new: deque[int] = field(default_factory=deque)
    """The positions of which the caller has yet to hear."""
    answers: dict[concurrent.futures.Future[Payload | None], int] = field(default_factory=dict)
    """The future of each reader that waits, and the position that it has asked for."""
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

    def request(self, feed: str, position: int, future: concurrent.futures.Future[Payload | None]) -> None:
        with self.lock:
            requests = self.of(feed)
            requests.new.append(position)
            requests.answers[future] = position
            for poll in requests.polls:
                service.resolve(poll, None)

    def withdraw(self, feed: str, future: concurrent.futures.Future[Payload | None]) -> None:
        """Forget a request, if it has not been answered."""
        with self.lock:
            requests = self.of(feed)
            if (position := requests.answers.pop(future, None)) is not None and position in requests.new:
                requests.new.remove(position)
            self.tidy(feed)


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
        answers = feeds.of(feed).answers
        for future in [future for future, asked in answers.items() if asked == position]:
            del answers[future]
            future.set_result(batch)
        feeds.tidy(feed)


async def end(process: object, feed: str) -> None:
    """In the actor: learn that the reading node is over."""
    with (feeds := parts[_Feeds]).lock:
        requests = feeds.of(feed)
        requests.new.clear()
        while requests.answers:
            requests.answers.popitem()[0].set_result(None)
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
            feeds, future = parts[_Feeds], concurrent.futures.Future[Payload | None]()
            feeds.request(self._feed, LEFT, future)
            service.call_later(_LEFT_SECONDS, feeds.withdraw, self._feed, future)
        self._items.clear()
        self._error, self._has_ended, self._has_left = None, True, True

    async def _fetch(self) -> None:
        batch, call = None, CURRENT.get()
        if call is None or call.task is not None:
            feeds, future = parts[_Feeds], concurrent.futures.Future[Payload | None]()
            self._is_waiting = True
            try:
                feeds.request(self._feed, self._position, future)
                batch = await wait_without_slot(service.wait(future), f"an item from {self._source}")
            finally:
                self._is_waiting = False
                feeds.withdraw(self._feed, future)
        if batch is None:
            raise RuntimeError(f"The stream of {self._source} was cut short, as the call that took it is over.")
        if not self._has_left:
            self.add(*restore(batch))
