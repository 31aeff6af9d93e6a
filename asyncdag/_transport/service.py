"""The library's own thread and loop, for the work that must go on while users' loops block or close."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import secrets
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

PROCESS = secrets.token_hex(8)
"""Names this process among all that its cluster will ever have."""

TICK_SECONDS = 0.25

tickers: set[Callable[[], None]] = set()
"""Called on the service loop at every tick."""

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_tasks: set[asyncio.Task[Any]] = set()


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None:
        import uvloop

        with _lock:
            if _loop is None:
                new = uvloop.new_event_loop()
                new.call_soon(_tick, context=contextvars.Context())
                thread = threading.Thread(target=new.run_forever, name="asyncdag", daemon=True)
                thread.start()
                atexit.register(_stop, new, thread)  # before `shutdown` is registered, so that it runs after that
                _loop = new
    return _loop


def _stop(running: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    # A uvloop that wakes once the interpreter has gone crashes the process.
    post(running, running.stop)
    thread.join(1.0)


def _tick() -> None:
    asyncio.get_running_loop().call_later(TICK_SECONDS, _tick)
    for ticker in list(tickers):
        ticker()


def post(target: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> bool:
    """Have a loop call something, from any thread or finaliser. Tell whether the loop was still open."""
    try:
        # An empty context, so that nothing of the caller's is seen or kept alive.
        target.call_soon_threadsafe(callback, *args, context=contextvars.Context())
    except RuntimeError:
        return False
    return True


def spawn(
    coroutine: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> concurrent.futures.Future[T]:
    """Run a coroutine on the service loop. Cancelling the future cancels it."""
    context = contextvars.Context() if context is None else context
    return context.run(asyncio.run_coroutine_threadsafe, _owned(coroutine), loop())


async def _owned(coroutine: Coroutine[Any, Any, T]) -> T:
    task = asyncio.current_task()
    assert task is not None
    _tasks.add(task)
    try:
        return await coroutine
    finally:
        _tasks.discard(task)


async def cancel_all() -> None:
    others = _tasks - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def wait(future: concurrent.futures.Future[T]) -> T:
    """Wait for another thread's work. Cancelling the wait leaves the work alone."""
    if not future.done():
        here = asyncio.get_running_loop()
        done = here.create_future()
        future.add_done_callback(lambda _: post(here, wake, done))
        await done
    return future.result()


def wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def resolve(future: concurrent.futures.Future[T], value: T) -> None:
    """Set a result, unless there is one."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(value)
