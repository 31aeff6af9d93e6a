"""Stand-ins for the three places where asyncio's order depends on addresses, and a loop has no say.

Addresses differ at each replay, and so would the order of a set of futures. The stand-ins replace asyncio's own names
only while some thread is running a run's function. On any other loop they behave as the originals do.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterable
from typing import Any

from .._errors import Error

_ASYNCIO, _TASKS = vars(asyncio), vars(asyncio.tasks)
_AsyncioFuture = asyncio.futures.Future
_AsyncioGathering: Any = _TASKS["_GatheringFuture"]


class NumberingLoop(asyncio.AbstractEventLoop):
    """Base class of `RunLoop`, whose futures are hashed by their numbers."""

    def next_number(self) -> int:
        raise NotImplementedError


class _FutureType(type):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        if cls is not _Future:
            return super().__call__(*args, **options)
        loop = options.get("loop") or asyncio._get_running_loop()
        return loop.create_future() if isinstance(loop, NumberingLoop) else _AsyncioFuture(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _AsyncioFuture) if cls is _Future else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, _AsyncioFuture) if cls is _Future else super().__subclasscheck__(subclass)


class _Future(asyncio.Future[Any], metaclass=_FutureType):
    """Stands in for `asyncio.Future`. Calling it on a run's loop asks that loop for a numbered future."""


class _Gathering(_AsyncioGathering):  # type: ignore[misc]
    """The future of a `gather`, hashed by its number."""

    number: int

    def __hash__(self) -> int:
        return self.number


def _gathering(children: Any, *, loop: Any) -> Any:
    """Stand in for the class of `gather`'s future, which asyncio does not ask the loop to make."""
    if not isinstance(loop, NumberingLoop):
        return _AsyncioGathering(children, loop=loop)
    future = _Gathering(children, loop=loop)
    future.number = loop.next_number()
    return future


def _set(*items: Iterable[Any]) -> Any:
    """Stand in for `set` in `asyncio.tasks`, and on a run's loop keep the order of the items.

    `as_completed` makes a set of its coroutines before it starts their tasks.
    """
    if not items or not isinstance(loop := asyncio._get_running_loop(), NumberingLoop):
        return set(*items)
    ordered = dict.fromkeys(*items).keys()
    if len(ordered) > 1 and any(type(item) is _AsyncioFuture and item.get_loop() is loop for item in ordered):
        raise Error(
            "A durable run waits for a future that was made by an imported name `Future`, and a set of such futures "
            "has another order at each replay. Write asyncio.Future(), or call the loop's create_future()."
        )
    return ordered


class _StandIns:
    """Counts the threads that are running a run's function."""

    def __init__(self) -> None:
        self._users = 0
        self._lock = threading.RLock()

    def install(self) -> None:
        with self._lock:
            self._users += 1
            _TASKS["set"], _TASKS["_GatheringFuture"], _ASYNCIO["Future"] = _set, _gathering, _Future

    def remove(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _TASKS["set"], _TASKS["_GatheringFuture"], _ASYNCIO["Future"] = set, _AsyncioGathering, _AsyncioFuture


_stand_ins = _StandIns()
install, remove = _stand_ins.install, _stand_ins.remove
