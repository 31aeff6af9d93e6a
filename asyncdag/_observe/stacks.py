"""Finds the line of the user's code that a task has reached.

These functions work from another thread, so they need no help from a loop that is blocked.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import sys
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

_NOT_THE_USERS = sys.stdlib_module_names | {"asyncdag"}
_WRAPPERS = ("async_generator_asend", "async_generator_athrow", "anext_awaitable", "coroutine_wrapper")
"""The names of CPython's internal awaitables that wrap a generator or a coroutine."""


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keep the garbage collector from running while Python makes frame objects for another thread's frames.

    Python 3.11 may collect at any allocation. A finaliser can then release the GIL, and the other thread can leave the
    frame that is being wrapped, which crashes or deadlocks the process.
    """
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    try:
        if must_pause:
            gc.disable()
        yield
    finally:
        if must_pause:
            gc.enable()


@_collector_paused()
def running_frames(task: asyncio.Task[Any], thread: int) -> list[FrameType]:
    """Return a task's frames, outermost first, if its thread is running the task at this moment. Otherwise `[]`."""
    if asyncio.current_task(task.get_loop()) is not task:
        return []
    root, frames = getattr(task.get_coro(), "cr_frame", None), thread_frames(thread)
    return frames[frames.index(root) :] if root in frames else []


@_collector_paused()
def thread_frames(thread: int) -> list[FrameType]:
    """Return the frames that a thread is running at this moment, outermost first."""
    frames = []
    frame = sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


@_collector_paused()
def suspended_frames(awaited: object) -> list[FrameType]:
    """Return the frames of a suspended coroutine or generator and of all that it awaits, outermost first."""
    frames = []
    while awaited is not None:
        frame = None
        if isinstance(awaited, CoroutineType):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif isinstance(awaited, AsyncGeneratorType):
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif isinstance(awaited, GeneratorType):
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        elif type(awaited).__name__ in _WRAPPERS:
            awaited = gc.get_referents(awaited)[0]  # The wrapper has no attribute that leads to what it wraps.
        else:
            break
        if frame is not None:
            frames.append(frame)
    return frames


def place_in(frames: list[FrameType]) -> tuple[str, int, str] | None:
    """Return the file, line and function of the innermost frame that is the user's code, or `None`.

    Frames of asyncdag and the standard library never count. Frames of an installed package count only if the outermost
    remaining frame, which is normally the method's, is in the same package.
    """
    frames = [frame for frame in frames if package_of(frame) not in _NOT_THE_USERS]
    for frame in reversed(frames):
        if package_of(frame) == package_of(frames[0]) or "-packages" not in frame.f_code.co_filename:
            return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    return None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
