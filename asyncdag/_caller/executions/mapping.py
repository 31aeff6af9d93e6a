"""Running a graph over many inputs, a few at a time."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from time import perf_counter
from typing import Any

from ..._actor.context import OPEN_SCOPE, ScopeName
from ..._actor.limits import Limiter
from ..._errors import BrokenStateError
from ..._parts import parts
from ..._transport import service
from .scopes import Scopes

_READING_SECONDS = 0.001
_TURNS = 6
"""Enough turns of the loop to send an input, and to take a result from its link to the caller's `async for`."""


class _Job:
    __slots__ = ("done", "failed", "outcome")

    def __init__(self) -> None:
        self.done = self.failed = False
        self.outcome: Any = None


class Mapper:
    def __init__(
        self, execute: Callable[[Any], Awaitable[Any]], concurrency: int, ordered: bool, return_exceptions: bool
    ) -> None:
        self._execute = execute
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._room = Limiter(concurrency)  # a result holds its place until the caller has taken it
        self._jobs: deque[_Job] = deque()
        """In the order that they are to be given."""
        self._running: dict[_Job, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._feeding = True
        self._asked_at = self._reading = 0.0
        """When the inputs were last asked for one, and how long they have taken since the loop last had its turns."""
        self._input_error: BaseException | None = None
        self._first_error: BaseException | None = None
        self._scope = 0
        self._broke = False

    async def results(self, inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
        """Yield once when started, and then the results."""
        context = contextvars.copy_context()
        scopes = parts[Scopes]
        if scopes.inheritable() is None:
            self._scope = scopes.open()
            context.run(OPEN_SCOPE.set, ScopeName(service.PROCESS, self._scope, outer=scopes.outer()))
        feeder = asyncio.create_task(self._feed(inputs), name="asyncdag map", context=context)
        try:
            yield None
            while self._feeding or self._jobs or self._running:
                if self._jobs and self._jobs[0].done:
                    yield self._take()
                    self._room.release()
                else:
                    self._changed.clear()
                    await self._changed.wait()
            if self._input_error is not None:
                raise self._input_error
        finally:
            tasks = [feeder, *self._running.values()]
            for task in tasks:
                task.cancel()
            if self._scope:
                scopes.close(self._scope)
            await asyncio.wait(tasks)

    def _take(self) -> Any:
        job = self._jobs.popleft()
        if not job.failed or (self._return_exceptions and isinstance(job.outcome, Exception)):
            return job.outcome
        if isinstance(job.outcome, BrokenStateError):  # what broke the barrier says more
            raise self._first_error or self._input_error or job.outcome
        raise job.outcome

    async def _feed(self, inputs: Iterable[Any] | AsyncIterable[Any]) -> None:
        try:
            await self._room.acquire()
            self._asked_at = perf_counter()
            if isinstance(inputs, AsyncIterable):
                async for value in inputs:
                    await self._admit(value)
            else:
                for value in inputs:
                    await self._admit(value)
        except BaseException as error:
            if isinstance(error, GeneratorExit) or _being_cancelled():
                raise
            self._input_error = error
            self._break_barriers()
        finally:
            self._feeding = False
            self._changed.set()

    async def _admit(self, value: Any) -> None:
        """Start an execution, and wait until the next input may be read."""
        self._reading += perf_counter() - self._asked_at
        self._start(value)
        # An iterator that blocks would hold the loop until the window is full. It cannot be moved to a thread, as some
        # belong to their own, like SQLite's cursors.
        if self._reading > _READING_SECONDS:
            self._reading = 0.0
            for _ in range(_TURNS):
                await asyncio.sleep(0)
        await self._room.acquire()
        self._asked_at = perf_counter()

    def _break_barriers(self) -> None:
        """Break the scope's barriers. Only a map does so inside a node, which may deal with another call's failure."""
        if not self._broke and (scope := parts[Scopes].inheritable()) is not None:
            self._broke = True
            parts[Scopes].break_scope(scope)

    def _start(self, value: Any) -> None:
        job = _Job()
        self._running[job] = asyncio.create_task(self._run(job, value))
        if self._ordered:
            self._jobs.append(job)

    async def _run(self, job: _Job, value: Any) -> None:
        try:
            job.outcome = await self._execute(value)
        except BaseException as error:
            if isinstance(error, GeneratorExit) or _being_cancelled():
                raise
            job.outcome, job.failed = error, True
            self._break_barriers()
            if self._first_error is None and not self._return_exceptions and not isinstance(error, BrokenStateError):
                self._first_error = error
        job.done = True
        del self._running[job]
        if not self._ordered:
            self._jobs.append(job)
        self._changed.set()


def _being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
