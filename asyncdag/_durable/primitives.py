"""`receive` and `record`, the two functions that are for use inside a durable run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from .._engine.recorder import RECORDER
from .binder import RunBinder
from .tables import check_text

T = TypeVar("T")


async def receive(name: str) -> Any:
    """In a durable run, wait for the next message of this name, and return its value.

    `Run.send` sends messages. They are kept in order until they are received, so one may be sent before the run waits
    for it. A run that only waits uses no process's memory, and can wait for months.

    Cancelling the wait, as `asyncio.timeout` does, leaves the message for a later `receive`.

    Args:
        name: The name that the sender gives to `Run.send`.

    Raises:
        RuntimeError: The code is not in the function of a graph that has a store.

    Example:
        ```python
        import asyncdag


        async def publish(text):
            return text if await asyncdag.receive("approval") else "withdrawn"


        async with asyncdag.open_store("news.db") as store, asyncdag.compile(publish, store=store) as graph:
            run = await graph.start("story-1", "Dog bites man")
            await run.send("approval", True)
            print(await run.result())
        ```

        ```text
        Dog bites man
        ```
    """
    if not isinstance(binder := RECORDER.get(), RunBinder):
        raise RuntimeError("asyncdag.receive() works only in the function of a graph that was compiled with a store.")
    return await binder.mailbox.receive(check_text("A message's name", name))


@overload
async def record(function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
@overload
async def record(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
async def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a local function once, and store its result or its exception for each replay of the run.

    Use it for what would otherwise differ between replays: the time, a UUID or a random number. The function runs on
    the graph's own event loop, outside the run, so an `async def` may use sockets and threads. It is called again only
    if the process ends before its result has been stored. Outside a durable run, `record` just calls the function.

    Cancelling the wait cancels a function that is a coroutine.

    Args:
        function: A plain function, which should be quick, or an `async def`.
        *args: Its arguments. In a run they are copied and checked, like those of a node.
        **kwargs: Its keyword arguments.

    Returns:
        The function's result.

    Raises:
        Error: The result cannot be stored.

    Example:
        ```python
        import uuid

        import asyncdag


        async def make_ticket():
            return await asyncdag.record(uuid.uuid4)


        async with asyncdag.open_store("desk.db") as store, asyncdag.compile(make_ticket, store=store) as graph:
            print(repr(await graph.execute()))
        ```

        ```text
        UUID('...')
        ```
    """
    if not callable(function):
        raise TypeError(f"record takes a function, not a {type(function).__name__}. Write record(f, x) for f(x).")
    call = functools.partial(_call, function)
    if (recorder := RECORDER.get()) is None:
        return await call(*args, **kwargs)
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return await recorder.call(f"record({name})", call, args, kwargs, False)


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    return await result if inspect.isawaitable(result) else result
