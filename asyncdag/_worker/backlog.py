"""`Backlog`: the attempts that have reached one partition on a replica, and of which no node has started there.

The caller may move such attempts to another replica, in two steps. First it asks for an *offer*, and gets the inputs of
some attempts. No call of those attempts starts or ends until the caller's `Moved` message says which of them it has
sent elsewhere. So an attempt runs on exactly one replica, and one that stays keeps its place in the queue.

Offers are made by a control call, on another thread, because the work that most needs to move is behind a call that
blocks the loop. There is no lock. The loop takes an attempt out of the backlog before it looks at the offers, and the
other thread records an offer before it looks at the backlog. So at least one of the two sees what the other did.
"""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._plan.plan import Edge
from .._transport import service
from .._wire.messages import SKIP, Put
from .._wire.payloads import own, size_of

_MAX_OFFER_BYTES = 64 * 1024**2
"""The most input that one offer hands back. An attempt with more than this stays where it is."""


class Backlog:
    """Keeps the messages that came along a partition's `PartitionPlan.entrance`, until their attempt starts."""

    __slots__ = ("_answered", "_arity", "_arrived", "_edges", "_newest", "_offers", "_on_answer")

    def __init__(self, entrance: Sequence[Edge]) -> None:
        self._edges = {edge.id for edge in entrance}
        self._arity = len(entrance)
        self._arrived: dict[int, list[Any]] = {}
        """By attempt id: the `Put` messages so far. If an attempt has started without them all, each is a `None`."""
        self._newest = -1
        """The highest attempt id that has been read."""
        self._offers: dict[int, set[int]] = {}
        """The attempts of each offer, by the offer's number."""
        self._answered = 0
        """The number of the latest offer that the caller has answered."""
        self._on_answer: dict[object, Callable[[], object]] = {}

    # On the partition's loop

    def add(self, edge: int, attempt_id: int, put: Put) -> None:
        """Record a message that has arrived for the partition."""
        if edge not in self._edges:
            return
        arrived = self._arrived.get(attempt_id)
        if arrived is None:
            self._arrived[attempt_id] = [put]
            if attempt_id > self._newest:
                self._newest = attempt_id
        elif arrived[0] is not None:
            arrived.append(put)
        elif len(arrived) + 1 < self._arity:
            arrived.append(None)
        else:
            del self._arrived[attempt_id]

    def try_to_take(self, attempt_id: int) -> bool:
        """Take an attempt out of the backlog, as one of its calls is about to start or end.

        Return `False` if the attempt is on offer. The call must then wait for the caller's answer, and try again.
        """
        arrived = self._arrived.pop(attempt_id, None)
        if arrived is not None and len(arrived) < self._arity:
            self._arrived[attempt_id] = [None] * len(arrived)
        if self._offers:
            for number, attempts in list(self._offers.items()):
                if number > self._answered and attempt_id in attempts:
                    return False
        return True

    def when_answered(self, key: object, callback: Callable[[], object]) -> None:
        """Call `callback` at the caller's next answer. It replaces any earlier callback with the same `key`."""
        self._on_answer[key] = callback

    def next_answer(self) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        self.when_answered(future, functools.partial(service.wake, future))
        return future

    def answer(self, number: int, moved: Sequence[int]) -> None:
        """End the offers up to `number`, and resume the calls that were waiting for the answer."""
        self._answered = number
        for earlier in list(self._offers):
            if earlier <= number:
                del self._offers[earlier]
        for attempt_id in moved:
            self._arrived.pop(attempt_id, None)
        callbacks, self._on_answer = self._on_answer, {}
        for callback in callbacks.values():
            callback()

    # On another thread

    def offer(self, number: int, wanted: Sequence[int], kept: set[int], most: int) -> dict[int, list[Put] | None]:
        """Offer the first `most` of the `wanted` attempts that can move, and return the messages of each.

        The caller has `kept` the inputs of some attempts, which can therefore move even before the loop has read them.
        The result has `None` for such an attempt.
        """
        self._offers[number] = set(wanted)
        offered: dict[int, list[Put] | None] = {}
        room = _MAX_OFFER_BYTES
        for attempt_id in wanted:
            if len(offered) == most:
                break
            if attempt_id > self._newest:
                if attempt_id in kept:
                    offered[attempt_id] = None
                continue
            arrived = list(self._arrived.get(attempt_id, ()))
            if len(arrived) == self._arity and arrived[0] is not None:
                puts = list(map(Put._make, arrived))
                if (size := _size_if_movable(puts)) is not None and size <= room:
                    offered[attempt_id], room = list(map(_owned, puts)), room - size
        self._offers[number] = set(offered)
        return offered

    def freeze(self) -> list[int]:
        """Keep the waiting attempts from ever starting, by an offer that is never answered, and return them."""
        self._offers[sys.maxsize] = frozen = set(self._arrived.copy())
        return [attempt_id for attempt_id in frozen if not self.lacks(attempt_id)]

    def lacks(self, attempt_id: int) -> bool:
        """Return whether an attempt is not waiting here, although it or a later one has been read."""
        arrived = self._arrived.get(attempt_id)
        return attempt_id <= self._newest and (arrived is None or arrived[0] is None)


def _size_if_movable(puts: list[Put]) -> int | None:
    """Return the size of an attempt's inputs, or `None` if one of them is a skip, so that there is nothing to run."""
    size = 0
    for put in puts:
        if put.payload is SKIP:
            return None
        size += size_of(put.payload)
    return size


def _owned(put: Put) -> Put:
    return put._replace(variables=own(put.variables), payload=own(put.payload))
