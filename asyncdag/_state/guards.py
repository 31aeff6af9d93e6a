"""`when`: a method of a remote object that waits until its guard holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__asyncdag_guard__"


class Guard(NamedTuple):
    holds: Callable[..., object]
    barrier: bool
    prepare: str | None = None
    """A method to call with the same arguments before waiting. Repeating it must be harmless."""
    rank: Callable[..., int] | None = None
    """If the guard opens in this order, only the first waiter needs testing."""


def guarded(guard: Guard) -> Callable[[F], F]:
    def mark(function: F) -> F:
        setattr(function, _MARK, guard)
        return function

    return mark


def guard_of(method: object) -> Guard | None:
    guard: Guard | None = getattr(method, _MARK, None)
    return guard


def when(guard: Callable[..., object], *, barrier: bool = False) -> Callable[[F], F]:
    """Make a remote object's method wait until `guard(self, *args, **kwargs)` holds. The guard must change nothing.

    A `barrier` needs every execution of the scope to do its part: once one has failed or been cancelled, the call
    raises `BrokenStateError` where it would wait.
    """
    if not callable(guard):
        raise TypeError(f"when takes a function of the object and the call's arguments, not {guard!r}.")
    return guarded(Guard(guard, barrier))
