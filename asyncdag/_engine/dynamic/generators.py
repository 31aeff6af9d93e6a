"""`AdoptedGenerators`, which closes a streaming function's async generators in the function's own context.

These are the function's own generator, and those of its helpers and context managers. A loop that shuts down closes all
the generators that it knows at once, each in a new task and context, where `.bind` in a `finally` block would not work.
So asyncio's generator hooks are replaced while the function runs, and the loop is told of one `AdoptedGenerators`
object instead. The loop also closes the execution's stream, which then closes the generators from the outermost
inwards, in the function's context.
"""

from __future__ import annotations

import asyncio
import contextvars
import sys
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeAlias, cast

from ..._transport import service

_Generator: TypeAlias = AsyncGenerator[Any, Any]


class AdoptedGenerators:
    """The async generators that one run of a function has started. Each keeps this object alive, by its finaliser."""

    __slots__ = ("__weakref__", "_closing", "_context", "_dropped", "_loop_finalizer", "_started")

    def __init__(self, context: contextvars.Context) -> None:
        self._context = context
        self._started: weakref.WeakSet[_Generator] = weakref.WeakSet()
        self._dropped: deque[_Generator] = deque()
        """The unfinished generators that were dropped while the stream was closing."""
        self._closing: asyncio.Future[None] | None = None
        """Set only while `close_stream` runs, and resolved when that ends."""
        register, self._loop_finalizer = sys.get_asyncgen_hooks()
        if register is not None:
            register(cast(_Generator, self))  # The loop needs nothing of a generator but `aclose`.

    def run(self, resume: Callable[[Any], Any], value: Any) -> Any:
        """Run the function in its context until it next awaits, and adopt the generators that it starts meanwhile."""
        hooks = sys.get_asyncgen_hooks()
        try:
            sys.set_asyncgen_hooks(self._started.add, self._finalize)
            return self._context.run(resume, value)
        finally:
            sys.set_asyncgen_hooks(*hooks)
            del value  # Break the reference cycle, if this is the exception that is passing through the frame.

    def _finalize(self, generator: _Generator) -> None:
        """The finaliser hook, which Python calls when an unfinished generator is dropped."""
        if self._closing is not None:
            self._dropped.append(generator)
        else:
            self._give_to_loop(generator)

    def _give_to_loop(self, generator: _Generator) -> None:
        if self._loop_finalizer is not None:
            self._loop_finalizer(generator)

    async def close_stream(self, items: AsyncIterator[Any]) -> None:
        """Close the function's iterator, and then the generators that it leaves unfinished."""
        self._closing = closing = asyncio.get_running_loop().create_future()
        try:
            if hasattr(items, "aclose"):
                await items.aclose()
            while self._dropped:
                await self._dropped.popleft().aclose()
        finally:
            self._closing = None
            service.wake(closing)
            while self._dropped:
                self._give_to_loop(self._dropped.popleft())

    async def aclose(self) -> None:
        """Wait for the stream to close, and close any generators that outlive it. The loop calls this at shutdown."""
        await asyncio.sleep(0)  # The loop starts to close the stream in this same iteration.
        if self._closing is not None:
            await self._closing
        for outcome in await asyncio.gather(*[one.aclose() for one in self._started], return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
