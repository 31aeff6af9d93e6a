"""`FunctionRun`, which runs an awaiting function in its caller's task, but in a copy of that task's context."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from ..._errors import Return
from ..._observe.stacks import place_in, suspended_frames
from ..._plan.shapes import BINDER
from ..._runtime.context import OPEN_SCOPE
from ..._transport import service
from ..._wire.failures import Failure
from ..execution import Execution
from ..stream import not_a_stream, not_a_value
from .bind_buffer import BindBuffer
from .binder import Binder
from .executor import DynamicExecutor
from .generators import AdoptedGenerators
from .nodes import StreamNode, pop_and_resolve
from .scheduler import EarlyEnding, Scheduler
from .task_groups import withdraw_group_request
from .waits import close_streams

END = object()
"""What `FunctionRun.next_item` returns at the end of the function's stream."""


def start_over() -> None:
    """The `EarlyEnding` of a run that is to be followed by another. The driver recognises it, and never calls it."""


def _return_value(value: object) -> object:
    """With its argument bound, this is the `EarlyEnding` of a run whose function has raised `Return`."""
    return value


class FunctionRun:
    """One run of an awaiting function, with its own scheduler, bind buffer and binder.

    The function has no task of its own. `drive` resumes its coroutine inside the task that awaits the execution, and
    enters the function's context each time. To end the function early, `interrupt` cancels that task, and `drive`
    absorbs the cancellation.
    """

    __slots__ = (
        "_binder",
        "_cancelled_task",
        "_code",
        "_context",
        "_generators",
        "_idle",
        "_task",
        "ending",
        "has_yielded",
        "scheduler",
    )

    def __init__(self, execution: Execution, executor: DynamicExecutor, is_first: bool) -> None:
        self.ending: EarlyEnding | None = None
        """Gives the execution's outcome, if something other than the function's normal end has decided that."""
        self.has_yielded = self._cancelled_task = False
        self._task: asyncio.Task[Any] | None = None
        """The task that is running the function. It is `None` while a generator is suspended at a `yield`."""
        self._code: object = None
        """The function's coroutine or async generator, whose frames tell `state` where it is waiting."""
        self._idle: asyncio.Future[None] | None = None
        """What `_wait_for_the_rest` is waiting on."""
        self.scheduler = scheduler = Scheduler(execution, executor, self)
        scheduler.bind_buffer = bind_buffer = BindBuffer(scheduler, execution.number if is_first else 0)
        self._binder = Binder(scheduler, bind_buffer)
        self._context = contextvars.copy_context()
        self._generators: AdoptedGenerators | None = None

    def open(self) -> None:
        """Register the run with its executor, and set up the function's context. Raise if the graph is closed."""
        executor, execution = self.scheduler.executor, self.scheduler.execution
        executor.running[execution.number] = self
        executor.check_open()
        self._context.run(self._enter, execution)

    def adopt_generators(self) -> AdoptedGenerators:
        """Take charge of the function's async generators, as the loop may shut down while a stream is suspended."""
        self._generators = AdoptedGenerators(self._context)
        return self._generators

    def _enter(self, execution: Execution) -> None:
        BINDER.set(self._binder)
        OPEN_SCOPE.set(self._binder.scope)
        if execution.observer is not None:
            execution.observer.activate()

    # Coroutines that `drive` runs in the function's context

    async def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the function, resolve the nodes in its result, and wait for all its other nodes to finish."""
        scheduler = self.scheduler
        self._code = code = function(*args, **kwargs)
        if type(code) is types.AsyncGeneratorType:
            raise not_a_value(scheduler.executor.plan.name)
        # The result is kept only in a list that `pop_and_resolve` empties, so that its nodes count as dropped.
        results = [await code]
        if type(results[0]) is StreamNode:
            raise not_a_value(scheduler.executor.plan.name)
        self._function_ended()
        # With retries, take the result only when all nodes have finished. Until then, a retry may replace it.
        result = await pop_and_resolve(results, self._wait_for_the_rest if scheduler.executor.caches_outputs else None)
        scheduler.flush()
        if scheduler.running:
            await self._wait_for_the_rest()
        return result

    async def open_stream(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AsyncIterator[Any]:
        """Call the function, and return the async iterator that it is or returns."""
        source = self._code = function(*args, **kwargs)
        if not isinstance(source, AsyncIterator):
            source = await source
        if not isinstance(source, AsyncIterator):
            raise not_a_stream(self.scheduler.executor.plan.name)
        items = aiter(source)
        if type(source) is StreamNode:
            del source  # Drop the node, so that its stream need not be held for other readers.
            self._function_ended(but=items)
        return items

    async def next_item(self, items: AsyncIterator[Any]) -> Any:
        """Return the next item with its nodes resolved.

        After the last, wait for all nodes to finish, and return `END`.
        """
        try:
            return await pop_and_resolve([await anext(items)])
        except StopAsyncIteration:
            pass
        self._function_ended()
        await self._wait_for_the_rest()
        return END

    def _function_ended(self, but: object = None) -> None:
        """Note that the function has ended, and close the streams that it was reading, except the iterator `but`."""
        scheduler = self.scheduler
        scheduler.returned = True
        if scheduler.running:
            close_streams(scheduler, but)
            # Look at every subgraph again: some may have been kept only because the function could still use them.
            scheduler.queue += scheduler.subgraphs

    async def _wait_for_the_rest(self) -> None:
        """Wait until every node has finished, or the run has been interrupted."""
        scheduler = self.scheduler
        scheduler.flush()
        while (scheduler.running or scheduler.bind_buffer.steps) and self.ending is None:
            self._idle = scheduler.loop.create_future()
            await self._idle

    # Running and interrupting the function

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await a coroutine, entering the function's context each time that it is resumed.

        If `ending` is set afterwards, the run has ended early, and the return value means nothing. A cancellation that
        came from `interrupt` is absorbed. One that came from the caller is raised, and `Task.cancelling()` tells the
        two apart.
        """
        self._task = task = asyncio.current_task()
        cancelling = task.cancelling() if task else 0
        run: Callable[..., Any] = self._context.run if self._generators is None else self._generators.run
        send = coroutine.send
        resume: Callable[[Any], Any] = send
        value = None
        scheduler, bind_buffer = self.scheduler, self._binder.bind_buffer
        try:
            while True:
                # Keep the scheduler from scheduling a flush while the function runs. Most awaits flush it themselves
                # and leave nothing to do, so this saves the loop a callback.
                scheduled, scheduler.scheduled = scheduler.scheduled, True
                try:
                    waited = run(resume, value)
                finally:
                    scheduler.scheduled = scheduled
                    if (scheduler.queue or bind_buffer.steps or bind_buffer.fetches) and not scheduled:
                        scheduler.schedule()
                try:
                    resume, value = send, (yield waited)
                except BaseException as error:
                    resume, value = coroutine.throw, error
                    if task and isinstance(error, asyncio.CancelledError):
                        withdraw_group_request(task, coroutine)
        except StopIteration as stop:
            return stop.value
        except Return as returned:
            self.ending = self.ending or functools.partial(_return_value, returned.value)
        except asyncio.CancelledError:
            if self.ending is None or (task and task.cancelling() > cancelling + self._cancelled_task):
                raise
        finally:
            if self._cancelled_task and task:
                self._cancelled_task = False
                task.uncancel()
            # Break reference cycles: each of these may refer to the exception that is passing through this frame.
            self._task = task = value = waited = None

    def interrupt(self, ending: EarlyEnding) -> None:
        """Cancel the function, and make `ending` the execution's outcome. Only the first interruption counts."""
        if self.ending is None and not self.scheduler.over:
            self.ending = ending
            # Defer the cancellation. The task may be running right now, and could leave the function before it next
            # awaits, so that the caller's own code would be cancelled.
            self.scheduler.loop.call_soon(self._cancel_function)

    def start_over(self) -> None:
        self.interrupt(start_over)

    def is_in(self, task: asyncio.Task[Any] | None) -> bool:
        return task is self._task

    def on_idle(self) -> None:
        if self._idle is not None:
            service.wake(self._idle)

    def _cancel_function(self) -> None:
        if self._task is not None:
            self._cancelled_task = self._task.cancel()
        elif not self.scheduler.over:
            # The function is suspended at a `yield`, and its caller may be slow to resume it. Stop its nodes now.
            self.scheduler.abort()

    def graph_closed(self) -> None:
        service.post(self.scheduler.loop, self.scheduler.fail, Failure.closed(self.scheduler.executor.plan.name).error)

    def state(self) -> str:
        if self._task is None:
            return "waiting for its caller to take an item"
        place = place_in(suspended_frames(self._code))
        return "in its function" + (', at File "{}", line {}, in {}'.format(*place) if place else "")

    def close(self, number: int) -> None:
        """Cancel what is left of the run, and free it. `number` is the execution's. This is idempotent."""
        self.scheduler.executor.running.pop(number, None)
        self.scheduler.close()
        self._binder.close()
        self._code = self._generators = self.ending = None
