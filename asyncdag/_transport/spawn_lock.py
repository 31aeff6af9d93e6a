"""A lock that lets several uvloops in one process start subprocesses safely.

While uvloop spawns a process, it keeps its state in globals and runs Python's fork hooks, during which the GIL can pass
to another thread. If a second loop begins to spawn at that moment, it raises `RuntimeError`, and the pipes that it has
created so far leak into the first loop's child. So each uvloop that has a hub is patched to spawn under one
process-wide lock, which is never held while a coroutine is suspended.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any, Self

from .._parts import ProcessPart, parts

_METHODS = ("subprocess_exec", "subprocess_shell")


class SpawnLock(ProcessPart):
    def __init__(self) -> None:
        self.lock = threading.RLock()


class _Locked:
    """An awaitable that runs a coroutine, and holds the spawn lock from each resumption to the next suspension."""

    __slots__ = ("_coroutine", "close", "throw")

    def __init__(self, coroutine: Coroutine[Any, None, Any]) -> None:
        self._coroutine = coroutine
        self.throw, self.close = coroutine.throw, coroutine.close

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with parts[SpawnLock].lock:
            return self._coroutine.send(None)


async def _spawn(method: Callable[..., Coroutine[Any, None, Any]], /, *args: Any, **kwds: Any) -> Any:
    return await _Locked(method(*args, **kwds))


def install(loop: asyncio.AbstractEventLoop) -> None:
    """Patch a uvloop so that it spawns under the lock. asyncio's own loops need no lock, and are left alone."""
    import uvloop

    for name in _METHODS if isinstance(loop, uvloop.Loop) else ():
        vars(loop).setdefault(name, functools.partial(_spawn, getattr(loop, name)))


def uninstall(loop: asyncio.AbstractEventLoop) -> None:
    """Undo `install`, whose patches put the loop in a reference cycle."""
    for name in _METHODS:
        if getattr(vars(loop).get(name), "func", None) is _spawn:
            del vars(loop)[name]


_SPAWNERS = (_spawn.__code__, asyncio.create_subprocess_exec.__code__, asyncio.create_subprocess_shell.__code__)


def only_execs(caller: FrameType | None) -> bool:
    """Return whether a fork comes from uvloop starting a program, so that the child will run none of the user's code.

    `caller` is the frame below the fork hook. The check is needed because uvloop, unlike `subprocess`, runs Python's
    fork hooks even when there is no `preexec_fn`.
    """
    if caller is not None and caller.f_code is _Locked.__next__.__code__:
        caller = caller.f_back
    return caller is not None and caller.f_code in _SPAWNERS and caller.f_locals["kwds"].get("preexec_fn") is None
