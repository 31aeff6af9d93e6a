"""The library's own threads, for the work that must go on while users' loops block or close."""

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
from typing import Any, ClassVar, TypeVar

from .._parts import ProcessPart, parts

T = TypeVar("T")

new_process_name = functools.partial(secrets.token_hex, 8)

PROCESS = new_process_name()
"""Names this process among all that its cluster will ever have. A forked child gets another."""

TICK_SECONDS = 0.25

logger = logging.getLogger("asyncdag")


class LoopThread(ProcessPart):
    """A thread that runs a loop. It starts on first use."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self.tasks: set[asyncio.Task[object]] = set()
        self._lock = threading.Lock()

    def start(self) -> asyncio.AbstractEventLoop:
        import uvloop

        with self._lock:
            if self.loop is None:
                new = uvloop.new_event_loop()
                self.thread = threading.Thread(target=new.run_forever, name=self.name, daemon=True)
                self.thread.start()
                self.loop = new
                self._started(new)
            return self.loop

    def _started(self, new: asyncio.AbstractEventLoop) -> None:
        pass


class Background(LoopThread):
    """Runs the executions that belong to none of the caller's loops. Users' values may be unpickled here."""

    name = "asyncdag-background"


class Blocking(LoopThread):
    """Makes the backend's blocking calls, such as those to Ray's GCS, one at a time."""

    name = "asyncdag-blocking"


class Service(LoopThread):
    """Keeps links alive, so nothing that can block may run on it."""

    name = "asyncdag"

    def __init__(self) -> None:
        super().__init__()
        self.tickers: set[Callable[[], None]] = set()

    def _started(self, new: asyncio.AbstractEventLoop) -> None:
        post(new, self._tick)
        atexit.register(_stop_threads)  # before `shutdown` is registered, so that it runs after that

    def _tick(self) -> None:
        running = asyncio.get_running_loop()
        running.call_later(TICK_SECONDS, self._tick)
        for ticker in list(self.tickers):
            running.call_soon(ticker)  # so that one which raises is logged, and stops no other


THREADS = (Background, Service, Blocking)
"""Each may wait for those after it."""


def _running() -> list[LoopThread]:
    return [parts[kind] for kind in THREADS if parts[kind].loop is not None]


def _stop_threads() -> None:
    # A uvloop that wakes once the interpreter has gone crashes the process.
    for one in _running():
        if one.loop is not None and one.thread is not None:
            post(one.loop, one.loop.stop)
            one.thread.join(1.0)


def loop(of: type[LoopThread] = Service) -> asyncio.AbstractEventLoop:
    return parts[of].loop or parts[of].start()


def is_here() -> bool:
    """Return whether this is one of the library's threads."""
    running = asyncio._get_running_loop()
    return any(one.loop is running for one in _running())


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


def spawn(coroutine: Coroutine[Any, Any, T], on: type[LoopThread] = Service) -> concurrent.futures.Future[T]:
    """Run a coroutine on one of the library's loops. Cancelling the future cancels it, but only once it has begun."""
    owned = _owned(coroutine, parts[on].tasks)
    owned.send(None)  # up to where it can catch a cancellation
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, owned, loop(on))


def delegate(coroutine: Coroutine[Any, Any, T], on: type[LoopThread]) -> asyncio.Future[asyncio.Task[T]]:
    """Run a coroutine on one of the library's loops. The future, which is the running loop's, gives the ended task.

    Cancelling the future leaves the work alone. It takes half the time of `spawn` and `wait`.
    """
    here, there, tasks = asyncio.get_running_loop(), loop(on), parts[on].tasks
    ended: asyncio.Future[asyncio.Task[T]] = here.create_future()

    def begin() -> None:
        tasks.add(task := asyncio.Task(coroutine, loop=there))
        task.add_done_callback(end)

    def end(task: asyncio.Task[T]) -> None:
        post(here, lambda: None if ended.done() else ended.set_result(task))
        tasks.discard(task)

    post(there, begin)
    return ended


async def blocking(function: Callable[..., T], *args: object) -> T:
    """Call what may block, off the running loop. Cancelling the wait leaves the call alone."""

    async def call() -> T:
        return function(*args)

    return await wait(spawn(call(), on=Blocking))


def start(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Spawn work that is not expected to raise. If it does, that is logged."""
    future = spawn(coroutine)
    future.add_done_callback(_log_exception)
    return future


def _log_exception(future: concurrent.futures.Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()) is not None:
        logger.error("Background work of asyncdag's failed.", exc_info=error)


async def _owned(coroutine: Coroutine[Any, Any, T], tasks: set[asyncio.Task[object]]) -> T:
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(0)  # the task's first step goes on from here
    task = asyncio.current_task()
    assert task is not None
    if task.cancelling():  # newer Pythons cancel before that step, which would skip the coroutine's `finally`
        task.uncancel()
        task.get_loop().call_soon(task.cancel)
    tasks.add(task)
    try:
        return await coroutine
    finally:
        tasks.discard(task)


def cancel_all() -> None:
    """Cancel all that was spawned, and block until it has ended."""

    async def cancel(tasks: set[asyncio.Task[object]]) -> None:
        others = tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    for one in _running():
        spawn(cancel(one.tasks), on=type(one)).result()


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
