"""Gathering the calls of a batch method into one run of it."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import types
from collections import OrderedDict
from collections.abc import AsyncGenerator, Mapping, Sequence, Set, Sized
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, cast

from .._codec.failures import traceback_of
from .._codec.payloads import Payload, own_all
from .._errors import Error
from .._graph.plans import Node
from .._graph.specs import Batching, batch_signature
from .._transport import service
from .context import CURRENT, Activity, CallInfo, is_destruction
from .limits import Limiter
from .packing import Pack
from .resources import LoopResources

logger = logging.getLogger("asyncdag")


_Form: TypeAlias = tuple[str, ...]
"""The names of an item's keyword arguments, which are the last of its values."""


class _Item(NamedTuple):
    call: Activity
    values: Sequence[Any]
    form: _Form
    pack: Pack
    context: contextvars.Context
    due: float
    steps: asyncio.Queue[list[Payload] | None] | None
    """For a stream: its outputs so far, and then `None`."""


class _Raised(NamedTuple):
    error: BaseException
    traceback: types.TracebackType | None


_Answer: TypeAlias = asyncio.Future[list[Payload] | _Raised]


Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]


def _outputs(result: list[Payload] | _Raised) -> list[Payload]:
    if isinstance(result, _Raised):
        # Several items may share one exception, and each raise would add to its traceback.
        raise BaseException.with_traceback(result.error, result.traceback)
    return result


class Batch(Activity):
    def __init__(self, resources: LoopResources, name: str, items: Mapping[_Answer, _Item]) -> None:
        self.resources = resources
        self.limiter = resources.limiter
        self.name = name
        self.items = items
        self.cancelled = self._closing = False
        self.entitled = self.held = True

    def info(self) -> CallInfo:
        contexts = tuple(item.context for item in self.items.values())
        return CallInfo(self.resources.actor.handle(), self.resources.group, self.name, None, 0, contexts)

    def abandon_one(self) -> None:
        if all(answer.done() for answer in self.items):
            self.cancelled = True
            if self.task is not None and not self._closing:
                self.task.cancel()

    async def run(self, method: str) -> None:
        CURRENT.set(self)
        try:
            if not self.cancelled:
                self.task = asyncio.current_task()
                self.resources.hub.writer.flush()
                first = next(iter(self.items.values()))
                lists = [list(column) for column in zip(*[item.values for item in self.items.values()], strict=True)]
                count = len(lists) - len(first.form)
                named = dict(zip(first.form, lists[count:], strict=True))
                results = getattr(self.resources.actor.instance, method)(*lists[:count], **named)
                if first.steps is not None:
                    await self._stream(results)
                else:
                    self.answer(self._checked(await results if inspect.isawaitable(results) else results))
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            self.answer([error] * len(self.items))
        finally:
            self.task = None
            self.give_up_slot()

    async def _stream(self, generator: AsyncGenerator[Any, None]) -> None:
        try:
            async for results in generator:
                self.answer(self._checked(results))
                if all(answer.done() for answer in self.items):
                    break
                await asyncio.sleep(0)  # for the calls to send their items
                self.resources.hub.writer.flush()
                for answer, item in self.items.items():
                    if item.steps is not None and not item.steps.empty() and not answer.done():
                        await self.aside(item.steps.join(), "its slowest reader")
        finally:
            self._closing = True
            await generator.aclose()
        self.answer([StopAsyncIteration] * len(self.items))

    def fail(self, error: BaseException) -> None:
        """End a batch whose task never took its first step."""
        self.answer([error] * len(self.items))
        self.give_up_slot()

    def _checked(self, results: Any) -> list[Any]:
        # A mapping or a table has a length too, but gives its keys.
        if (
            isinstance(results, str | bytes | Mapping | Set)
            or not isinstance(results, Sized)
            or hasattr(results, "columns")
        ):
            raise Error(f"{self.name} must return a list with a result for each item, not {type(results).__name__}.")
        if len(results) != len(self.items):
            raise Error(f"{self.name} was given {len(self.items)} items, but returned {len(results)} results.")
        return list(cast(Any, results))

    def answer(self, results: list[Any]) -> None:
        for (answer, item), result in zip(self.items.items(), results, strict=True):
            if answer.done():
                continue
            try:
                # Captured now, since the next batch may fill the same buffer before the items' tasks wake.
                if item.steps is not None and (result is StopAsyncIteration or type(result) is StopAsyncIteration):
                    answer.set_result([])
                elif issubclass(type(result), BaseException):
                    answer.set_result(_Raised(result, traceback_of(result)))
                elif item.steps is not None:
                    item.steps.put_nowait(own_all(item.pack(result)))
                else:
                    answer.set_result(own_all(item.pack(result)))
            except BaseException as error:
                answer.set_result(_Raised(error, traceback_of(error)))


class Batcher:
    """Serves one method on one loop, for all graphs and direct calls."""

    def __init__(self, resources: LoopResources, method: str, batching: Batching) -> None:
        self.places = Limiter(batching.max_size)
        """Those in the next batch. A call has one in place of a slot, so others wait with their inputs not taken up."""
        self._resources = resources
        self._method = method
        self._name = f"{resources.actor.name}.{method}"
        self._batching = batching
        self._signature = batch_signature(type(resources.actor.instance), method)
        self._waiting: OrderedDict[_Answer, _Item] = OrderedDict()
        self.running: dict[_Answer, Batch] = {}
        self._gathering = False
        self._filled: asyncio.Future[None] | None = None

    async def submit(self, call: Activity, arguments: Arguments, pack: Pack, arrived: float) -> list[Payload]:
        """Return the call's outputs."""
        answer = self._enter(call, arguments, pack, arrived, None)
        try:
            return _outputs(await answer)
        finally:
            self._leave(answer)

    async def stream(
        self, call: Activity, arguments: Arguments, pack: Pack, arrived: float
    ) -> AsyncGenerator[Any, None]:
        """Yield the outputs of each of the call's items."""
        steps: asyncio.Queue[list[Payload] | None] = asyncio.Queue()
        answer = self._enter(call, arguments, pack, arrived, steps)
        answer.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while (outputs := await steps.get()) is not None:
                steps.task_done()
                yield outputs
            steps.task_done()
            _outputs(answer.result())
        finally:
            self._leave(answer)
            while not steps.empty():  # the batch may be waiting for these to be taken
                steps.get_nowait()
                steps.task_done()

    def _enter(
        self, call: Activity, arguments: Arguments, pack: Pack, arrived: float, steps: asyncio.Queue[Any] | None
    ) -> _Answer:
        args, kwargs = arguments
        signature = self._signature
        if signature is not None and (kwargs or len(args) != len(signature.parameters)):
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        answer: _Answer = self._resources.loop.create_future()
        if not self._gathering:
            self._start_gathering()
        due, values = arrived + self._batching.max_wait, (*args, *kwargs.values())
        self._waiting[answer] = _Item(call, values, tuple(kwargs), pack, contextvars.copy_context(), due, steps)
        if len(self._waiting) >= self._batching.max_size:
            self._wake()
        call.waiting = "its batch"
        return answer

    def _leave(self, answer: _Answer) -> None:
        answer.cancel()
        waited, batch = self._waiting.pop(answer, None), self.running.pop(answer, None)
        if answer.cancelled() and batch is not None:
            batch.abandon_one()
        elif waited is not None and not self._waiting:
            self._wake()

    def _start_gathering(self) -> None:
        self._resources.start_task(self._gather(), f"{self._name} (gathering)").add_done_callback(self._gathered)
        self._gathering = True

    def _gathered(self, task: asyncio.Task[object]) -> None:
        """Fail the items of a task that raised, or that the user's code cancelled, even before its first step."""
        if (error := asyncio.CancelledError() if task.cancelled() else task.exception()) is None:
            return
        if not task.cancelled():
            logger.error("The items of %s could not be gathered.", self._name, exc_info=error)
        self._gathering = False
        for answer in self._waiting:
            if not answer.done():
                answer.set_result(_Raised(error, None))

    def _wake(self) -> None:
        if self._filled is not None:
            service.wake(self._filled)

    def _delay(self) -> float:
        if not self._waiting or len(self._waiting) >= self._batching.max_size:
            return 0.0
        return next(iter(self._waiting.values())).due - perf_counter()

    async def _gather(self) -> None:
        resources = self._resources
        if not self._waiting:  # an eager task factory has started it before its first item
            await asyncio.sleep(0)
        while self._waiting:
            if (delay := self._delay()) > 0:
                self._filled = resources.loop.create_future()
                await asyncio.wait([self._filled], timeout=max(delay, 0.001))
                continue
            await resources.limiter.acquire()
            try:
                # A batch that blocked the loop has left results to send, and items to read, before the next one.
                for _ in range(3 if len(self._waiting) < self._batching.max_size else 1):
                    await asyncio.sleep(0)
            except BaseException:
                resources.limiter.release()
                raise
            self._start()
        self._gathering = False

    def _start(self) -> None:
        items: dict[_Answer, _Item] = {}
        first = next(iter(self._waiting.values()), None)
        for answer, item in list(self._waiting.items())[: self._batching.max_size]:
            if first and (item.form, len(item.values)) == (first.form, len(first.values)):  # only a decorator's differ
                items[answer] = self._waiting.pop(answer)
                item.call.give_up_slot()
        if not items:
            self._resources.limiter.release()
            return
        batch = Batch(self._resources, self._name, items)
        self.running.update(dict.fromkeys(items, batch))
        try:
            task = self._resources.start_task(batch.run(self._method), self._name)
            task.add_done_callback(lambda _: batch.fail(asyncio.CancelledError()) if task.cancelled() else None)
        except Exception as error:
            batch.fail(error)


class Batchers:
    """One loop's batchers, each made when a plan first names its method."""

    def __init__(self, resources: LoopResources) -> None:
        self._resources = resources
        self._by_method: dict[str, Batcher] = {}

    def of(self, node: Node) -> Batcher:
        name = node.method
        assert isinstance(name, str) and node.batching is not None
        if name not in self._by_method:
            self._by_method[name] = Batcher(self._resources, name, node.batching)
        return self._by_method[name]
