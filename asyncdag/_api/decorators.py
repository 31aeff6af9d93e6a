"""`method` and `batch`, the decorators for actors' methods.

At run time they only set attributes on the function, which `describe_class` reads when an actor is started. Their
overloads tell type checkers what the method looks like on a handle.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, overload

from .._plan.callables import is_method
from .._plan.specs import BATCH_MARK, GROUP_MARK, READONLY_MARK, SIZE_MARK, Batching
from .actor import check_count
from .typed_methods import (
    Async,
    BatchDecorator,
    Function,
    GeneratorMethod,
    M,
    Method,
    MethodDecorator,
    P,
    R,
    StreamMethod,
)


def _marker(marks: dict[str, object]) -> Callable[[Any], Any]:
    """Return a decorator that sets these attributes on a method, skipping those whose value is `None`."""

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
def method(  # type: ignore[overload-overlap]
    function: Function[P, Iterator[R]], /
) -> GeneratorMethod[P, R, Function[P, Iterator[R]]]: ...
@overload
def method(function: Function[P, Async[R]], /) -> Method[P, R, Function[P, Async[R]]]: ...
@overload
def method(function: Function[P, R], /) -> Method[P, R, Function[P, R]]: ...
def method(function: Any = None, /, *, concurrency_group: str | None = None, readonly: bool = False) -> Any:
    """Set a method's concurrency group and its `readonly` option, and give its calls their static types.

    The decorator is optional, since every public method of an actor can be called. Type checkers need it to know about
    the method's `bind`, `remote`, `options` and `broadcast`. Write `@method` or `@method(...)`.

    Args:
        function: The method, when the decorator is used without parentheses.
        concurrency_group: The group on whose loop the method runs, unless a call names another with `options`. The
            class must declare the group in `concurrency_groups`.
        readonly: Promises that the method does not write to its arguments. As a node, it can then share one copy of a
            large array with other such readers. So can the ranks of a mesh, in any kind of call.

    Returns:
        The function itself, or a decorator that returns it.

    Raises:
        TypeError: The positional argument is not a method.

    Example:
        ```python
        import asyncdag


        class Solver(asyncdag.Actor, concurrency_groups={"compute": 1}):
            @asyncdag.method(concurrency_group="compute")
            def solve(self) -> str:  # It may block, and the default loop goes on.
                return f"solved on {asyncdag.current().group}"


        print(await Solver.remote().solve())
        ```

        ```text
        solved on compute
        ```
    """
    mark = _marker({GROUP_MARK: concurrency_group, READONLY_MARK: True if readonly else None})
    return mark if function is None else mark(function)


def batch(*, max_size: int, max_wait: float, size: Callable[..., float] | None = None) -> BatchDecorator:
    """Mark a method that handles many calls at once: it takes a list for each parameter, and returns a list.

    Callers and nodes pass one item and get one result. The method gets the items that are waiting on its loop, from all
    callers and graphs. A batch starts when it has `max_size` items, or `max_wait` seconds after its first item, once
    its loop is below its concurrency limit. A batch counts as one call against that limit.

    With `size`, `max_size` bounds the sum of the items' sizes, such as their tokens, and not their number. An item that
    is larger than `max_size` runs alone. If `size` raises, or gives anything but a number of 0 or more, only that
    item's call fails.

    An exception in the returned list fails that item alone. An exception that the method raises fails every item, and
    so does a list of the wrong length. A cancelled item is dropped while it waits, and a running batch is cancelled
    only when all of its items are.

    If the method is a generator, it yields a list at each step, and each caller gets a stream. `StopAsyncIteration` in
    a caller's place in the list ends that caller's stream.

    `await self.method(item)` passes one item too. `Class.method(self, items)` runs the function on a whole list, and so
    does `super().method(items)` in a batch method that overrides it.

    Args:
        max_size: The largest number of items in a batch or, with `size`, the largest sum of their sizes.
        max_wait: For how many seconds the first item waits for others.
        size: A plain function, such as `len`, that returns an item's size. It runs in the actor, and takes one call's
            arguments, without `self`.

    Returns:
        The decorator.

    Raises:
        TypeError: `max_size` is not a whole number, or `size` is not a plain function.
        ValueError: `max_size` is below 1, or `max_wait` is not a finite number of 0 or more.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Model(asyncdag.Actor):
            @asyncdag.batch(max_size=2, max_wait=10)
            async def shout(self, texts):
                return [f"{text.upper()} (1 of {len(texts)})" for text in texts]


        model = Model.remote()
        print(await asyncio.gather(model.shout("hey"), model.shout("ho")))
        ```

        ```text
        ['HEY (1 of 2)', 'HO (1 of 2)']
        ```
    """
    if not isinstance(max_wait, int | float) or not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait must be a number of seconds, 0 or more, not {max_wait!r}.")
    if size is not None and (not callable(size) or inspect.iscoroutinefunction(size)):
        raise TypeError(f"size must be a plain function that returns an item's size, such as len, not {size!r}.")
    # The size is in a tuple so that even `None` is set, and hides the size of a method that this one wraps.
    return _marker({BATCH_MARK: Batching(check_count("max_size", max_size), max_wait), SIZE_MARK: (size,)})
