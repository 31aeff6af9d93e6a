"""`Mapper`, which runs a graph over many inputs, a bounded number at a time, for `Graph.map`."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from time import perf_counter
from typing import Any, TypeAlias

from ..._engine.recorder import RECORDER
from ..._engine.scopes import Scopes
from ..._errors import BrokenStateError
from ..._parts import parts
from ..._runtime.context import OPEN_SCOPE
from ..._runtime.limiter import Limiter
from ..._transport import service
from ..._wire.contexts import ScopeName
from .map_inputs import InputTracker
from .progress import ProgressBar

_MAX_READING_SECONDS = 0.001
"""How much time may be spent in the input iterator before the feeder yields to the event loop."""
_YIELD_ITERATIONS = 6
"""Enough iterations of the loop to send an input, and to bring a result from its link to the caller's `async for`."""


Execute: TypeAlias = Callable[[], Awaitable[Any]]


class _Job:
    """One input's execution. Its `outcome` is the result, or the exception if it has `failed`."""

    __slots__ = ("done", "failed", "outcome")

    def __init__(self) -> None:
        self.done = self.failed = False
        self.outcome: Any = None


class Mapper:
    """The state of one `Graph.map`.

    A feeder task reads the inputs, and starts a task for each one's execution. The generator `results` yields the
    outcomes to the caller. It owns all of those tasks, and cancels and awaits them when it ends.
    """

    def __init__(
        self,
        prepare: Callable[[Any], Execute],
        tracker: InputTracker | None,
        concurrency: int,
        ordered: bool,
        return_exceptions: bool,
        progress: ProgressBar | None,
    ) -> None:
        self._progress = progress
        self._prepare = prepare
        self._tracker = tracker
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._window = Limiter(concurrency)
        """Gives backpressure: an input holds a place from before it is read until the caller has taken its result."""
        self._jobs: deque[_Job] = deque()
        """The jobs in the order of their results. If the map is unordered, a job joins only when it is done."""
        self._running: dict[_Job, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._feeding = True
        self._asked_at = self._seconds_reading = 0.0
        """When the latest input was asked for, and the time spent in the iterator since the feeder last yielded."""
        self._input_error: BaseException | None = None
        """What the iterator raised. It is raised after the results of the earlier inputs."""
        self._first_error: BaseException | None = None
        """The first failure of an execution that was not a broken barrier, and so may be what broke the barriers."""
        self._scope = 0
        """The number of the scope that the map opened, or 0 if it shares its caller's."""
        self._barriers_broken = False
        self._closed = False
        """Whether the map has cancelled its tasks. `Task.cancelling()` cannot tell: a `TaskGroup` may increase it."""

    async def results(self, inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
        """Yield `None` to signal the start, as `Stream` expects, and then the results."""
        if self._progress is not None:
            self._progress.open()
        context = contextvars.copy_context()
        scopes = parts[Scopes]
        if scopes.inheritable() is None:
            self._scope = scopes.open()
            context.run(OPEN_SCOPE.set, ScopeName(service.PROCESS, self._scope, outer=scopes.outer()))
        feeder = asyncio.create_task(self._feed(inputs), name="asyncdag map", context=context)
        feeder.add_done_callback(self._end_unstarted_feeder)
        try:
            yield None
            while self._feeding or self._jobs or self._running:
                if self._jobs and self._jobs[0].done:
                    yield self._take()
                    self._window.release()
                else:
                    self._changed.clear()
                    await self._changed.wait()
            if self._input_error is not None:
                raise self._input_error
        finally:
            self._closed = True
            tasks = [feeder, *self._running.values()]
            for task in tasks:
                task.cancel()
            if self._scope:
                scopes.close(self._scope)
            # An exception's traceback leads back to this object, so break those reference cycles.
            self._input_error = self._first_error = None
            self._running.clear()
            while self._jobs:
                self._jobs.pop().outcome = None
            if self._progress is not None:
                self._progress.close()
            await asyncio.wait(tasks)

    def _take(self) -> Any:
        """Remove the next job, and return or raise its outcome."""
        job = self._jobs.popleft()
        try:
            if not job.failed or (self._return_exceptions and isinstance(job.outcome, Exception)):
                return job.outcome
            if isinstance(job.outcome, BrokenStateError):  # The error that broke the barrier is more useful.
                raise self._first_error or self._input_error or job.outcome
            raise job.outcome
        finally:
            job.outcome = None

    async def _feed(self, inputs: Iterable[Any] | AsyncIterable[Any]) -> None:
        """Read the inputs and start their executions. This is the feeder task."""
        try:
            await self._window.acquire()
            self._asked_at = perf_counter()
            if isinstance(inputs, AsyncIterable):
                async for value in inputs:
                    await self._admit(value)
            else:
                for value in inputs:
                    await self._admit(value)
        except BaseException as error:
            if self._must_propagate(error):
                raise
            self._fail_feeding(error)
        finally:
            self._end_feeding()

    def _end_unstarted_feeder(self, feeder: asyncio.Task[None]) -> None:
        """The feeder's done callback. A task that is cancelled before its first step runs none of its own code."""
        if self._feeding:
            self._fail_feeding(asyncio.CancelledError())
            self._end_feeding()

    def _fail_feeding(self, error: BaseException) -> None:
        if not self._closed:
            self._input_error = error
            self._break_barriers()

    def _end_feeding(self) -> None:
        self._feeding = False
        self._changed.set()

    async def _admit(self, value: Any) -> None:
        """Start an execution, and wait until the next input may be read."""
        if self._closed:  # The iterator has swallowed its cancellation.
            raise asyncio.CancelledError
        self._seconds_reading += perf_counter() - self._asked_at
        self._start(value)
        # Without these yields, a slow sync iterator would block the loop until the window was full. The iterator cannot
        # be moved to another thread, because some, like SQLite's cursors, work only on the thread that made them.
        # A durable run's function must not depend on the time that this takes.
        if self._seconds_reading > _MAX_READING_SECONDS and RECORDER.get() is None:
            self._seconds_reading = 0.0
            for _ in range(_YIELD_ITERATIONS):
                await asyncio.sleep(0)
        await self._window.acquire()
        if self._tracker is not None:
            self._tracker.before_next()
        self._asked_at = perf_counter()

    def _break_barriers(self) -> None:
        """Break the barriers of the map's scope, so that no execution waits for an input that has failed.

        A failed call that a node makes does not break barriers by itself, since the node may handle the failure. A map
        is the exception: it breaks them even inside a node.
        """
        if not self._barriers_broken and (scope := parts[Scopes].inheritable()) is not None:
            self._barriers_broken = True
            parts[Scopes].break_scope(scope)

    def _start(self, value: Any) -> None:
        job = _Job()
        if self._ordered:
            self._jobs.append(job)
        try:
            task = asyncio.create_task(self._run(job, self._prepare(value)))
        except Exception as error:  # An input that cannot be prepared fails alone, and the iterator goes on.
            self._fail(job, error)
        else:
            if not job.done:  # An eager task may have ended already.
                self._running[job] = task
                task.add_done_callback(self._fail_unstarted_jobs)

    def _fail_unstarted_jobs(self, _: asyncio.Task[None]) -> None:
        """Fail the jobs whose tasks were cancelled before their first step, and so have recorded no outcome."""
        for job in [job for job, task in self._running.items() if task.cancelled()]:
            self._fail(job, asyncio.CancelledError())

    async def _run(self, job: _Job, execute: Execute) -> None:
        try:
            job.outcome = await execute()
        except BaseException as error:
            if self._must_propagate(error):
                raise
            if not self._closed:
                self._fail(job, error)
        else:
            self._finish(job)

    def _must_propagate(self, error: BaseException) -> bool:
        """Return whether a task must re-raise an exception, and not store it as an outcome.

        `GeneratorExit` always propagates. Once the map is closed nobody reads the outcomes, so a request to end the
        process must propagate too.
        """
        return isinstance(error, GeneratorExit) or (self._closed and isinstance(error, KeyboardInterrupt | SystemExit))

    def _fail(self, job: _Job, error: BaseException) -> None:
        job.outcome, job.failed = error, True
        self._break_barriers()
        if self._first_error is None and not self._return_exceptions and not isinstance(error, BrokenStateError):
            self._first_error = error
        self._finish(job)

    def _finish(self, job: _Job) -> None:
        job.done = True
        if (task := self._running.pop(job, None)) is not None:
            task.remove_done_callback(self._fail_unstarted_jobs)
        if not self._ordered:
            self._jobs.append(job)
        self._changed.set()
        if self._progress is not None:
            self._progress.count(failed=job.failed)
