"""Measuring the items of a batch method, and `Places`, which admits about one batch of items at a time."""

from __future__ import annotations

import asyncio
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._plan.callables import layers
from .._plan.specs import SIZE_MARK, mark_of
from .._runtime.context import Activity
from .._runtime.limiter import Limiter


def size_function(member: object) -> Callable[..., Any] | None:
    """Return the `size` that a batch method's decorator was given."""
    mark = mark_of(layers(member), SIZE_MARK)
    return mark[0] if mark else None


def measure(name: str, size: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    """Return the size of one item of the method `name`, or raise if the user's function gives no valid size."""
    try:
        found = size(*args, **kwargs)
    except Exception as error:
        error.add_note(f"Raised by the size function of the batch method {name}.")
        raise
    if not isinstance(found, numbers.Real):
        raise TypeError(f"The size function of {name} must return a number, not {type(found).__name__}.")
    if not 0 <= float(found) < math.inf:
        raise ValueError(f"The size function of {name} must return a finite number of 0 or more, not {found!r}.")
    return float(found)


class Places:
    """The places in one method's next batch. A call takes a place from `limiter` instead of a slot.

    The calls that find no place wait with their inputs unacknowledged. That applies backpressure, and leaves a pool
    free to move those calls to another replica.

    Without a size function there are `max_size` places, and each item keeps its place until its batch starts. With one,
    the number of items that fill a batch is not known in advance. So an item uses its place up, and a new place is
    made for as long as the waiting items fall short of `max_size`.
    """

    def __init__(self, max_size: int, *, is_sized: bool) -> None:
        self.limiter = Limiter(1 if is_sized else max_size)
        self._max_size = max_size
        self._is_sized = is_sized
        self._count = 0
        self._total = 0.0

    @property
    def are_full(self) -> bool:
        """Whether the waiting items are enough for a batch."""
        return self._total >= self._max_size

    def add(self, call: Activity, size: float) -> None:
        """Count an item that has begun to wait for a batch."""
        self._count += 1
        self._total += size
        if self._is_sized:
            call.entitled = call.holds_slot = False
            self._offer(1)

    def remove(self, sizes: Sequence[float]) -> None:
        """Stop counting some items, whose batch has started or whose calls have been cancelled."""
        self._count -= len(sizes)
        self._total = self._total - sum(sizes) if self._count else 0.0  # Rounding errors must not add up.
        if self._is_sized:
            self._offer(len(sizes))

    async def let_in_queue(self) -> None:
        """Wait until the calls that are queued for a place have filled the batch, or have all come in."""
        for _ in range(self.limiter.queued if self._is_sized else 0):
            if self.are_full or not self.limiter.queued:
                return
            await asyncio.sleep(0)

    def _offer(self, count: int) -> None:
        self.limiter.free = 0 if self.are_full else max(count, 1)
        self.limiter.grant()
