"""`when`, and the `Guard` that it attaches to a method of a remote object."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__asyncdag_guard__"


class Guard(NamedTuple):
    """The condition that a method waits for. `when` sets the first two fields, and `IncrementalIndex` uses all four."""

    holds: Callable[..., object]
    """The predicate. It takes the object and the call's arguments."""
    barrier: bool
    """Whether the call fails, in place of waiting, once an execution of the scope has failed or been cancelled."""
    prepare: str | None = None
    """The name of an idempotent method to call, with the same arguments, before the guard is first tested."""
    rank: Callable[..., int] | None = None
    """Gives a call's priority from its arguments, for a guard that becomes true for lower priorities first.

    Only the waiting call with the lowest value then needs to be tested.
    """


def guarded(guard: Guard) -> Callable[[F], F]:
    """Return a decorator that attaches `guard` to a method."""

    def mark(function: F) -> F:
        setattr(function, _MARK, guard)
        return function

    return mark


def guard_of(method: object) -> Guard | None:
    guard: Guard | None = getattr(method, _MARK, None)
    return guard


def when(guard: Callable[..., object], *, barrier: bool = False) -> Callable[[F], F]:
    """Make calls to a remote object's method wait until a condition is true.

    The guard is tested when a call arrives, and again after each call to the same object. A node that waits for a guard
    does not count against its actor's concurrency limit. Cancelling a waiting call withdraws it, and the method does
    not run.

    Calls that wait with the same small arguments share one test. Thousands of waiting calls with different arguments
    make every call to the object slow.

    Args:
        guard: A function that is called as `guard(self, *args, **kwargs)`, with the object and the call's arguments. It
            must change nothing. If it raises, the call raises that exception.
        barrier: Whether the wait needs every execution of the scope to do its part. Once one of those executions has
            failed for good or been cancelled, the call raises `BrokenStateError` where it would have waited.

    Returns:
        A decorator for the method.

    Raises:
        TypeError: `guard` is not callable.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Total:
            def __init__(self):
                self.numbers = []

            def add(self, number):
                self.numbers.append(number)

            @asyncdag.when(lambda self, count: len(self.numbers) >= count)
            def sum_of(self, count):
                return sum(self.numbers[:count])


        async with asyncdag.open_state() as state:
            total = await state.create("total", Total)
            waiting = asyncio.create_task(total.sum_of(2))
            await total.add(3)
            await total.add(4)
            print(await waiting)
        ```

        ```text
        7
        ```
    """
    if not callable(guard):
        raise TypeError(f"when takes a function of the object and the call's arguments, not {guard!r}.")
    return guarded(Guard(guard, barrier))
