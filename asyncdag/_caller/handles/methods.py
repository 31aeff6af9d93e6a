"""The decorators for actors' methods. They only mark a function, and tell type checkers what a handle makes of it."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable
from typing import Any, overload

from ..._graph.callables import is_method
from ..._graph.specs import BATCH_MARK, GROUP_MARK, READONLY_MARK, Batching
from .actors import check_count
from .signatures import Async, BatchDecorator, Function, M, Method, MethodDecorator, P, R, StreamMethod


def _marker(marks: dict[str, object]) -> Callable[[Any], Any]:
    def mark(function: Any) -> Any:
        if not is_method(function):
            raise TypeError(f"This decorator takes a method, or options by keyword, not {function!r}.")
        for name, value in marks.items():
            if value is not None:
                setattr(getattr(function, "__func__", function), name, value)
        return function

    return mark


@overload
def method(*, concurrency_group: str | None = None, readonly: bool = False) -> MethodDecorator: ...
@overload
def method(function: M, /) -> M: ...
@overload
def method(  # type: ignore[overload-overlap]
    function: Function[P, AsyncIterator[R]], /
) -> StreamMethod[P, R, Function[P, AsyncIterator[R]]]: ...
@overload
def method(function: Function[P, Async[R]], /) -> Method[P, R, Function[P, Async[R]]]: ...
@overload
def method(function: Function[P, R], /) -> Method[P, R, Function[P, R]]: ...
def method(function: Any = None, /, *, concurrency_group: str | None = None, readonly: bool = False) -> Any:
    """Set a method's concurrency group, and give its `.bind` and `.remote` their static types.

    `readonly` says that it does not write to its arguments, so it can share a large one with other such readers.
    """
    mark = _marker({GROUP_MARK: concurrency_group, READONLY_MARK: True if readonly else None})
    return mark if function is None else mark(function)


def batch(*, max_size: int, max_wait: float) -> BatchDecorator:
    """Mark a method from lists to a list. Callers and nodes pass one item for each, and it gets those that are waiting.

    An async generator yields a list at each step, and `StopAsyncIteration` in that ends one caller's stream.

    A batch starts when it has `max_size` items, or `max_wait` seconds after its first, once a slot is free.
    """
    if not isinstance(max_wait, int | float) or not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait must be a number of seconds, 0 or more, not {max_wait!r}.")
    return _marker({BATCH_MARK: Batching(check_count("max_size", max_size), max_wait)})
