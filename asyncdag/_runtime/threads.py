"""Makes a thread's work part of the call that started it, so that a retry of the call does not repeat its effects.

A task inherits its starter's context variables, and so finds its call in `CURRENT`. A `threading.Thread` and a job of a
`ThreadPoolExecutor` inherit nothing, and Python has no hook for either. So an actor's process wraps `Thread.start` and
`ThreadPoolExecutor.submit`. The wrappers pass on a single value, the call's `Parent`, and only if a retry may repeat
the call. In every other case they just call the original methods.
"""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from .context import CURRENT
from .steps import Parent

THREAD_PARENT: ContextVar[Parent | None] = ContextVar("asyncdag.thread_parent", default=None)
"""In a thread or an executor's job that a repeatable call has started: the source of ids for that call's work.

Tasks inherit it, including those that the thread starts with `asyncio.run_coroutine_threadsafe`.
"""


class _Submitting(threading.local):
    is_active = False
    """Whether this thread is in `ThreadPoolExecutor.submit`. A worker that starts there goes on to run other calls'
    jobs, and so must have no parent of its own."""


_submitting = _Submitting()


@functools.cache
def follow_threads() -> None:
    """Install the wrappers, for the rest of the process's life. Wrapping twice, in a race, does no harm."""
    threading.Thread.start = _wrap_start(threading.Thread.start)  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = _wrap_submit(ThreadPoolExecutor.submit)  # type: ignore[method-assign]


def _repeatable_parent() -> Parent | None:
    """Return the parent of the work that the running code starts, if a retry may do that work again."""
    if (activity := CURRENT.get()) is None:
        return THREAD_PARENT.get()
    return activity.as_parent() if activity.may_be_repeated() else None


def _run_for(parent: Parent, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = THREAD_PARENT.set(parent)
    try:
        return function(*args, **kwargs)
    finally:
        THREAD_PARENT.reset(token)


def _wrap_start(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        if _submitting.is_active or thread.ident is not None or (parent := _repeatable_parent()) is None:
            return original(thread, *args, **kwargs)
        run, own_run = thread.run, vars(thread).get("run")

        def restore() -> None:
            """Take the replacement off the thread, since the two are in a reference cycle."""
            if own_run is None:
                vars(thread).pop("run", None)
            else:
                vars(thread)["run"] = own_run

        def run_for_parent(_: threading.Thread) -> None:
            restore()
            _run_for(parent, run)

        # The replacement is a bound method, as other libraries that wrap `start` expect `run` to be.
        vars(thread)["run"] = types.MethodType(run_for_parent, thread)
        try:
            return original(thread, *args, **kwargs)
        except RuntimeError:  # The system has refused another thread.
            restore()
            raise

    return start


def _wrap_submit(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def submit(executor: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (parent := _repeatable_parent()) is None or _pickles_jobs(executor):
            return original(executor, function, *args, **kwargs)
        was_active, _submitting.is_active = _submitting.is_active, True
        try:
            return original(executor, functools.partial(_run_for, parent, function), *args, **kwargs)
        finally:
            _submitting.is_active = was_active

    return submit


def _pickles_jobs(executor: ThreadPoolExecutor) -> bool:
    """Return whether this is Python 3.14's `InterpreterPoolExecutor`, whose jobs cannot be given a `Parent`."""
    return any(base.__module__ == "concurrent.futures.interpreter" for base in type(executor).__mro__)
