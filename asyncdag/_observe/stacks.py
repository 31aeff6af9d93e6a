"""Where a task is in the user's code. It is read from another thread, so that a blocked loop need not help."""

from __future__ import annotations

import asyncio
import gc
import sys
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType

_NOT_THE_USERS = sys.stdlib_module_names | {"asyncdag"}


def running_frames(task: asyncio.Task[None], thread: int) -> list[FrameType]:
    """Return the frames of a task that its thread is running now, outermost first. Of any other task, none."""
    if asyncio.current_task(task.get_loop()) is not task:
        return []
    root = getattr(task.get_coro(), "cr_frame", None)
    frames = []
    frame = sys._current_frames().get(thread)
    while frame is not None and frame is not root:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1] if frame is not None else []


def suspended_frames(awaited: object) -> Iterator[FrameType]:
    """Follow a chain of awaits, outermost first."""
    while awaited is not None:
        frame = None
        if isinstance(awaited, CoroutineType):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif isinstance(awaited, AsyncGeneratorType):
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif isinstance(awaited, GeneratorType):
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        elif type(awaited).__name__ in ("async_generator_asend", "async_generator_athrow"):
            awaited = gc.get_referents(awaited)[0]  # no attribute leads to its generator
        else:
            return
        if frame is not None:
            yield frame


def place_in(frames: list[FrameType]) -> tuple[str, int, str] | None:
    """Return the file, line and function of the innermost frame that is in no library, other than the method's own."""
    frames = [frame for frame in frames if _package(frame) not in _NOT_THE_USERS]
    for frame in reversed(frames):
        if _package(frame) == _package(frames[0]) or "-packages" not in frame.f_code.co_filename:
            return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
