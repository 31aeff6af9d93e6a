"""One run of an awaiting function: in the task that awaits it, and in a copy of that task's context."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import types
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from ..._actor.context import OPEN_SCOPE, ScopeName
from ..._codec.failures import Failure
from ..._errors import Return
from ..._graph.shapes import BINDER
from ..._observe.stacks import place_in, suspended_frames
from ..._protocol.addresses import LoopAddress
from ..._transport import service
from ..executions.iterators import not_a_stream, not_a_value
from .agendas import Ending
from .binding import Binder
from .executors import AwaitingExecutor
from .nodes import StreamNode, resolve
from .stretches import Stretches
from .waits import close_streams

_END = object()
_HERE = LoopAddress()


class AwaitingExecution(Binder):
    executor: AwaitingExecutor

    _begun = _cancelled_its_task = False
    _task: asyncio.Task[Any] | None = None
    """The one that is inside the function."""
    _ending: Ending | None = None
    _code: object = None
    """The function's coroutine or generator."""

    def __init__(
        self, executor: AwaitingExecutor, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(executor, (), args)
        self._function = function
        self._kwargs = kwargs

    async def run(self) -> Any:
        try:
            if not self.begin():
                await self.wait_for_admission()
            self._open()
            result = await self._drive(self._call())
            if self._ending is not None:
                result = self._ending()
            self.end()
        except BaseException as error:
            self.fail(error)
            raise
        return result

    async def stream(self, holder: object) -> AsyncGenerator[Any, None]:
        try:
            if not self.begin():
                await self.wait_for_admission()
            self._open()
            items = await self._drive(self._open_stream())
            try:
                yield None
                while self._ending is None:
                    item = await self._drive(self._next(items))
                    if item is _END or self._ending is not None:
                        break
                    yield item
            finally:
                if hasattr(items, "aclose"):
                    await self._drive(items.aclose())
            last = [] if self._ending is None else [self._ending()]
            self.end()
        except BaseException as error:
            self.fail(error)
            raise
        for value in last:
            yield value

    def _open(self) -> None:
        executor = self.executor
        self.stretches = Stretches(self, executor, self._interrupt)
        self._context = contextvars.copy_context()
        self._begun = True
        executor.running[self.number] = self
        executor.check_open()
        if executor.keeps:
            self.open_ledger()
        if self.propagated or self.observer:
            self.capture_variables()
        self.own_scope = tuple.__new__(ScopeName, self.inherited or (service.PROCESS, self.scope, _HERE, self.outer))
        self._context.run(self._enter)

    def _enter(self) -> None:
        BINDER.set(self)
        OPEN_SCOPE.set(self.own_scope)
        if self.observer is not None:
            self.observer.activate()

    # In the function's context

    async def _call(self) -> Any:
        self._code = code = self._function(*self.args, **self._kwargs)
        if type(code) is types.AsyncGeneratorType:
            raise not_a_value(self.plan.name)
        results = [await code]
        if type(results[0]) is StreamNode:
            raise not_a_value(self.plan.name)
        self._function_ended()
        result = await resolve(results.pop())  # with no reference here, the nodes in it need not be held
        self.stretches.flush()
        if self.stretches.running:
            await self._wait_for_the_rest()
        return result

    async def _open_stream(self) -> AsyncIterator[Any]:
        source = self._code = self._function(*self.args, **self._kwargs)
        if not isinstance(source, AsyncIterator):
            source = await source
        if not isinstance(source, AsyncIterator):
            raise not_a_stream(self.plan.name)
        items = aiter(source)
        if type(source) is StreamNode:
            del source  # so that its items need not be held
            self._function_ended(but=items)
        return items

    async def _next(self, items: AsyncIterator[Any]) -> Any:
        try:
            return await resolve(await anext(items))
        except StopAsyncIteration:
            pass
        self._function_ended()
        await self._wait_for_the_rest()
        return _END

    def _function_ended(self, but: object = None) -> None:
        stretches = self.stretches
        stretches.returned = True
        if stretches.running:
            close_streams(stretches, but)
            stretches.due += stretches.pieces  # some may have been kept only because the function could use them

    async def _wait_for_the_rest(self) -> None:
        stretches = self.stretches
        stretches.flush()
        while (stretches.running or stretches.steps) and self._ending is None:
            stretches.idle = stretches.loop.create_future()
            await stretches.idle

    # Around the function

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await something in the function's context. If the execution is interrupted, return anything."""
        self._task = task = asyncio.current_task()
        cancelling = task.cancelling() if task else 0
        run, send = self._context.run, coroutine.send
        resume: Callable[[Any], Any] = send
        value = None
        stretches = self.stretches
        try:
            while True:
                # Most waits leave nothing to be done, which spares the loop a callback.
                scheduled, stretches.scheduled = stretches.scheduled, True
                try:
                    waited = run(resume, value)
                finally:
                    stretches.scheduled = scheduled
                    if (stretches.due or stretches.steps or stretches.fetches) and not scheduled:
                        stretches.schedule()
                try:
                    resume, value = send, (yield waited)
                except BaseException as error:
                    resume, value = coroutine.throw, error
        except StopIteration as stop:
            return stop.value
        except Return as returned:
            self._ending = self._ending or functools.partial(getattr, returned, "value")
        except asyncio.CancelledError:
            if self._ending is None or (task and task.cancelling() > cancelling + self._cancelled_its_task):
                raise
        finally:
            self._task = value = None
            if self._cancelled_its_task and task:
                self._cancelled_its_task = False
                task.uncancel()

    def _interrupt(self, ending: Ending) -> None:
        if self._ending is None and not self.stretches.over:
            self._ending = ending
            # Later, as the task may be running now, and could leave the function before it next waits.
            self.stretches.loop.call_soon(self._cancel_function)

    def _cancel_function(self) -> None:
        if self._task is not None:
            self._cancelled_its_task = self._task.cancel()
        elif not self.stretches.over:  # a generator, whose caller may be slow to come back
            self.stretches.abort()

    def graph_closed(self) -> None:
        service.post(self.stretches.loop, self.stretches.fail, Failure.closed(self.plan.name).error)

    def state(self) -> str:
        if self._task is None:
            return "waiting for its caller to take an item"
        place = place_in(list(suspended_frames(self._code)))
        return "in its function" + (', at File "{}", line {}, in {}'.format(*place) if place else "")

    def end(self) -> None:
        try:
            if self._begun:
                self.executor.running.pop(self.number, None)
                self.stretches.close()
                if self.executor.keeps:
                    self.executor.scopes.close(-self.number)
                # Neither cycles, which wait for the collector, nor what a task that outlives it would keep alive.
                self._begun, self._code, self.args, self._kwargs = False, None, (), {}
                del self._context, self.stretches.execution, self.stretches.interrupt
        finally:
            super().end()
