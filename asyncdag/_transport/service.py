"""The library's own threads, and functions that run work on them and wait across threads.

Some work must go on while users' loops are blocked or closed. A process has up to four threads for it, each with an
event loop:

- `Service` runs handshakes, heartbeats and other periodic work. It is the default wherever a thread can be chosen.
- `Blocking` makes the backend's blocking calls, so that the service loop never blocks.
- `Guest` runs sequential graphs.
- `Background` repeats pools' sticky broadcasts, and runs the local backend's `.remote()` calls.

`spawn`, `start` and `blocking` run work on these threads, and `wait` awaits the result from any loop. `post` schedules
a callback on any loop, from any thread.
"""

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
from typing import Any, ClassVar, Protocol, TypeVar

from .._parts import ProcessPart, parts
from .guest_loop import GuestLoop

T = TypeVar("T")

new_process_name = functools.partial(secrets.token_hex, 8)

PROCESS = new_process_name()
"""A random name that no other process of the cluster will ever have. A forked child gets a new one."""

TICK_SECONDS = 0.25
"""How often the service loop calls the functions in `tickers()`."""

logger = logging.getLogger("asyncdag")


class LoopThread(ProcessPart):
    """Base class of the library's daemon threads. Each runs one event loop, and is started on first use."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self.tasks: set[asyncio.Task[object]] = set()
        """The unfinished tasks that `spawn` has started on this loop."""
        self._lock = threading.Lock()

    def start(self) -> asyncio.AbstractEventLoop:
        """Start the thread unless it has been started, and return its loop."""
        with self._lock:
            if self.loop is None:
                new = self._new_loop()
                self.thread = threading.Thread(target=new.run_forever, name=self.name, daemon=True)
                contextvars.Context().run(self.thread.start)  # The thread is no part of the call that first needs it.
                self.loop = new
                self._started(new)
            return self.loop

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        import uvloop

        return uvloop.new_event_loop()

    def _started(self, new: asyncio.AbstractEventLoop) -> None:
        """Let a subclass act once, just after the thread has started."""


class Background(LoopThread):
    """Runs calls for which no user's loop waits. Users' values may be unpickled here."""

    name = "asyncdag-background"


class Guest(LoopThread):
    """Runs the attempts of sequential graphs. The loops that wait for those attempts do most of this loop's I/O."""

    name = "asyncdag-guest"

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        return GuestLoop()


class Blocking(LoopThread):
    """Makes the backend's blocking calls, such as those to Ray's GCS, one at a time."""

    name = "asyncdag-blocking"


class Service(LoopThread):
    """Runs handshakes, heartbeats and the tickers. Links depend on it to stay alive, so nothing here may block."""

    name = "asyncdag"

    def __init__(self) -> None:
        super().__init__()
        self.tickers: set[Callable[[], None]] = set()

    def _started(self, new: asyncio.AbstractEventLoop) -> None:
        post(new, self._tick)
        # `atexit` runs its functions in reverse order. `shutdown` is registered later, and so still has the threads.
        atexit.register(_stop_threads)

    def _tick(self) -> None:
        running = asyncio.get_running_loop()
        running.call_later(TICK_SECONDS, self._tick)
        for ticker in list(self.tickers):
            running.call_soon(ticker)  # Separately, so that a ticker that raises is logged and stops no other.


THREADS = (Background, Guest, Service, Blocking)
"""The threads in the order in which they are stopped. Work on one thread may wait for the threads after it."""


def _running() -> list[LoopThread]:
    return [parts[kind] for kind in THREADS if parts[kind].loop is not None]


def _stop_threads() -> None:
    """Stop the threads at exit, because a uvloop that wakes after the interpreter has gone crashes the process."""
    for one in _running():
        if one.loop is not None and one.thread is not None:
            post(one.loop, one.loop.stop)
            one.thread.join(1.0)


def loop(of: type[LoopThread] = Service) -> asyncio.AbstractEventLoop:
    """Return the loop of one of the library's threads, and start the thread if necessary."""
    return parts[of].loop or parts[of].start()


def is_here() -> bool:
    """Return whether the calling code runs on one of the library's threads."""
    running = asyncio._get_running_loop()
    return any(one.loop is running for one in _running())


def tickers() -> set[Callable[[], None]]:
    """Return the set of functions that the service loop calls every `TICK_SECONDS`. Callers may change the set."""
    return parts[Service].tickers


def call_later(delay: float, callback: Callable[..., object], *args: object) -> None:
    """Schedule a callback on the service loop after a delay. Any thread or finaliser may call this function."""
    post(loop(), loop().call_later, delay, callback, *args)


def post(target: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> bool:
    """Schedule a callback on a loop, from any thread or finaliser. Return `False` if the loop has closed."""
    try:
        # Use an empty context, so that the callback neither sees the caller's context variables nor keeps them alive.
        target.call_soon_threadsafe(callback, *args, context=contextvars.Context())
    except RuntimeError:
        return False
    return True


def spawn(coroutine: Coroutine[Any, Any, T], on: type[LoopThread] = Service) -> concurrent.futures.Future[T]:
    """Run a coroutine as a task on one of the library's loops, in an empty context.

    Cancelling the returned future cancels the task. The coroutine always starts before the cancellation reaches it, so
    its `finally` blocks run.
    """
    owned = _owned(coroutine, parts[on].tasks)
    owned.send(None)  # Advance the wrapper to its first `await`, where it can catch a cancellation.
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, owned, loop(on))


async def blocking(function: Callable[..., T], *args: object) -> T:
    """Call a blocking function on the `Blocking` thread, and return its result. Cancelling does not stop the call."""

    async def call() -> T:
        return function(*args)

    return await wait(spawn(call(), on=Blocking))


def start(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Run a coroutine on the service loop, as `spawn` does, and log any exception that it raises."""
    future = spawn(coroutine)
    future.add_done_callback(_log_exception)
    return future


def _log_exception(future: concurrent.futures.Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()) is not None:
        logger.error("Background work of asyncdag's failed.", exc_info=error)


async def _owned(coroutine: Coroutine[Any, Any, T], tasks: set[asyncio.Task[object]]) -> T:
    """Await a coroutine, keeping its task in `tasks` meanwhile. An early cancellation is put off until it starts."""
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(0)  # `spawn` has run the code up to here. The task's first step resumes from here.
    task = asyncio.current_task()
    assert task is not None
    # Newer Pythons can cancel the task before its first step, which would skip the coroutine's `finally` blocks.
    if task.cancelling():
        task.uncancel()
        task.get_loop().call_soon(task.cancel)
    tasks.add(task)
    try:
        return await coroutine
    except asyncio.CancelledError:
        pass
    finally:
        tasks.discard(task)
        del task  # Break a reference cycle: the task will hold the exception, whose traceback holds this frame.
    # Raise a new exception, to avoid a reference cycle. The frames in the first one's traceback may hold the future,
    # which holds the task.
    raise asyncio.CancelledError


def unhosted() -> contextlib.AbstractContextManager[None]:
    """Return a context manager inside which this thread may block while it waits for the guest loop.

    This works even in a signal handler that has interrupted `GuestLoop.host`. See `GuestLoop.unhosted`.
    """
    guest = parts[Guest].loop
    return guest.unhosted() if isinstance(guest, GuestLoop) else contextlib.nullcontext()


def cancel_all() -> None:
    """Cancel every task that `spawn` has started, and block until all of them have ended."""

    async def cancel(tasks: set[asyncio.Task[object]]) -> None:
        others = tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    for one in _running():
        spawn(cancel(one.tasks), on=type(one)).result()


async def checkpoint() -> None:
    """Wait until the service loop has run the callbacks that it is running or has ready at this moment."""
    await wait(spawn(asyncio.sleep(0)))


def waiters_of(future: concurrent.futures.Future[Any]) -> dict[asyncio.Future[None], None]:
    """Return the set of asyncio futures to wake when `future` is done.

    All waits for one future share a single done callback. A `concurrent.futures.Future` cannot remove a callback, so a
    callback for each wait would leak whenever a wait was cancelled.
    """
    waiters: dict[asyncio.Future[None], None] = {}

    def wake_all(_: object) -> None:
        for waiter in list(waiters):
            post(waiter.get_loop(), wake, waiter)

    found: dict[asyncio.Future[None], None] = vars(future).setdefault("_asyncdag_waiters", waiters)
    if found is waiters:
        future.add_done_callback(wake_all)
    return found


async def wait(future: concurrent.futures.Future[T]) -> T:
    """Wait for another thread's future, and return its result. Cancelling the wait does not cancel the future."""
    if not future.done():
        done, waiters = asyncio.get_running_loop().create_future(), waiters_of(future)
        try:
            waiters[done] = None
            # Check again after registering: either this thread sees the result, or the other thread sees the waiter.
            if not future.done():
                await done
        finally:
            waiters.pop(done, None)
    try:
        return future.result()
    finally:
        del future  # Break a reference cycle: the future holds the exception, whose traceback holds this frame.


class Waiter(Protocol):
    """The methods of `asyncio.Future` that are needed to wake a waiter, so that other objects can stand in for one."""

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...

    def get_loop(self) -> asyncio.AbstractEventLoop: ...


def wake(future: Waiter) -> None:
    """Set a future's result to `None`, unless the future is done or its loop has closed."""
    if not future.done():
        try:
            future.set_result(None)
        except RuntimeError:
            if not future.get_loop().is_closed():
                raise


def resolve(future: concurrent.futures.Future[T], value: T) -> None:
    """Set a concurrent future's result, unless the future is done."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(value)
