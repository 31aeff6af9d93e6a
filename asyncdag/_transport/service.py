"""The library's own thread and loop, for the work that must go on while users' loops block or close."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import secrets
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from .._parts import ProcessPart, parts

T = TypeVar("T")

new_process_name = functools.partial(secrets.token_hex, 8)

PROCESS = new_process_name()
"""Names this process among all that its cluster will ever have. A forked child gets another."""

TICK_SECONDS = 0.25

logger = logging.getLogger("asyncdag")


class Service(ProcessPart):
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.tickers: set[Callable[[], None]] = set()
        self.tasks: set[asyncio.Task[object]] = set()
        self._lock = threading.Lock()

    def start(self) -> asyncio.AbstractEventLoop:
        import uvloop

        with self._lock:
            if self.loop is None:
                new = uvloop.new_event_loop()
                new.call_soon(self._tick, context=contextvars.Context())
                thread = threading.Thread(target=new.run_forever, name="asyncdag", daemon=True)
                thread.start()
                atexit.register(_stop, new, thread)  # before `shutdown` is registered, so that it runs after that
                self.loop = new
            return self.loop

    def _tick(self) -> None:
        running = asyncio.get_running_loop()
        running.call_later(TICK_SECONDS, self._tick)
        for ticker in list(self.tickers):
            running.call_soon(ticker)  # so that one which raises is logged, and stops no other


def _stop(running: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    # A uvloop that wakes once the interpreter has gone crashes the process.
    if thread.is_alive():
        post(running, running.stop)
        thread.join(1.0)


def loop() -> asyncio.AbstractEventLoop:
    return parts[Service].loop or parts[Service].start()


def is_here() -> bool:
    """Return whether this is the service thread."""
    running = asyncio._get_running_loop()
    return running is not None and running is parts[Service].loop


def tickers() -> set[Callable[[], None]]:
    """Return the functions that are called on the service loop at every tick."""
    return parts[Service].tickers


def call_later(delay: float, callback: Callable[..., object], *args: object) -> None:
    """From any thread or finaliser: have the service loop call something."""
    post(loop(), loop().call_later, delay, callback, *args)


def post(target: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> bool:
    """Have a loop call something, from any thread or finaliser. Return whether the loop was still open."""
    try:
        # An empty context, so that nothing of the caller's is seen or kept alive.
        target.call_soon_threadsafe(callback, *args, context=contextvars.Context())
    except RuntimeError:
        return False
    return True


def spawn(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Run a coroutine on the service loop. Cancelling the future cancels it."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, _owned(coroutine), loop())


def start(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Spawn work that is not expected to raise. If it does, that is logged."""
    future = spawn(coroutine)
    future.add_done_callback(_log_exception)
    return future


def _log_exception(future: concurrent.futures.Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()) is not None:
        logger.error("Background work of asyncdag's failed.", exc_info=error)


async def _owned(coroutine: Coroutine[Any, Any, T]) -> T:
    task, tasks = asyncio.current_task(), parts[Service].tasks
    assert task is not None
    tasks.add(task)
    try:
        return await coroutine
    finally:
        tasks.discard(task)


async def cancel_all() -> None:
    others = parts[Service].tasks - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def turn() -> None:
    """Wait until the service loop has finished what it is doing now."""
    await wait(spawn(asyncio.sleep(0)))


async def wait(future: concurrent.futures.Future[T]) -> T:
    """Wait for another thread's work. Cancelling the wait leaves the work alone."""
    if not future.done():
        here = asyncio.get_running_loop()
        done = here.create_future()
        future.add_done_callback(lambda _: post(here, wake, done))
        await done
    return future.result()


def wake(future: asyncio.Future[None]) -> None:
    """Set a future's result, unless it has one or its loop has closed."""
    if not future.done():
        try:
            future.set_result(None)
        except RuntimeError:
            if not future.get_loop().is_closed():
                raise


def resolve(future: concurrent.futures.Future[T], value: T) -> None:
    """Set a result, unless there is one."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(value)
